"""Line 12 of Algorithm 1: from allocations to one weight per client."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.fusion.features import principal_coordinates, standardise
from fedfusion_jax.fusion.screening import median
from fedfusion_jax.fusion.settings import FusionSettings


class Fusion(NamedTuple):
    """The weights of one aggregation, and how they came about."""

    weights: jax.Array  # (clients,) non-negative, with sum 1
    allocations: jax.Array  # (clients, components) a; zero for an absent client
    component_weights: jax.Array  # (components,) π
    elbo: jax.Array  # () per client
    vae_steps: jax.Array  # ()
    fallback: jax.Array  # () bool: the fit was not finite, so the weights are FedAvg's


def _noise(points: jax.Array, present: jax.Array) -> jax.Array:
    """The variance among clients that are alike: half the typical gap to the nearest other."""
    lengths = jnp.square(points).sum(1)
    gaps = lengths[:, None] + lengths[None] - 2 * jnp.matmul(points, points.T, precision="highest")
    others = present[None] & ~jnp.eye(len(points), dtype=bool)
    return median(gaps.min(1, where=others, initial=jnp.inf), present) / 2


def merge_duplicates(allocations: jax.Array, points: jax.Array, resolution: Scalar) -> jax.Array:
    """Join the two nearest components while their members' means lie within `resolution`.

    The VAE spends its spare components on small differences inside the largest group. π would
    count each of them, and so hand the majority back its votes. The means of a few clients differ
    by noise alone, so that part of each gap is left out.
    """
    noise = _noise(points, allocations.sum(1) > 0)
    components = jnp.arange(allocations.shape[1])

    def merge(_: jax.Array, allocations: jax.Array) -> jax.Array:
        held = allocations.sum(0)
        centres = jnp.matmul(allocations.T, points, precision="highest")
        centres /= jnp.maximum(held, 1e-30)[:, None]
        gaps = jnp.square(centres[:, None] - centres[None]).sum(-1)
        errors = noise / jnp.maximum(held, 1)
        gaps = jnp.maximum(gaps - errors[:, None] - errors[None], 1e-3 * gaps)
        pairs = (components[:, None] < components[None]) & (jnp.outer(held, held) > 0)
        gaps = jnp.where(pairs, gaps, jnp.inf)
        into, out = jnp.divmod(gaps.argmin(), len(components))
        merged = allocations.at[:, into].add(allocations[:, out]).at[:, out].set(0)
        return jnp.where(gaps.min() < resolution, merged, allocations)

    return jax.lax.fori_loop(0, len(components) - 1, merge, allocations)


def component_weights(allocations: jax.Array, present: jax.Array) -> jax.Array:
    """π_m ∝ exp(mean_k a_km), over the components that hold at least half a client."""
    held = jnp.where(present[:, None], allocations, 0).sum(0)
    in_use = held >= jnp.minimum(0.5, held.max())
    return jax.nn.softmax(held / jnp.maximum(present.sum(), 1), where=in_use)


def client_weights(allocations: jax.Array, pi: jax.Array, sizes: jax.Array) -> jax.Array:
    """Each client's weight in Σ_m π_m w_m, where w_m = Σ_k n_k a_km w_k / Σ_k n_k a_km."""
    mass = sizes[:, None] * allocations
    return (mass / jnp.maximum(mass.sum(0, keepdims=True), 1e-30) * pi[None]).sum(1)


def cap_weights(weights: jax.Array, shares: jax.Array, max_boost: Scalar) -> jax.Array:
    """Hold each weight to `max_boost` times its share, and scale the others up to a sum of 1."""
    caps = max_boost * shares
    weights = jnp.maximum(weights, 1e-8 * shares)  # so that anyone can take up the excess
    # Clients reach their caps in this order as a common factor grows. Supposing that the first j
    # are capped gives a lower bound on the factor, which is tight for the right j.
    order = jnp.argsort(jnp.where(shares > 0, caps / weights, jnp.inf))
    capped = jnp.cumsum(caps[order]) - caps[order]
    free = jax.lax.cumsum(weights[order], reverse=True)
    factor = jnp.max(jnp.where(free > 0, (1 - capped) / free, 0))
    weights = jnp.minimum(factor * weights, caps)
    return weights / jnp.maximum(weights.sum(), 1e-30)


def fusion_weights(
    key: jax.Array,
    blocks: Sequence[jax.Array],
    sizes: jax.Array,
    settings: FusionSettings | None = None,
) -> Fusion:
    """Lines 4 to 12 of Algorithm 1.

    Args:
      key: for the VAE's first weights and its samples.
      blocks: from `norm_blocks`; their order does not matter.
      sizes: `(clients,)` example counts. A client of size 0 is absent and changes nothing, so a
        cohort can be padded to a fixed length.
      settings: the defaults if not given.
    """
    from fedfusion_jax.fusion.vae import fit  # distrax takes seconds to import

    settings = settings or FusionSettings()
    sizes = jnp.asarray(sizes, jnp.float32)
    chex.assert_rank(sizes, 1)
    present = sizes > 0
    order = jnp.argsort(~present)  # absent clients last, so that they shift nobody's samples
    features = principal_coordinates(standardise(blocks, present)[order])
    fitted = fit(key, features, present[order], settings)
    allocations = jnp.where(present[order, None], fitted.allocations, 0)
    allocations = merge_duplicates(allocations, features.leading, settings.resolution)
    allocations = allocations[jnp.argsort(order)]

    fallback = ~trees.all_finite((allocations, fitted.elbo))
    single = present[:, None] & (jnp.arange(settings.components) == 0)[None]
    allocations = jnp.where(fallback, single, allocations)
    pi = component_weights(allocations, present)
    shares = sizes / jnp.maximum(sizes.sum(), 1e-30)
    weights = cap_weights(client_weights(allocations, pi, sizes), shares, settings.max_boost)
    return Fusion(weights, allocations, pi, fitted.elbo, fitted.steps, fallback)
