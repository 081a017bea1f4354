"""What travels in a round, and what each stage on the server is shown."""

import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Anatomy, Report, Scalar, Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round import traffic

NOTHING: Mapping[str, Any] = MappingProxyType({})
_UNSET: Any = None


class Population(NamedTuple):
    """All the clients, as a sampler sees them."""

    sizes: jax.Array  # (clients,) example counts
    online: jax.Array | None  # (clients,) bool, or None if all always are
    cohort_size: int  # how many clients the run asks for
    round: jax.Array  # () counted from 1
    remembered: Mapping[str, Tree]  # each `Memory`'s state, by its name
    losses: Callable[[jax.Array], jax.Array]
    """`ids -> losses`: sends those clients the model, and asks for their training losses."""
    model_bytes: float = 0.0  # what it takes to send the model to one client

    @property
    def reachable(self) -> jax.Array:
        """`online`, as an array in either case."""
        return jnp.ones(self.sizes.shape, bool) if self.online is None else self.online


class Broadcast(NamedTuple):
    """What the server sends to a client."""

    variables: Variables
    round: jax.Array  # () counted from 1
    frozen: jax.Array | None = None  # () bool: BatchNorm trains on the statistics sent
    extras: Mapping[str, Tree] = NOTHING  # any arrays by name, which count as bytes
    note: Tree = ()  # stays on the server, and comes back in `Cohort.notes`
    report: Report = NOTHING
    testing: bool = False  # whether the client is sent it to be scored, and not to train


class Reply(NamedTuple):
    """What a client returns. Its update is `model` less the model that it was sent."""

    model: Variables
    loss: jax.Array  # () the mean over the examples trained on
    steps: jax.Array
    size: jax.Array  # () what it counts for in the average: normally, its number of examples
    message: Mapping[str, Tree] = NOTHING  # any arrays by name, which travel with the update
    report: Report = NOTHING


@dataclasses.dataclass(frozen=True)
class Cohort:
    """The replies of one round, as the server sees them.

    Arrays have a leading axis over the cohort. A client that is empty or returned non-finite
    values has size 0, and the global model stands in for its own. So has a place that the sampler
    left empty, whose id is the number of clients. Only the parts of `models` that a stage reads
    are ever stored.
    """

    ids: jax.Array
    sizes: jax.Array  # float32, from `Reply.size`
    steps: jax.Array  # local steps taken
    models: Tree  # the returned `Variables`
    start: Variables  # the model that was sent to all
    round: jax.Array  # () counted from 1
    anatomy: Anatomy
    average: Any  # weights -> Σ weight · params, summed on each device
    label_counts: jax.Array | None = None  # given only to an aggregator that `reads_labels`
    losses: jax.Array = _UNSET  # mean training losses
    lengths: jax.Array = _UNSET  # of the updates of the parameters
    class_counts: Any = None  # () -> the class counts of all clients together
    staleness: jax.Array = _UNSET  # the server's steps since each was sent its model
    messages: Mapping[str, Tree] = dataclasses.field(default_factory=dict)
    reports: Mapping[str, Tree] = dataclasses.field(default_factory=dict)
    notes: Tree = ()  # from `Broadcast.note`
    remembered: Mapping[str, Tree] = dataclasses.field(default_factory=dict)  # as in `Population`
    population: int = 0  # how many clients there are; 0 for a cluster, whose members change
    asked: int = 0  # how many of them the run asks for in a round

    @property
    def model_bytes(self) -> float:
        """What it takes to send the model to one client."""
        return traffic.model_bytes(self.start, self.anatomy)

    @property
    def present(self) -> jax.Array:
        return self.sizes > 0

    @property
    def shares(self) -> jax.Array:
        """FedAvg's weights: each client's share of the examples."""
        return self.sizes / jnp.maximum(self.sizes.sum(), 1)


class Total(NamedTuple):
    """The sums of one round's replies, with nothing about any one client."""

    update: Variables  # Σ weight · update
    message: Mapping[str, Tree]  # Σ message
    weight: Scalar  # Σ weight, by which the round divides `update`
    start: Variables
    round: jax.Array
    anatomy: Anatomy
    population: int
    asked: int
    report: Report = NOTHING


class HiddenCohort:
    """Stands in for the cohort under privacy, so that no part can read round the noise."""

    def __init__(self, cohort: Cohort) -> None:
        for name in ("start", "round", "anatomy", "population", "asked", "model_bytes"):
            setattr(self, name, getattr(cohort, name))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise InputError(
            f"This would void the privacy guarantee. A part on the server reads the cohort's "
            f"`{name}` without noise, as FedNova, FedDyn and a norm_stats other than average or "
            f"local do. Leave that part out."
        )
