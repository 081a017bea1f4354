"""Gaussian noise whose tails are long enough for differential privacy.

`jax.random.normal` ends at 5.42 standard deviations. An output beyond that bound proves that a
client took part, with a probability far above a typical δ.
"""

import math

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from fedfusion_jax.core.types import Tree

_WORD_BITS = 32
_MAX_WORD_COUNT = 2048
MAX_STANDARD_DEVIATIONS = math.sqrt(2 * math.log(2) * _WORD_BITS * _MAX_WORD_COUNT)
"""The magnitude, about 301, up to which the samples follow the normal distribution."""


def _sample_geometric(key: jax.Array, size: int) -> jax.Array:
    """Return the number of leading zeros in each of `size` streams of random bits.

    A stream needs a further word only if all its earlier words were zero, so the loop almost always
    ends after one iteration.
    """

    def is_incomplete(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        word_index, zero_counts = carry
        return (word_index < _MAX_WORD_COUNT) & (zero_counts == _WORD_BITS * word_index).any()

    def read_word(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        word_index, zero_counts = carry
        words = jax.random.bits(jax.random.fold_in(key, word_index), (size,), jnp.uint32)
        is_all_zero = zero_counts == _WORD_BITS * word_index
        return word_index + 1, zero_counts + is_all_zero * jax.lax.clz(words).astype(jnp.int32)

    initial_carry = jnp.zeros((), jnp.int32), jnp.zeros(size, jnp.int32)
    return jax.lax.while_loop(is_incomplete, read_word, initial_carry)[1]


def sample_normal_like(key: jax.Array, tree: Tree) -> Tree:
    """Sample independent standard normal values by the Box-Muller transform.

    The radius needs the logarithm of a uniform value. That value's binary exponent and mantissa are
    sampled separately, so the logarithm neither underflows nor loses resolution in the tails.

    Args:
      key: a PRNG key of any implementation.
      tree: floating-point arrays.

    Returns:
      A tree with the shapes and dtypes of `tree`.
    """
    values, unravel = ravel_pytree(tree)
    exponent_key, fraction_key = jax.random.split(key)
    words = jax.random.bits(fraction_key, (2, values.size), jnp.uint32)
    mantissa, angle = (words.astype(jnp.float32) + 0.5) * 2.0**-_WORD_BITS
    exponent = _sample_geometric(exponent_key, values.size).astype(jnp.float32)
    radius = jnp.sqrt(2 * (math.log(2) * exponent - jnp.log1p(-mantissa / 2)))
    return unravel((radius * jnp.cos(jnp.pi * angle)).astype(values.dtype))
