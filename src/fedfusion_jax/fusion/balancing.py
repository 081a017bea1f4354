"""Choosing a cohort, and weighting it, so that the estimated distributions come out even."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.fusion import screening
from fedfusion_jax.fusion.estimates import Estimates
from fedfusion_jax.fusion.simplex import balancing_weights
from fedfusion_jax.fusion.weights import cap_weights


def even_cohort(offsets: jax.Array, costs: jax.Array, count: int) -> jax.Array:
    """`count` different rows of `offsets`, taken one at a time so that their sum stays near 0.

    Each is the row that points most against the sum so far, after its `costs`. A row of zeros has
    no advantage, so a client that merely looks balanced is not sought.
    """

    def take(carry: Tree, _: None) -> tuple[Tree, jax.Array]:
        total, taken = carry
        scores = jnp.where(taken, jnp.inf, (offsets * total[None]).sum(1) + costs)
        row = scores.argmin()
        return (total + offsets[row], taken.at[row].set(True)), row

    start = (jnp.zeros_like(offsets[0]), jnp.zeros(len(offsets), bool))
    return jax.lax.scan(take, start, length=count)[1]


def even_weights(
    estimates: Estimates,
    ids: jax.Array,
    shares: jax.Array,
    discounts: jax.Array,
    stiffness: Scalar,
    max_boost: Scalar,
) -> jax.Array:
    """Weights near `shares` under which the mean offset of `ids` is nearest to 0.

    A client that is not credible gets its share, since it may be an honest one that the model has
    yet to learn. One that keeps contradicting its neighbours loses that share. A client whose
    classes are rare gets at least its share. The `discounts` of outsized updates come on top.
    """
    own = estimates.of(ids)
    offsets = own.credibility[:, None] * estimates.offsets(ids)
    shares *= jnp.maximum(screening.standing(own.dissent), 1e-6)
    shares /= shares.sum()
    weights = balancing_weights(offsets, jnp.zeros_like(offsets[0]), shares, stiffness)
    boosts = 1 + (max_boost - 1) * own.credibility
    floors = shares * estimates.has_rare_classes(ids)
    surplus = jnp.maximum(cap_weights(weights, shares, boosts) - floors, 0)
    weights = floors + surplus * jnp.maximum(1 - floors.sum(), 0) / (surplus.sum() + 1e-30)
    weights *= discounts
    return weights / weights.sum()
