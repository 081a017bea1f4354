"""How clients' parameters wait for their weights.

An aggregator such as FedFusion's needs every client's features before it can weigh the first, so
the models have to be kept, or trained twice. The large arrays of a large cohort are kept in half
the space, as updates in float16, which rounds those by up to 0.05%.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Tree
from fedfusion_jax.round.placement import Placement

_LEAST_BYTES = 2**25  # of one array, over the whole cohort
_LARGEST = 16  # in units, which leaves float16 room for small values and for derivatives


class _Update(NamedTuple):
    units: jax.Array  # float16
    unit: jax.Array  # ()


def _is_large(array: jax.Array, cohort: int) -> bool:
    return array.dtype == jnp.float32 and cohort * array.size * 4 >= _LEAST_BYTES


def held_bytes(params: Tree, cohort: int) -> int:
    """The size of what `held` gives."""
    leaves = jax.tree.leaves(params)
    return sum(trees.size_in_bytes(x) // (2 if _is_large(x, cohort) else 1) for x in leaves)


def held(params: Tree, start: Tree, cohort: int) -> Tree:
    """One client's `params`, in the form in which a `cohort` of this size keeps them."""

    def one(own: jax.Array, start: jax.Array) -> jax.Array | _Update:
        if not _is_large(start, cohort):
            return own
        unit = jax.lax.stop_gradient(jnp.maximum(jnp.abs(own - start).max() / _LARGEST, 1e-30))
        return _Update(((own - start) / unit).astype(jnp.float16), unit)

    return jax.tree.map(one, params, start)


def weighted_sum(weights: jax.Array, stacked: Tree, start: Tree, placement: Placement) -> Tree:
    """Σ_k weights[k] · params[k], from what the clients in one device's slots `held`."""

    def one(start: jax.Array, own: jax.Array | _Update) -> jax.Array:
        if not isinstance(own, _Update):
            return trees.weighted_sum(weights, own)

        def term(slot: jax.Array) -> tuple[Tree, jax.Array]:
            return (), weights[slot] * own.unit[slot] * own.units[slot].astype(start.dtype)

        # A product of matrices would first convert them all.
        return weights.sum() * start + placement.map_and_sum(term, jnp.arange(len(weights)))[1]

    return jax.tree.map(one, start, stacked)
