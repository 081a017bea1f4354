"""Ways to deal a data set's training examples to clients.

Each factory has a string form, such as `dirichlet:0.5`, which `parse` reads and `str` gives back.
Clients never share an example. No partition draws again until a condition holds: it finishes in
time about linear in the examples and in clients × classes, or refuses at once.
"""

import dataclasses
import difflib
import math
import numbers
import re
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from fedfusion_jax.data import shifts
from fedfusion_jax.data.checks import listed, whole_number
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.forms import FORMS
from fedfusion_jax.data.rule import Assign, Domains, Partition
from fedfusion_jax.data.sampling import (
    NOBODY,
    apportion,
    apportion_logits,
    deal,
    dirichlet_logits,
    fill_equally,
    sample_strata,
)
from fedfusion_jax.errors import InputError
from fedfusion_jax.tasks import require_classes

__all__ = ["Partition", "parse", *FORMS]


def iid() -> Partition:
    """Shuffled and dealt in equal sizes."""
    return Partition("iid", _assign_evenly)


def groups(*sizes: int) -> Partition:
    """The classes are dealt at random into sets, and `sizes[g]` clients draw from set `g`.

    Clients are numbered group by group and have equal sizes.
    """
    name = _with_sizes("groups", sizes)

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        supply = _supply(dataset)
        present = np.flatnonzero(supply)
        if len(sizes) > len(present):
            raise InputError(
                f"{name} has {len(sizes)} groups, but the data has only {len(present)} classes. "
                "Use fewer groups."
            )
        sets = np.array_split(rng.permutation(present), len(sizes))
        # What the smallest classes allow, so that the default size is the same for every seed.
        least = np.cumsum(np.sort(supply[present]))
        safe = min(least[len(own) - 1] // count for own, count in zip(sets, sizes, strict=True))
        size = size or max(safe, 1)
        group = np.zeros(dataset.classes, int)
        for index, (own, count) in enumerate(zip(sets, sizes, strict=True)):
            group[own] = index
            if count * size > supply[own].sum():
                fix = f"at most {safe} examples per client" if safe else "smaller groups"
                raise InputError(
                    f"{name} needs {count} × {size} = {count * size} examples for a group whose "
                    f"classes have {supply[own].sum()}. Use {fix}."
                )
        rows = sample_strata(group[dataset.y], np.array(sizes) * size, rng)
        return _owners(dataset, rows, np.repeat(np.arange(clients), size))

    return Partition(name, assign, clients=lambda dataset: sum(sizes))


def shards(per_client: int = 2) -> Partition:
    """Sorted by label and cut into shards, of which each client draws `per_client`.

    McMahan et al., 2017. Sizes are equal; a shard may span the border between two classes.
    """
    per_client = whole_number("The number of shards a client", per_client)
    name = f"shards:{per_client}"

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        size = size or len(dataset.y) // clients
        _check_at_least(name, per_client, size, clients)
        rows = sample_strata(dataset.y, apportion(_supply(dataset), clients * size, rng), rng)
        client, slot = np.divmod(rng.permutation(clients * per_client), per_client)
        lengths = size // per_client + (slot < size % per_client)
        return _owners(dataset, rows, np.repeat(client, lengths))

    return Partition(name, assign)


def classes(per_client: int = 2) -> Partition:
    """Each client holds exactly `per_client` classes, each split evenly among its holders.

    NIID-Bench's #C=k: a client's first class goes round in turn, and the others are random.
    """
    per_client = whole_number("The number of classes a client", per_client)
    name = f"classes:{per_client}"

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        supply = _supply(dataset)
        present = rng.permutation(np.flatnonzero(supply))
        if per_client > len(present):
            raise InputError(f"The data has only {len(present)} classes, too few for {name}.")
        _check_at_least(name, per_client, size or len(dataset.y) // clients, clients)
        priority = np.where(supply > 0, rng.random((clients, dataset.classes)), np.inf)
        priority[np.arange(clients), np.resize(present, clients)] = -1
        counts = np.zeros(priority.shape, int)
        np.put_along_axis(counts, priority.argpartition(per_client - 1)[:, :per_client], 1, 1)
        holders = counts.sum(0)
        if (holders > supply).any():
            scarce = (holders - supply).argmax()
            raise InputError(
                f"{name} gives class {dataset.class_names[scarce]!r} to {holders[scarce]} clients, "
                f"but it has only {supply[scarce]} examples. Use fewer clients or classes."
            )
        spare = np.where(holders > 0, supply - holders, 0)
        if size:
            available = supply[holders > 0].sum()
            if clients * size > available:
                raise InputError(
                    f"{name} needs {clients} × {size} = {clients * size} examples, but the classes "
                    f"drawn have {available}. Use at most {available // clients} per client."
                )
            spare = apportion(spare, clients * (size - per_client), rng)
        for label in np.flatnonzero(holders):
            counts[:, label] += apportion(counts[:, label], spare[label], rng)
        return deal(dataset.y, counts, rng)

    return Partition(name, assign)


def dirichlet(alpha: float = 0.5, balanced: bool = False) -> Partition:
    """Each class is split over the clients by Dir(`alpha`). Sizes differ, and may be zero.

    With `balanced`, a client that has reached the mean size gets none of the later classes, as in
    NIID-Bench and Flower's baseline of it.
    """
    alpha = _positive("dirichlet's concentration", alpha)

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        total = clients * size if size else len(dataset.y)
        quotas = apportion(_supply(dataset), total, rng)
        counts = np.zeros((clients, dataset.classes), int)
        sizes = np.zeros(clients, int)
        for label in np.flatnonzero(quotas):
            logits = dirichlet_logits(alpha, (clients,), rng)
            if balanced:
                logits[sizes * clients >= total] = -np.inf
            counts[:, label] = apportion_logits(logits, quotas[label], rng)
            sizes += counts[:, label]
        return deal(dataset.y, counts, rng)

    return Partition(f"dirichlet:{_text(alpha)}{',balanced' if balanced else ''}", assign)


def mixture(alpha: float = 0.1) -> Partition:
    """Each client's label mix is drawn from Dir(`alpha` per class). Sizes are equal."""
    alpha = _positive("mixture's concentration", alpha)
    return Partition(f"mixture:{_text(alpha)}", _assign_mixes(lambda count: np.full(count, alpha)))


def longtail(ratio: float = 20) -> Partition:
    """As `mixture`, with concentration 3q, where q sums to 1 and falls geometrically.

    The first class is `ratio` times as likely as the last.
    """
    ratio = _positive("longtail's ratio", ratio)
    if ratio < 1:
        raise InputError(f"longtail's ratio must be at least 1, as in longtail:20, not {ratio}.")

    def concentration(count: int) -> np.ndarray:
        shares = np.geomspace(1, 1 / ratio, count)
        return 3 * shares / shares.sum()

    return Partition(f"longtail:{_text(ratio)}", _assign_mixes(concentration))


def quantity(alpha: float = 0.5) -> Partition:
    """IID labels, with sizes by Dir(`alpha`). A size may be zero."""
    alpha = _positive("quantity's concentration", alpha)

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        total = clients * size if size else len(dataset.y)
        sizes = apportion_logits(dirichlet_logits(alpha, (clients,), rng), total, rng)
        return _assign_sizes(dataset, sizes, rng)

    return Partition(f"quantity:{_text(alpha)}", assign)


def noise(deviation: float = 0.1) -> Partition:
    """As `iid`, with Gaussian noise on the training features. The test set stays clean.

    Client k of K, counted from 0, gets the standard deviation `deviation` × (k + 1) / K, on the
    scale that the model sees.
    """
    deviation = _positive("noise's standard deviation", deviation, zero=True)

    def shift(
        dataset: Dataset, owner: np.ndarray, test_owner: np.ndarray, clients: int, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if dataset.vocabulary_size is not None:
            raise InputError("noise cannot be added to token ids. Use another partition for text.")
        x_test = dataset.x_test
        if x_test.dtype == np.int32:
            x_test = x_test.astype(np.float32)
        return shifts.add_noise(dataset.x, deviation * (owner + 1) / clients, rng), x_test

    return Partition(f"noise:{_text(deviation)}", _assign_evenly, shift=shift)


def rotate(rotations: int = 4, *sizes: int) -> Partition:
    """As `iid`, with client k's training and test images turned by 360° × k / `rotations`.

    With several numbers, each is how many clients hold the next of as many rotations, and the test
    set has the rotations equally.
    """
    sizes = (rotations, *sizes)
    name = _with_sizes("rotate", sizes)
    count = len(sizes) if sizes[1:] else rotations
    if count > 360:
        raise InputError(f"rotate takes at most 360 rotations, not {count}.")
    angles = np.arange(count) * 360 / count
    by_client = np.repeat(angles, sizes) if sizes[1:] else angles

    def shift(
        dataset: Dataset, owner: np.ndarray, test_owner: np.ndarray, clients: int, rng: Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        if dataset.x.ndim not in (3, 4):
            raise InputError(
                f"rotate needs images, but an example has shape {dataset.x.shape[1:]}. "
                "Use noise for a feature shift on other data."
            )

        def turn(x: np.ndarray, owners: np.ndarray) -> np.ndarray:
            return shifts.turn(x, by_client[np.maximum(owners, 0) % len(by_client)])

        return turn(dataset.x, owner), turn(dataset.x_test, test_owner)

    rule = Partition(name, _assign_evenly, shift=shift)
    return _in_domains(rule, sizes, [f"{angle:g}°" for angle in angles]) if sizes[1:] else rule


def relabel(*sizes: int) -> Partition:
    """As `iid`, in groups of `sizes` clients that each permute the labels in their own way.

    The first group keeps them as they are. The test set has the groups equally.
    """
    name = _with_sizes("relabel", sizes)

    def permutations(classes: int, rng: Generator) -> np.ndarray:
        if math.factorial(min(classes, 20)) < len(sizes):
            raise InputError(f"{classes} classes have too few orders for {name}. Use fewer groups.")
        orders = {tuple(range(classes)): None}
        while len(orders) < len(sizes):
            orders[tuple(rng.permutation(classes))] = None
        return np.array(list(orders), np.int32)

    rule = Partition(name, _assign_evenly, relabel=permutations)
    return _in_domains(rule, sizes, [f"labels {number + 1}" for number in range(len(sizes))])


def natural(*sizes: int) -> Partition:
    """The data's own clients. With `examples_per_client`, all shrink by the same factor.

    With `sizes`, each of them is a site that is split at random into so many clients, and
    `examples_per_client` is exact. A site without training examples takes no number.
    """
    name = _with_sizes("natural", sizes) if sizes else "natural"

    def supply(dataset: Dataset) -> np.ndarray:
        if dataset.client is None:
            raise InputError(
                "The natural partition needs client ids, and this data has none. Add a `client` "
                "column or array, name the column with --client-column, or use another partition."
            )
        return np.bincount(dataset.client, minlength=len(dataset.client_names))

    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        client = np.asarray(dataset.client)
        if size is None:
            return client
        rows = sample_strata(client, apportion(np.bincount(client), clients * size, rng), rng)
        return _owners(dataset, rows, client[rows])

    def sites(dataset: Dataset) -> Domains:
        stocked = np.flatnonzero(supply(dataset))
        if len(stocked) != len(sizes):
            names = listed([dataset.client_names[site] for site in stocked])
            raise InputError(
                f"{name} needs a number for each of the {len(stocked)} sites: {names}."
            )
        counts = np.ones_like(supply(dataset))
        counts[stocked] = sizes
        return Domains(
            dataset.client_names, np.repeat(range(len(counts)), counts), dataset.client_test
        )

    def split(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        held, site = supply(dataset), sites(dataset).of_clients
        counts = np.zeros((clients, len(held)), int)
        for each in np.flatnonzero(held):
            members = site == each
            if members.sum() * (size or 1) > held[each]:
                raise InputError(
                    f"{dataset.client_names[each]} has {held[each]} training examples, too few for "
                    f"{members.sum()} clients of {size or 1}. Use fewer or smaller clients."
                )
            counts[members, each] = size or apportion(members[members], held[each], rng)
        return deal(np.asarray(dataset.client), counts, rng)

    if not sizes:
        return Partition(name, assign, lambda data: len(supply(data)), own_test_clients=True)
    return Partition(name, split, lambda data: len(sites(data).of_clients), None, True, sites)


def parse(text: str) -> Partition:
    """The partition with this string form.

    >>> parse("groups:30,10,5,3,2") == groups(30, 10, 5, 3, 2)
    True
    """
    if len(joined := re.split(r"\+(?=\s*[a-zA-Z])", str(text), maxsplit=1)) > 1:
        return parse(joined[0]) + parse(joined[1])
    name, _, rest = (part.strip() for part in str(text).lower().partition(":"))
    if name not in FORMS:
        close = difflib.get_close_matches(name, FORMS, n=1)
        hint = f" Did you mean {FORMS[close[0]]}?" if close else ""
        raise InputError(f"There is no partition {text!r}.{hint} Choose from {', '.join(FORMS)}.")
    factory, example = globals()[name], FORMS[name]
    words = [word.strip() for word in rest.split(",")] if rest else []
    options = {}
    if name == "dirichlet" and words[-1:] == ["balanced"]:
        options[words.pop()] = True
    malformed = InputError(f"Cannot read the partition {text!r}. Write it like {example}.")
    if name not in ("groups", "rotate", "relabel", "natural") and len(words) > (":" in example):
        raise malformed
    try:
        values = [int(word) if word.lstrip("+-").isdecimal() else float(word) for word in words]
    except ValueError:
        raise malformed from None
    return factory(*values, **options)


def _with_sizes(name: str, sizes: tuple[int, ...]) -> str:
    """The string form of a partition into groups of `sizes` clients."""
    if not sizes:
        raise InputError(f"{name} needs each group's number of clients, as in {FORMS[name]}.")
    return f"{name}:" + ",".join(str(whole_number(f"A number of {name}", size)) for size in sizes)


def _in_domains(rule: Partition, sizes: tuple[int, ...], names: list[str]) -> Partition:
    domains = Domains(tuple(names), np.repeat(range(len(sizes)), sizes))
    return dataclasses.replace(rule, clients=lambda _: sum(sizes), domains=lambda _: domains)


def _supply(dataset: Dataset) -> np.ndarray:
    require_classes(dataset.task, "A partition by label", "Use iid, quantity, noise or natural")
    return np.bincount(dataset.y, minlength=dataset.classes)


def _owners(dataset: Dataset, rows: np.ndarray, clients: np.ndarray) -> np.ndarray:
    owner = np.full(len(dataset.y), NOBODY)
    owner[rows] = clients
    return owner


def _assign_sizes(dataset: Dataset, sizes: np.ndarray, rng: Generator) -> np.ndarray:
    rows = rng.permutation(len(dataset.y))[: sizes.sum()]
    return _owners(dataset, rows, np.repeat(np.arange(len(sizes)), sizes))


def _assign_evenly(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
    return _assign_sizes(dataset, np.full(clients, size or len(dataset.y) // clients), rng)


def _assign_mixes(concentration: Callable[[int], np.ndarray]) -> Assign:
    def assign(dataset: Dataset, clients: int, size: int | None, rng: Generator) -> np.ndarray:
        logits = dirichlet_logits(concentration(dataset.classes), (clients, dataset.classes), rng)
        counts = fill_equally(logits, size or len(dataset.y) // clients, _supply(dataset), rng)
        return deal(dataset.y, counts, rng)

    return assign


def _check_at_least(name: str, least: int, size: int, clients: int) -> None:
    if size < least:
        raise InputError(
            f"{name} needs at least {least} examples a client, but {clients} clients get {size} "
            "each. Use fewer clients or more examples per client."
        )


def _positive(name: str, value: object, zero: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    number = float(str(value)) if real else math.nan
    if not (0 < number < math.inf or (zero and number == 0)):
        bound = "at least 0" if zero else "above 0"
        raise InputError(f"{name} must be a finite number {bound}, not {value!r}.")
    return number


def _text(number: float) -> str:
    return repr(number).removesuffix(".0")
