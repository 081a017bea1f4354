"""Yardsticks, which share nothing or use what no real server has."""

from typing import Any, Unpack

import jax
from optax import GradientTransformation as Optimizer

from fedfusion_jax import aggregators
from fedfusion_jax.aggregators.oracle import STIFFNESS
from fedfusion_jax.algorithms.composition import Options, compose, variant
from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import refuse_idle
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.stages import Proposal, Server, no_state

_COMBINING = ("uplink", "aggregator", "privacy", "buckets", "local")


def _refuse(reason: str, options: Options, policies: tuple[str, ...], *parts: str) -> None:
    """Refuse the `parts`, and statistics `policies`, that for `reason` would do nothing."""
    for part, given in options.items():
        if given is not None and (part in parts or (part == "norm_stats" and given in policies)):
            name = "uplink or compression" if part == "uplink" else part.replace("_", " ")
            refuse_idle(f"{reason}, so it takes no such {name}. Give that option to fedavg.")


def centralized(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """One model on all the clients' examples together; not federated."""
    idle = "sampler", "client", "client_rule", *_COMBINING
    _refuse("centralized has no clients", options, ("pooled", "auto", "local"), *idle)
    return compose(model, optimizer, options)._replace(pools_clients=True)


def _unchanged(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
    return proposal._replace(variables=proposal.current), state


def local(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """Each client trains alone, and is scored with its own model; nothing travels.

    The global model stays the first one, which is all that a client has until it trains.
    """
    idle = "server", "server_optimizer", "smoothing", "target", "calibrate", "freeze_round"
    _refuse(
        "local shares nothing",
        options,
        ("pooled", "frozen", "auto", "shared", "local"),
        *idle,
        *_COMBINING,
    )
    algorithm = compose(model, optimizer, {**options, "local": "*"})
    if algorithm.client.server:
        refuse_idle("local shares nothing, so it takes no client that talks to the server.")
    return algorithm._replace(server=Server(no_state, _unchanged))


def oracle(
    model: Any, optimizer: Optimizer, *, stiffness: Scalar = STIFFNESS, **options: Unpack[Options]
) -> Algorithm:
    """Weights that even out the clients' true label counts; not federated."""
    return variant("oracle", model, optimizer, options, aggregator=aggregators.oracle(stiffness))
