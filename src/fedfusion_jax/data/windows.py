"""A test set for overlapping windows of a text, which a random split would test on its training.

The windows are put back in order by their overlaps. Each client is tested on the end of its text,
and the training windows that reach into that part are left out.
"""

import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

from fedfusion_jax.data.splits import by_client
from fedfusion_jax.errors import InputError, warn

_LEAST_OVERLAP = 8  # tokens, or most of a window that is shorter than twice this
_LEAST_LINKED = 0.25  # the share of rows that another continues, if the rows are windows
_MOST_DROPPED = 0.05  # of the rows, before another test set is chosen
_TOLERATED = 0.1  # of a given test set, as at the seam where it follows the training text
_FEWEST_LINKS = 4
_CLEARLY = 10  # more links than chance explains
_UNIQUE_WIDTH = 24
_BASE = 0x9E3779B97F4A7C15  # of a polynomial hash modulo 2⁶⁴


class Windows(NamedTuple):
    """Rows that have been put back in order."""

    starts: np.ndarray  # of each row, if all the texts are laid end to end
    rows: np.ndarray  # (rows, width) of tokens
    shuffled_step: int  # the usual distance between starts, or 0 if the file has them in order

    @property
    def width(self) -> int:
        return self.rows.shape[1]

    def overlapping(self, marked: np.ndarray) -> np.ndarray:
        """Which other rows share a place with a marked one.

        Where a phrase recurs, shuffled rows do not show which of them continues which. Every row
        that could then do so counts.
        """
        others = np.sort(self.starts[marked])
        near = np.searchsorted(others, self.starts - self.width, "right") < np.searchsorted(
            others, self.starts + self.width
        )
        if step := self.shuffled_step:
            parts = np.concatenate([_hashes(self.rows[:, :-step]), _hashes(self.rows[:, step:])])
            heads, tails = np.unique(parts, return_inverse=True)[1].reshape(2, -1)
            for one, other in ((heads, tails), (tails, heads)):
                reached = marked
                for _ in range((self.width - 1) // step):
                    reached = reached | np.isin(one, other[reached])
                near |= reached
        return near & ~marked


def separated(
    x: np.ndarray, client: np.ndarray | None, held: np.ndarray, private: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the rows to test on and of those to leave out, so that no other overlaps a test row.

    `x` holds rows of token ids, or strings. The rows that are `held` stay so, unless many others
    overlap them. Under privacy, each client's rows are looked at alone.
    """
    if not (private and client is not None):
        tested, dropped = _separated(x, np.zeros(len(x), int) if client is None else client, held)
    else:
        tested, dropped = held.copy(), np.zeros_like(held)
        for rows in by_client(client, np.arange(len(x))):
            tested[rows], dropped[rows] = _separated(x[rows], 0 * rows, held[rows])
    if not tested.any():
        raise InputError(
            "The examples are overlapping windows of texts that are too short to hold out a part "
            "that no training window reaches into. Add text, or hold out a smaller fraction. If "
            "the windows are shuffled, give them in the text's order."
        )
    return tested, dropped


def _separated(
    x: np.ndarray, client: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    if (windows := windows_of(x)) is None:
        return held, np.zeros_like(held)
    if windows.overlapping(held).mean() > _MOST_DROPPED:
        order, sizes = np.lexsort((windows.starts, client)), np.bincount(client)
        ends = np.cumsum(sizes)
        quotas = np.diff((ends * held.sum() + len(x) // 2) // len(x), prepend=0)
        held = np.zeros_like(held)
        held[order] = np.arange(len(x)) >= np.repeat(ends - quotas, sizes)
        clear = ~held & ~windows.overlapping(held)
        held &= np.isin(client, client[clear])  # a text that is too short to cut only trains
    return held, windows.overlapping(held)


def texts_of(x: np.ndarray) -> np.ndarray | None:
    """A number for each string's text, if the strings are overlapping windows of texts."""
    if (windows := windows_of(x)) is None:
        return None
    starts, rows = np.unique(windows.starts, return_inverse=True)
    return np.cumsum(np.diff(starts, prepend=0) >= windows.width)[rows]


def check_given_test_set(train: np.ndarray, test: np.ndarray) -> None:
    """Warn if its windows reach into the training windows."""
    rows = np.concatenate([train, test])
    order = np.random.RandomState(0).permutation(len(rows))  # or each set is linked up by itself
    if windows := windows_of(rows[order]):
        shared = windows._replace(shuffled_step=0).overlapping(order < len(train)).sum()
        if shared > _TOLERATED * len(test):
            warn(
                f"{shared} of {len(test)} test examples overlap training examples, as windows of "
                "one text, so test scores will be too good. Give all of them as one set, which is "
                "then split without overlap."
            )


def windows_of(x: np.ndarray) -> Windows | None:
    """Rows of token ids, or strings, as windows; None if they are none."""
    if x.dtype != object:
        return _starts(np.abs(x))  # a token that is no target is negative
    texts = x.tolist()
    length, as_long = Counter(map(len, texts)).most_common(1)[0]
    words, as_wordy = Counter(len(text.split()) for text in texts).most_common(1)[0]
    found = None
    if words > 1 and 2 * as_wordy > len(x):  # most windows have one length
        ids = ([zlib.crc32(word.encode(errors="replace")) for word in t.split()] for t in texts)
        found = _starts(np.array([(row + [0] * words)[:words] for row in ids]))
    if length and 2 * as_long > len(x) and (found is None or as_long > as_wordy):
        characters = np.array(texts, f"U{length}").view(np.uint32).reshape(len(x), length)
        found = _starts(characters) or found
    return found


def _power(exponent: int) -> np.uint64:
    return np.uint64(pow(_BASE, exponent, 2**64))


def _hashes(rows: np.ndarray) -> np.ndarray:
    hashes = np.zeros(len(rows), np.uint64)
    for place, column in enumerate(rows.T):
        hashes += column.astype(np.uint64) * _power(place)
    return hashes


def _starts(rows: np.ndarray) -> Windows | None:
    (count, width), hashes = rows.shape, _hashes(rows)
    # Equal long rows are copies of one window, but a short phrase comes up in many places.
    keys = hashes if width >= _UNIQUE_WIDTH else np.arange(count)
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    distinct = np.sort(first)
    following, steps = _links(rows[distinct], hashes[distinct])
    if len(linked := np.flatnonzero(following >= 0)) < max(
        _FEWEST_LINKS, _LEAST_LINKED * len(distinct)
    ):
        return None
    starts = np.zeros(count, np.int64)
    starts[distinct] = _lay_out(following, steps, width)
    shuffled = (following[linked] != linked + 1).mean() > 0.5
    step = int(np.bincount(steps[linked]).argmax()) if shuffled else 0
    return Windows(starts[first][copy_of], rows, step)


def _links(rows: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the row that continues it or -1, and how many tokens later that one starts."""
    count, width = rows.shape
    following, steps = np.full(count, -1), np.zeros(count, int)
    before = after = np.arange(count)  # the rows that lack a successor, and a predecessor
    for pair in (_in_file_order, _in_any_order):
        tails, heads = hashes[before], hashes[after]  # of the parts that overlap at this step
        for step in range(1, width - min(_LEAST_OVERLAP, max(3, width // 2)) + 1):
            tails = (tails - rows[before, step - 1].astype(np.uint64)) * _power(-1)
            heads = heads - rows[after, width - step].astype(np.uint64) * _power(width - step)
            left, right = pair(before, tails, after, heads)
            following[before[left]], steps[before[left]] = after[right], step
            before, tails = np.delete(before, left), np.delete(tails, left)
            after, heads = np.delete(after, right), np.delete(heads, right)
            if not len(before):
                return following, steps
    return following, steps


def _in_file_order(
    before: np.ndarray, tails: np.ndarray, after: np.ndarray, heads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of tails and of the next rows' equal heads; none unless most are equal."""
    equal = tails[:-1] == heads[1:]  # `after[1:]` is `before[:-1] + 1`
    left = np.flatnonzero(equal & (2 * equal.sum() >= len(tails)))
    return left, left + 1


def _in_any_order(
    before: np.ndarray, tails: np.ndarray, after: np.ndarray, heads: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions of equal tails and heads, each used once; none if chance explains them.

    By chance, a tail equals some head about as often as one head equals another.
    """
    by_tail, by_head = np.argsort(tails, kind="stable"), np.argsort(heads, kind="stable")
    tails, heads = tails[by_tail], heads[by_head]
    counts = np.unique(heads, return_counts=True)[1]
    chance = counts[counts > 1].sum()
    turn = np.arange(len(tails)) - np.searchsorted(tails, tails)  # among equal tails
    places = np.searchsorted(heads, tails) + turn
    equal = places < np.searchsorted(heads, tails, "right")
    left, right = by_tail[equal], by_head[places[equal]]
    others = after[right] != before[left]
    found = np.isin(tails, heads).sum() - (~others).sum()
    kept = others & (found > min(2 * chance, (len(tails) + chance) / 2 + _CLEARLY))
    return left[kept], right[kept]


def _lay_out(following: np.ndarray, steps: np.ndarray, width: int) -> list[int]:
    """Each row's start. The texts come in a fixed random order, whatever the file's order."""
    rows = np.random.RandomState(0).permutation(len(following))
    firsts = rows[~np.isin(rows, following)]
    successors, gaps = following.tolist(), steps.tolist()
    starts, place = [-1] * len(rows), 0
    for row in [*firsts.tolist(), *range(len(rows))]:  # a text that repeats itself has no first row
        if starts[row] < 0:
            while row >= 0 and starts[row] < 0:
                starts[row], place, row = place, place + gaps[row], successors[row]
            place += width
    return starts
