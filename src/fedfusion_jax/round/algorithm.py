"""An algorithm: a model, a way to train it locally, and one part for each stage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import optax

from fedfusion_jax.core.filters import Filter
from fedfusion_jax.core.types import Anatomy, Model
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.attack import Attack
from fedfusion_jax.round.batches import Recipe
from fedfusion_jax.round.local import Schedule
from fedfusion_jax.round.stages import (
    Aggregator,
    Calibration,
    Client,
    Memory,
    Sampler,
    Server,
    SumAggregator,
    Timing,
    Uplink,
)
from fedfusion_jax.tasks import Metric


class Algorithm(NamedTuple):
    """The parts that a round runs. `fedavg` builds one from any parts."""

    model: Model
    optimizer: optax.GradientTransformation
    recipe: Recipe
    schedule: Schedule | None
    sampler: Sampler
    client: Client
    uplink: Uplink | None
    aggregator: Aggregator | SumAggregator
    server: Server
    metrics: Mapping[str, Metric]
    options: Mapping[str, Any]
    """The options that every algorithm takes, as they were resolved."""
    trainable: Filter | None = None
    local: Filter | None = None
    calibration: Calibration | None = None
    pools_clients: bool = False
    """Whether all examples are handed to a single client."""
    attack: Attack | None = None
    timing: Timing | None = None

    def __hash__(self) -> int:  # so that it can be a static argument of `jax.jit`
        return hash(self.model)

    @property
    def reads_labels(self) -> bool:
        return isinstance(self.aggregator, Aggregator) and self.aggregator.reads_labels

    @property
    def federated(self) -> bool:
        """False for a reference that uses what no real server could."""
        return not (self.pools_clients or self.reads_labels)

    @property
    def personal(self) -> bool:
        """Whether clients have models of their own."""
        return bool(self.local or self.client.personalise or self.server.send_to)

    def scores_own_models(self, anatomy: Anatomy) -> bool:
        """Whether the test scores are those of the clients' own models, and not the global one's.

        They are, unless clients keep nothing of their own but normalisation layers.
        """
        layers = {path for layer in anatomy.norm_layers for path in layer.paths}
        return bool(self.client.personalise or self.server.send_to or set(anatomy.local) - layers)

    @property
    def memories(self) -> dict[str, Memory]:
        """Those that the stages list, by name. Stages that list the same one share it."""
        found: dict[str, Memory] = {}
        for stage in (self.sampler, self.aggregator, self.server):
            for memory in getattr(stage, "remembers", ()):
                if found.setdefault(memory.name, memory) != memory:
                    raise InputError(
                        f"Two parts bring different memories named {memory.name!r}. Rename one, "
                        f"or give both parts the same one, with the same options."
                    )
        return found
