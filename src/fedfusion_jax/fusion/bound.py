"""Theorem 1 of the paper."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fedfusion_jax.errors import InputError


def convergence_bound(
    steps: ArrayLike,
    *,
    local_steps: int,
    smoothness: float,
    convexity: float,
    gradient_bound: float,
    gradient_variance: float,
    diameter: float,
    component_weights: Sequence[float],
    learning_rate: ArrayLike | None = None,
) -> np.ndarray:
    """The bound L/(E+T) · (A/τ + (E+1)Γ²/2) on E f(w^T) − f(w*).

    Here A = 4η(E−1)²G + η Σ π_m² V + 2ηG + 2ΓG + LΓ². The theorem holds π fixed, and f is the
    objective that π weights.

    Args:
      steps: T, the SGD steps that each client has taken in all.
      local_steps: E, the steps between two aggregations.
      smoothness: L.
      convexity: τ, which must be positive.
      gradient_bound: G, a bound on the mean squared norm of a stochastic gradient.
      gradient_variance: V, a bound on its variance.
      diameter: Γ, of the domain.
      component_weights: π.
      learning_rate: η; by default 2/(τ(T+E)), as in Corollary 1.
    """
    if not 0 < convexity <= smoothness:
        raise InputError(
            f"The bound divides by the convexity τ, so it needs 0 < τ ≤ L, but τ is {convexity} "
            f"and L is {smoothness}. It says nothing about non-convex problems."
        )
    horizon = np.asarray(steps, float) + local_steps
    rate = 2 / (convexity * horizon) if learning_rate is None else np.asarray(learning_rate, float)
    drift = 4 * (local_steps - 1) ** 2 * gradient_bound
    noise = np.square(component_weights).sum() * gradient_variance
    a = rate * (drift + noise + 2 * gradient_bound)
    a = a + 2 * diameter * gradient_bound + smoothness * diameter**2
    return smoothness / horizon * (a / convexity + (local_steps + 1) * diameter**2 / 2)
