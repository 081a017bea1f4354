"""What a partition is, and how two are joined."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.errors import InputError

Assign = Callable[[Dataset, int, int | None, Generator], np.ndarray]
Shift = Callable[[Dataset, np.ndarray, np.ndarray, int, Generator], tuple[np.ndarray, np.ndarray]]


class Domains(NamedTuple):
    """Sets of clients, each with a part of the test set of its own."""

    names: tuple[str, ...]
    of_clients: np.ndarray  # (clients,) indices into `names`
    of_tests: np.ndarray | None = None  # (test examples,); by default each domain gets as many


@dataclasses.dataclass(frozen=True)
class Partition:
    """A rule for `federate`. Two are equal when their string forms are.

    Attributes:
        name: the string form.
        assign: (dataset, clients, examples per client or None, rng) to the owner of each training
            example, or -1 for nobody.
        clients: (dataset) to the number of clients that the rule itself fixes, or None.
        shift: (dataset, training owners, test owners, clients, rng) to new `x` and `x_test`.
        own_test_clients: whether test examples go to the data's `client_test`, where it has one.
        domains: (dataset) to the `Domains` that the clients fall into, if they do.
        relabel: (classes, rng) to each domain's new label for each class.
    """

    name: str
    assign: Assign = dataclasses.field(compare=False, repr=False)
    clients: Callable[[Dataset], int | None] = dataclasses.field(
        default=lambda dataset: None, compare=False, repr=False
    )
    shift: Shift | None = dataclasses.field(default=None, compare=False, repr=False)
    own_test_clients: bool = dataclasses.field(default=False, compare=False, repr=False)
    domains: Callable[[Dataset], Domains] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    relabel: Callable[[int, Generator], np.ndarray] | None = dataclasses.field(
        default=None, compare=False, repr=False
    )

    def __str__(self) -> str:
        return self.name

    def __add__(self, other: "Partition") -> "Partition":
        """The partition in which this one deals the examples, and `other` shifts them."""
        name = f"{self}+{other}"
        if self.shift or self.relabel or not (other.shift or other.relabel):
            raise InputError(
                f"Cannot join {name}: the first must only deal the examples, and the second must "
                f"shift them. Write it like mixture:0.5+rotate:32,10,5,3."
            )
        if other.domains and (self.domains or self.own_test_clients):
            raise InputError(f"Cannot join {name}: both say whose each test example is. Use one.")

        def clients(dataset: Dataset) -> int | None:
            first, second = self.clients(dataset), other.clients(dataset)
            if first and second and first != second:
                raise InputError(
                    f"{self} has {first} clients, and {other} {second}. Make them agree."
                )
            return first or second

        domains = self.domains or other.domains
        return Partition(
            name, self.assign, clients, other.shift, self.own_test_clients, domains, other.relabel
        )

    def groups_of(self, dataset: Dataset) -> np.ndarray | None:
        """Each client's group, domain or site, or None if the clients have none."""
        if self.domains:
            return self.domains(dataset).of_clients
        name, _, sizes = self.name.partition("+")[0].partition(":")
        if name == "groups":
            return np.repeat(range(sizes.count(",") + 1), list(map(int, sizes.split(","))))
        return np.arange(len(dataset.client_names)) if self.own_test_clients else None

    def names(self, dataset: Dataset) -> list[tuple[str, str]] | None:
        """Each client's name and that of its site or domain, or None if they are just numbered."""
        if self.domains is None:
            return (
                [(name, name) for name in dataset.client_names] if self.own_test_clients else None
            )
        sites, of_clients, _ = self.domains(dataset)
        if not self.own_test_clients:
            return [(str(client), sites[site]) for client, site in enumerate(of_clients)]
        places = np.arange(len(of_clients)) - np.searchsorted(of_clients, of_clients) + 1
        return [
            (f"{sites[s]}-{place}", sites[s]) for s, place in zip(of_clients, places, strict=True)
        ]
