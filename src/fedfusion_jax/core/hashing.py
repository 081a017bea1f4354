"""An integer hash, and random keys built on it that compile in a fraction of Threefry's time."""

import math

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl

GOLDEN = 0x9E3779B9
"""2³²/φ: multiples of it are spread evenly over the 32-bit integers."""


def mix(x: jax.Array) -> jax.Array:
    """A bijection of uint32 that scatters its input, with MurmurHash3's final constants."""
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _word(key: jax.Array, counter: jax.Array | int, purpose: int) -> jax.Array:
    spread = jnp.asarray(counter).astype(jnp.uint32) * jnp.uint32(GOLDEN)
    return mix(mix(spread + key[0]) ^ (key[1] + jnp.uint32(purpose)))


def _fold_in(key: jax.Array, counter: jax.Array | int) -> jax.Array:
    return jnp.stack([_word(key, counter, 1), _word(key, counter, 2)], -1)


def _counters(shape: tuple[int, ...]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    bits = _word(key, _counters(shape), 0).astype(f"uint{width}")
    return bits << 32 | _word(key, _counters(shape), 3) if width == 64 else bits


_QUICK = define_prng_impl(
    key_shape=(2,),
    seed=lambda seed: _fold_in(jnp.zeros(2, jnp.uint32), seed),
    split=lambda key, shape: _fold_in(key, _counters(shape)),
    random_bits=_bits,
    fold_in=_fold_in,
    name="fedfusion_quick",
    tag="quick",
)


def quick_key(key: jax.Array) -> jax.Array:
    """A key for initial weights or Monte Carlo noise, derived from `key`.

    A draw depends on its position alone, so adding rows to an array changes none before them.
    """
    words = jax.random.key_data(key)
    return jax.random.wrap_key_data(_fold_in(words[-2:], words[0]), impl=_QUICK)  # type: ignore[arg-type]
