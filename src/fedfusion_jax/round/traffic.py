"""Counting the bytes that travel in a round. A count is float32, as int32 ends at 2 GB."""

import jax
import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Anatomy, Variables

UP, DOWN = "bytes_up", "bytes_down"
"""Any part may report these for what else it sends. They are added up, over clients too."""


def model_bytes(variables: Variables, anatomy: Anatomy) -> float:
    """The size of the arrays that travel, which are all but the fixed and the local ones."""
    staying, flat = {*anatomy.fixed, *anatomy.local}, traverse_util.flatten_dict(variables)
    return float(trees.size_in_bytes([x for path, x in flat.items() if path not in staying]))


def total(sizes: jax.Array, sending: jax.Array) -> jax.Array:
    """The sum of `sizes` where `sending`. Equal sizes are rounded once, not at each addition."""
    largest = sizes.max(where=sending, initial=0)
    return largest * sending.sum() - jnp.sum(largest - sizes, where=sending)
