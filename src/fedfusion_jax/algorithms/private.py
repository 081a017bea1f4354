"""FedAvg with client-level differential privacy."""

from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax.aggregators.private import ADAPTIVE, AUTO, QUANTILE, private
from fedfusion_jax.algorithms.composition import Options, variant
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.round.algorithm import Algorithm

NOISE = 1.0


def dp_fedavg(
    model: Any,
    optimizer: Optimizer,
    *,
    clip: Scalar | str = ADAPTIVE,
    noise: float | None = None,
    epsilon: float | None = None,
    delta: float | str = AUTO,
    clip_quantile: Scalar = QUANTILE,
    planned_rounds: int | None = None,
    noise_seed: int | None = None,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with `aggregators.private` and Poisson sampling. Without `epsilon`, `noise` is 1."""
    noise = NOISE if noise is None and epsilon is None else noise
    privacy = private(clip, noise, epsilon, delta, clip_quantile, planned_rounds, noise_seed)
    return variant("dp-fedavg", model, optimizer, options, privacy=privacy)
