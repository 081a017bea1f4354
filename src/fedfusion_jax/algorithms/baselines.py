"""The published baselines, each FedAvg with one part changed."""

from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax import aggregators, clients, servers
from fedfusion_jax.aggregators.robust import BYZANTINE, SELECTED, TRIM
from fedfusion_jax.algorithms.composition import Options, compose, variant
from fedfusion_jax.clients.proximal import MU
from fedfusion_jax.core.filters import as_filter
from fedfusion_jax.core.types import Anatomy, Path, Scalar, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.servers.optimizers import ADAPTIVE_RATE, MOMENTUM, MOMENTUM_RATE


def fedavg(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """Average the clients' models by their example counts (McMahan et al., arXiv 1602.05629).

    It takes any parts in place of its own, so every other algorithm can be built from it; see
    `Options`.
    """
    return compose(model, optimizer, options)


def fedprox(
    model: Any, optimizer: Optimizer, *, mu: Scalar = MU, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg with `clients.proximal`."""
    return variant("fedprox", model, optimizer, options, client=clients.proximal(mu))


def scaffold(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """FedAvg with `clients.control_variates`. It stores one model's size for every client."""
    return variant("scaffold", model, optimizer, options, client=clients.control_variates())


def fednova(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """FedAvg with `clients.normalised_steps`."""
    return variant("fednova", model, optimizer, options, client=clients.normalised_steps())


def fedavgm(
    model: Any,
    optimizer: Optimizer,
    *,
    server_momentum: Scalar = MOMENTUM,
    server_lr: Scalar = MOMENTUM_RATE,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with `servers.momentum`."""
    return variant(
        "fedavgm", model, optimizer, options, server=servers.momentum(server_momentum, server_lr)
    )


def fedadam(
    model: Any,
    optimizer: Optimizer,
    *,
    server_lr: Scalar = ADAPTIVE_RATE,
    bias_correction: bool = True,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with `servers.adam`."""
    return variant(
        "fedadam", model, optimizer, options, server=servers.adam(server_lr, bias_correction)
    )


def fedyogi(
    model: Any,
    optimizer: Optimizer,
    *,
    server_lr: Scalar = ADAPTIVE_RATE,
    bias_correction: bool = True,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with `servers.yogi`."""
    return variant(
        "fedyogi", model, optimizer, options, server=servers.yogi(server_lr, bias_correction)
    )


def _whole_layers(variables: Variables, anatomy: Anatomy) -> list[Path]:
    if not anatomy.norm_layers:
        raise InputError(
            "FedBN keeps each client's normalisation layers, and this model has none. "
            "Add some (for a built-in model, --norm batch), or use fedavg."
        )
    return [path for layer in anatomy.norm_layers for path in layer.paths]


def fedbn(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """Clients keep their whole normalisation layers (Li et al., arXiv 2102.07623).

    Per-client accuracy uses each client's own layers. The global model gets their average.
    """
    if (policy := options.get("norm_stats", "local")) != "local":
        raise InputError(
            f"FedBN keeps whole normalisation layers on the clients, so norm_stats cannot be "
            f"{policy}. Leave it as local, or give norm_stats={policy} to fedavg."
        )
    kept = [_whole_layers, *([as_filter(own)] if (own := options.get("local")) else [])]
    return compose(model, optimizer, options | {"local": kept}, {"norm_stats": "local"})


def median(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """FedAvg with `aggregators.median`."""
    return variant("median", model, optimizer, options, aggregator=aggregators.median())


def trimmed_mean(
    model: Any, optimizer: Optimizer, *, trim: Scalar = TRIM, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg with `aggregators.trimmed_mean`."""
    return variant(
        "trimmed-mean", model, optimizer, options, aggregator=aggregators.trimmed_mean(trim)
    )


def krum(
    model: Any,
    optimizer: Optimizer,
    *,
    byzantine: int = BYZANTINE,
    selected: int = SELECTED,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with `aggregators.krum`."""
    return variant(
        "krum", model, optimizer, options, aggregator=aggregators.krum(byzantine, selected)
    )
