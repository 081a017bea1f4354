"""Which examples are held out, so that nothing about them is known from the others."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from fedfusion_jax.data.sampling import hold_out
from fedfusion_jax.errors import InputError

if TYPE_CHECKING:
    from fedfusion_jax.data.dataset import Dataset

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
_LARGEST_GROUP = 0.4  # of all rows
_DRAWS = 10  # of which the one that is nearest to the wanted size is kept


def held_out(data: "Dataset", examples: int, seed: int) -> np.ndarray:
    """A mask of about so many training examples, with each group wholly inside or outside it."""
    if data.time is not None:
        return _latest(data, examples / len(data.y))
    held = hold_out(data.strata, data.client, examples, seed)
    if data.group is None:
        return held
    first = first_rows(data.group)
    groups = np.flatnonzero(first == np.arange(len(first)))
    if len(groups) >= 0.9 * len(first):  # a few copies follow their originals
        held = held[first]
        if held.any() and np.isin(data.strata, data.strata[~held]).all():
            return held
    return _whole_groups(data, groups, np.searchsorted(groups, first), examples, seed)


def held_out_privately(data: "Dataset", fraction: float | np.ndarray, seed: int) -> np.ndarray:
    """A mask of about a `fraction` of the training examples, in which no client has a say about
    another's. Each example's side follows from a hash of its group."""
    if data.time is not None:
        return _latest(data, fraction)
    return _checked((_group_hashes(data) + name_hashes([str(seed)])) / 2.0**64 < fraction)


def folds_of(data: "Dataset", folds: int) -> np.ndarray:
    """Each training example's fold, from 1. Whole groups are dealt in turn, by client and class."""
    if data.time is not None:
        raise InputError("Folds would train on the future. Leave out --folds or --time-column.")
    if data.private:
        return 1 + (_group_hashes(data) >> np.uint64(32)).astype(np.int64) * folds // 2**32
    first = np.arange(len(data.y)) if data.group is None else first_rows(data.group)
    groups = np.unique(first)
    if len(groups) < folds:
        raise InputError(f"There are only {len(groups)} examples or groups. Give fewer --folds.")
    client = np.zeros_like(first) if data.client is None else data.client
    shuffle = np.random.RandomState(0).permutation(len(groups))  # NumPy freezes its stream
    order = groups[np.lexsort((shuffle, data.strata[groups], client[groups]))]
    fold = np.zeros_like(first)
    fold[order] = 1 + np.arange(len(order)) % folds
    return fold[first]


def _group_hashes(data: "Dataset") -> np.ndarray:
    """Under privacy, a hash of each example's group, which may be the example alone."""
    return places(data.client, data.client_names, len(data.y)) if data.group is None else data.group


def places(client: np.ndarray | None, names: Sequence[str], examples: int) -> np.ndarray:
    """A hash of each example's client and of its place among that client's examples. Those of one
    client are spread evenly over the range of uint64."""
    if client is None:
        return np.arange(examples, dtype=np.uint64) * _MIXER
    order = np.argsort(client, kind="stable")
    place = np.empty(examples, np.uint64)
    place[order] = np.arange(examples) - np.searchsorted(client[order], client[order])
    return name_hashes(names)[client] + place * _MIXER


def name_hashes(names: Iterable[str]) -> np.ndarray:
    """A uint64 for each name, the same in every process and release."""
    texts = (name.encode(errors="replace") for name in names)
    return np.frombuffer(b"".join(hashlib.blake2s(t, digest_size=8).digest() for t in texts), "<u8")


def row_hashes(columns: Sequence[np.ndarray]) -> np.ndarray:
    """A uint64 for each row, the same for equal rows within this process."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if column.dtype == object:
            values = np.fromiter(map(hash, column), np.int64)
        elif column.ndim > 1:
            values = np.fromiter((hash(row.tobytes()) for row in column), np.int64)
        else:
            values = column + np.float64(0) if column.dtype.kind == "f" else column.astype(np.int64)
        hashes = (hashes ^ values.view(np.uint64)) * _MIXER
        hashes ^= hashes >> np.uint64(32)
    return hashes


def first_rows(keys: np.ndarray) -> np.ndarray:
    """For each row, the first row that has its key."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]


def copies(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """For each row, the first that equals it; or None if rows repeat only by chance, or not at all.

    Rows of a few categories repeat by chance, and a new row would too. Texts and files, which are
    given as objects, do not, and nor do measurements.
    """
    first = first_rows(row_hashes(columns))
    distinct = np.flatnonzero(first == np.arange(len(first)))
    if not 10 <= len(distinct) < len(first):
        return None
    possible = 0.0  # the logarithm of the number of rows that the columns' values could make
    for column in columns:
        sample = column[distinct[:: 1 + len(distinct) // 1000]]
        if sample.dtype == object:
            return first
        values = np.sort(np.nan_to_num(sample.reshape(len(sample), -1)), axis=0)
        counts = 1 + (values[1:] != values[:-1]).sum(0)
        if counts.max() >= 20 and (values % 1).any():
            return first
        possible += np.log(counts).sum()
    return first if possible > math.log(10 * len(first)) else None


def linked(one: np.ndarray, other: np.ndarray) -> np.ndarray | None:
    """The finest groups that hold together the rows of each group of `one` and of `other`; or None
    if one of them would be too large to split by."""
    from scipy.sparse import coo_array, csgraph  # slow to import, and seldom needed

    rows = np.arange(len(one))
    edges = np.tile(rows, 2), np.concatenate([first_rows(one), first_rows(other)])
    graph = coo_array((np.ones(2 * len(rows), bool), edges), shape=(len(rows), len(rows)))
    groups = csgraph.connected_components(graph, directed=False)[1]
    return groups if np.bincount(groups).max() <= _LARGEST_GROUP * len(rows) else None


def _whole_groups(
    data: "Dataset", first: np.ndarray, group: np.ndarray, examples: int, seed: int
) -> np.ndarray:
    """Groups in proportion to the clients, and to the rarest class that each group holds."""
    rarest_first = np.argsort(np.bincount(data.strata), kind="stable")
    strata = np.full(len(first), len(rarest_first))
    np.minimum.at(strata, group, np.argsort(rarest_first)[data.strata])
    if len(np.unique(strata)) == len(first):
        strata[:] = 0
    most = len(first) - len(np.unique(strata))
    if not most:
        return _checked(np.zeros(len(group), bool))
    wanted = int(np.clip(round(examples * len(first) / len(group)), 1, most))
    client = None if data.client is None else data.client[first]
    draws = (hold_out(strata, client, wanted, seed * _DRAWS + n)[group] for n in range(_DRAWS))
    return min(draws, key=lambda held: abs(int(held.sum()) - examples))


def _latest(data: "Dataset", fraction: float | np.ndarray) -> np.ndarray:
    """Each client's latest examples. Those of one time stay together."""
    assert data.time is not None
    held, fractions = np.zeros(len(data.y), bool), np.broadcast_to(fraction, len(data.y))
    for rows in by_client(data.client, data.time):
        cuts = np.flatnonzero(np.diff(data.time[rows], append=np.inf)) + 1
        cuts = cuts[:-1] if len(cuts) > 1 else cuts
        held[rows[cuts[np.abs(cuts - (1 - fractions[rows[0]]) * len(rows)).argmin()] :]] = True
    return _checked(held)


def apart_in_time(
    group: np.ndarray, client: np.ndarray | None, late: np.ndarray, private: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the `late` examples to test on and of those to leave out, so that no group is on
    both sides.

    A group with early and late examples loses its early ones. Once that has cost a client a third
    of them, as where every group spans the whole study, the other groups lose their late ones.
    """
    group = first_rows(row_hashes([group, client]) if private and client is not None else group)
    tested = np.zeros(len(group), bool)  # by each group's first row
    for rows in by_client(client, group):
        own, place = np.unique(group[rows], return_inverse=True)
        early, lates = np.bincount(place, ~late[rows]), np.bincount(place, late[rows])
        order = np.flatnonzero(lates)[np.argsort(early[lates > 0] / lates[lates > 0], stable=True)]
        lost = np.cumsum(early[order])
        tested[own[order[(lost - early[order] < early.sum() / 3) & (lost < early.sum())]]] = True
    dropped = tested[group] != late
    _checked(late[~dropped])
    return late & ~dropped, dropped


def by_client(client: np.ndarray | None, keys: np.ndarray) -> list[np.ndarray]:
    """Each client's rows, in the order of their keys."""
    client = np.zeros(len(keys), np.int32) if client is None else client
    order = np.lexsort((keys, client))
    return np.split(order, np.flatnonzero(np.diff(client[order])) + 1)


def _checked(held: np.ndarray) -> np.ndarray:
    if held.all() or not held.any():
        raise InputError(
            "The examples cannot be split, as there are too few, or too few groups or different "
            "times among them. Add more, or check --group-column and --time-column."
        )
    return held
