"""From a data set and a partition to the arrays that the jitted functions take."""

import weakref
from pathlib import Path

import jax
import numpy as np

from fedfusion_jax.core.federation import Examples, FederatedData
from fedfusion_jax.data.checks import MAX_LABEL_COUNTS, whole_number
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.partition import Partition, parse
from fedfusion_jax.data.profiles import profiles_for
from fedfusion_jax.data.rule import Domains
from fedfusion_jax.data.sampling import NOBODY, apportion, deal, shuffled_by
from fedfusion_jax.data.study import NEXT_TOKEN
from fedfusion_jax.errors import InputError
from fedfusion_jax.tasks import has_classes, require_classes

_device_copies: weakref.WeakKeyDictionary[Dataset, dict[str, jax.Array]] = (
    weakref.WeakKeyDictionary()
)


def federate(
    dataset: Dataset,
    partition: Partition | str,
    clients: int | None = None,
    examples_per_client: int | None = None,
    seed: int = 0,
    *,
    profiles: str | Path | None = None,
) -> FederatedData:
    """Deal a data set to clients.

    Args:
        dataset: from `load` or `from_arrays`.
        partition: from `fedfusion_jax.partition`, or its string form, such as `"dirichlet:0.5"`.
        clients: how many. `groups` and `natural` fix their own number.
        examples_per_client: exact where sizes are equal, and the mean where they differ.
            By default, as many as the partition allows.
        seed: fixes the split. No shape depends on it.
        profiles: the clients' devices, which give the run a clock: `"equal"`,
            `"lognormal:sigma=1"`, `"groups:1,1,5"` with each group's slowness, or a table.

    Each class's test examples go to the clients in proportion to their training examples of it,
    or under `natural` to their own clients. Calls on the same data set share one device copy of
    the features, unless the partition changes them; see `FederatedData.stack`. The result carries
    the data set's task, from which every algorithm takes its loss and metrics.
    """
    if not isinstance(dataset, Dataset):
        raise InputError(
            f"federate needs a Dataset, not a {type(dataset).__name__}. "
            "Make one with load or from_arrays."
        )
    if not isinstance(partition, Partition):
        partition = parse(partition)
    clients = _client_count(dataset, partition, clients)
    _check_supply(dataset, clients, examples_per_client)
    if dataset.private and str(partition) == "natural" and examples_per_client:
        raise InputError(
            "With examples_per_client, one client's size decides how many examples the others "
            "keep, which would void the privacy guarantee. Leave it out."
        )
    rng = np.random.default_rng(whole_number("The seed", seed, least=0))

    owner = partition.assign(dataset, clients, examples_per_client, rng)
    domains = partition.domains(dataset) if partition.domains else None
    classes = dataset.classes if has_classes(dataset.task) else 1
    counts, unseen = _label_counts(dataset.strata, owner, clients, classes), _unseen(dataset)
    test_owner, like = _test_owners(dataset, partition, domains, counts, rng)
    x, x_test, y, y_test = dataset.x, dataset.x_test, dataset.y, dataset.y_test
    if partition.shift is not None:
        x, x_test = partition.shift(dataset, owner, like, clients, rng)
    if partition.relabel and domains:
        require_classes(dataset.task, f"The partition {partition}", "Use another partition")
        labels = partition.relabel(classes, rng)
        y, y_test = labels[domains.of_clients[owner], y], labels[domains.of_clients[like], y_test]
        counts = _label_counts(y, owner, clients, classes)

    def on_device(field: str, array: np.ndarray) -> jax.Array:
        copies = _device_copies.setdefault(dataset, {}) if array is getattr(dataset, field) else {}
        if field not in copies or copies[field].is_deleted():  # deleted by buffer donation
            copies[field] = _put(array)
        return copies[field]

    order = None if dataset.private else rng  # one shuffle of all rows would depend on every client
    return FederatedData(
        train=_examples(on_device("x", x), on_device("y", y), owner, clients, order),
        test=_examples(
            on_device("x_test", x_test),
            on_device("y_test", y_test),
            test_owner,
            clients,
            rng,
        ),
        label_counts=_put(counts.astype(np.int32)),
        unseen=_put(unseen) if unseen.any() else None,
        task=dataset.task,
        vocabulary_size=dataset.classes if dataset.task == NEXT_TOKEN else None,
        target=dataset.target,
        fitted=not dataset.private
        and bool(dataset.target or dataset.layout or dataset.vocabulary_size),
        profiles=profiles_for(profiles, dataset, partition, clients, seed) if profiles else None,
    )


def _client_count(dataset: Dataset, partition: Partition, clients: int | None) -> int:
    own = partition.clients(dataset)
    if clients is None and own is None:
        raise InputError(f"The partition {partition} needs a number of clients. Set `clients`.")
    clients = whole_number("The number of clients", own if clients is None else clients)
    if own not in (None, clients):
        raise InputError(
            f"The partition {partition} has {own} clients, not {clients}. "
            f"Leave the number of clients out, or set it to {own}."
        )
    if dataset.task != NEXT_TOKEN and clients * dataset.classes > MAX_LABEL_COUNTS:
        raise InputError(
            f"{clients} clients × {dataset.classes} classes is over the limit of "
            f"{MAX_LABEL_COUNTS:,} label counts. Use fewer clients."
        )
    if clients > len(dataset.y) and not partition.own_test_clients:
        raise InputError(
            f"{clients} clients are more than the {len(dataset.y)} training examples. "
            "Use fewer clients."
        )
    return clients


def _check_supply(dataset: Dataset, clients: int, size: int | None) -> None:
    if size is None:
        return
    examples = len(dataset.y)
    if clients * whole_number("The number of examples per client", size) > examples:
        raise InputError(
            f"{clients} clients with {size} examples each need {clients * size}, but the data has "
            f"{examples} training examples. Use fewer clients, or at most {examples // clients} "
            "examples per client."
        )


def _label_counts(y: np.ndarray, owner: np.ndarray, clients: int, classes: int) -> np.ndarray:
    held = owner != NOBODY
    cells = owner[held].astype(np.int64) * classes + y[held]
    return np.bincount(cells, minlength=clients * classes).reshape(clients, -1)


def _unseen(dataset: Dataset) -> np.ndarray:
    """Which test examples are those of held-out clients."""
    if dataset.client_test is None:
        return np.zeros(len(dataset.y_test), bool)
    held_out = [dataset.client_names.index(name) for name in dataset.unseen_clients]
    return np.isin(dataset.client_test, held_out)


def _test_owners(
    dataset: Dataset,
    partition: Partition,
    domains: Domains | None,
    counts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each test example's owner, and the client whose shift it gets."""
    y = dataset.y_test if has_classes(dataset.task) else np.zeros(len(dataset.y_test), int)
    if partition.own_test_clients and domains:
        return _deal_test_set_by_domain(y, counts, domains, rng)
    if partition.own_test_clients and dataset.client_test is not None:
        return dataset.client_test, dataset.client_test
    dealt = ~_unseen(dataset)  # no other client is given a held-out one's examples
    owner, like = np.full(len(y), NOBODY), np.zeros(len(y), int)
    if domains:
        owner[dealt], like[dealt] = _deal_test_set_by_domain(y[dealt], counts, domains, rng)
    else:
        owner[dealt] = like[dealt] = _deal_test_set(y[dealt], counts, rng)
    return owner, like


def _deal_test_set_by_domain(
    y: np.ndarray, label_counts: np.ndarray, domains: Domains, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Each test example's owner, and a client of its domain even if it has no owner."""
    of_tests = domains.of_tests
    if of_tests is None:
        of_tests = np.argsort(shuffled_by(y, rng)) % len(domains.names)
    owner, like = np.full(len(y), NOBODY), np.full(len(y), NOBODY)
    for domain in range(len(domains.names)):
        rows, members = of_tests == domain, np.flatnonzero(domains.of_clients == domain)
        counts = label_counts[members] if len(members) > 1 else np.ones_like(label_counts[:1])
        place = _deal_test_set(y[rows], counts, rng)
        owner[rows] = np.where(place == NOBODY, NOBODY, members[place])
        like[rows] = members[place]
    return owner, like


def _deal_test_set(y: np.ndarray, label_counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    supply = np.bincount(y, minlength=label_counts.shape[1])
    counts = np.zeros_like(label_counts)
    for label in np.flatnonzero(label_counts.any(0)):
        counts[:, label] = apportion(label_counts[:, label], int(supply[label]), rng)
    return deal(y, counts, rng)


def _examples(
    x: jax.Array, y: jax.Array, owner: np.ndarray, clients: int, rng: np.random.Generator | None
) -> Examples:
    position = np.where(owner == NOBODY, clients, owner)
    size = np.bincount(position, minlength=clients)[:clients]
    index = shuffled_by(position, rng) if rng else np.argsort(position, kind="stable")
    start = np.cumsum(size) - size
    return Examples(x, y, *(_put(array.astype(np.int32)) for array in (index, start, size)))


def _put(array: np.ndarray) -> jax.Array:
    with jax.ensure_compile_time_eval():  # never cache a tracer
        return jax.device_put(array)
