"""Quadratic programmes over client weights."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Scalar, Tree

_ITERATIONS = 200


def balancing_weights(
    points: jax.Array, target: jax.Array, anchor: jax.Array, stiffness: Scalar
) -> jax.Array:
    """The weights w on the simplex that minimise ‖wᵀ·points − target‖² + s·Σ (w − p)²/p.

    `points` is `(clients, dimensions)`, p is `anchor` and s is `stiffness`, which must be
    positive. A client whose anchor is 0 gets 0.
    """
    offsets = points - target[None]

    # In the dual, w = p · max(0, level − offsets·y), and y has only `dimensions` entries.
    def weights_at(y: jax.Array) -> jax.Array:
        cost = (offsets * y[None]).sum(1)
        order = jnp.argsort(cost)
        mass, paid = jnp.cumsum(anchor[order]), jnp.cumsum((anchor * cost)[order])
        level = jnp.min(jnp.where(mass > 0, (1 + paid) / mass, jnp.inf))
        return anchor * jnp.maximum(level - cost, 0)

    curvature = stiffness + (anchor[:, None] * jnp.square(offsets)).sum()
    ratio = jnp.sqrt(stiffness / curvature)
    momentum = (1 - ratio) / (1 + ratio)

    def ascend(_: jax.Array, carry: Tree) -> Tree:
        y, ahead = carry
        slope = (weights_at(ahead)[:, None] * offsets).sum(0) - stiffness * ahead
        new = ahead + slope / curvature
        return new, new + momentum * (new - y)

    zero = jnp.zeros_like(target)
    weights = weights_at(jax.lax.fori_loop(0, _ITERATIONS, ascend, (zero, zero))[0])
    return weights / weights.sum()
