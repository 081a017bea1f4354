"""The parts that the options `norm_stats` and `freeze_round` stand for."""

from collections.abc import Mapping
from typing import Any

from fedfusion_jax import servers
from fedfusion_jax.core.filters import Filter
from fedfusion_jax.core.types import Anatomy, Path, Setup, Tree, Variables
from fedfusion_jax.errors import InputError, refuse_idle
from fedfusion_jax.round.stages import Server, no_state, unchanged

POLICIES = ("average", "pooled", "frozen", "auto", "shared", "local")


def _statistics(variables: Variables, anatomy: Anatomy) -> list[Path]:
    return [path for layer in anatomy.norm_layers for path in layer.statistics]


def _require_statistics(setup: Setup, policy: str) -> None:
    if not _statistics(setup.variables, setup.anatomy):
        refuse_idle(
            f"norm_stats={policy} acts on BatchNorm's running statistics, and this model has none "
            f"that train. Leave it out."
        )


def normalisation_parts(options: Mapping[str, Any], usual: str) -> tuple[Server, Filter | None]:
    """What the server does with the statistics, and the arrays that clients keep.

    A policy other than the algorithm's `usual` one needs a model with statistics.
    """
    policy, freeze_round = options["norm_stats"], options["freeze_round"]
    if policy not in POLICIES:
        raise InputError(f"norm_stats must be one of {', '.join(POLICIES)}, not {policy!r}.")
    if freeze_round is not None and policy != "frozen":
        raise InputError(f"freeze_round needs norm_stats=frozen, but norm_stats is {policy}.")
    server = {
        "pooled": servers.pooled_statistics,
        "frozen": lambda: servers.frozen_statistics(freeze_round),
        "auto": servers.settled_statistics,
        "shared": servers.shared_statistics,
    }.get(policy, lambda: Server(no_state, unchanged))()

    def init(setup: Setup) -> Tree:
        if policy not in (usual, "average"):
            _require_statistics(setup, policy)
        return server.init(setup)

    return server._replace(init=init), _statistics if policy == "local" else None
