"""Random keys of 256 bits, on the stream cipher ChaCha20 (RFC 8439).

JAX's own generator has keys of 64 bits, few enough to try them all.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import define_prng_impl

WORDS = 8
"""The uint32 words of a key."""
_CONSTANT = np.frombuffer(b"expand 32-byte k", "<u4")
_BITS, _SPLIT, _FOLD = range(3)  # a nonce for each use of a key


def _quarter_round(a: jax.Array, b: jax.Array, c: jax.Array, d: jax.Array) -> list[jax.Array]:
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = (d ^ a) << first | (d ^ a) >> (32 - first)
        c += d
        b = (b ^ c) << second | (b ^ c) >> (32 - second)
    return [a, b, c, d]


def blocks(key: jax.Array, counters: jax.Array, nonce: tuple[int, int, int]) -> jax.Array:
    """The cipher's blocks with these numbers, as `(counters, 16)` words."""
    words = jnp.concatenate([_CONSTANT, key, np.array([0, *nonce], np.uint32)])
    first = jnp.broadcast_to(words[:, None], (16, len(counters))).at[12].set(counters)

    def double_round(_: int, rows: list[jax.Array]) -> list[jax.Array]:
        for turn in (-1, 1):  # which brings the diagonals into the columns, and back
            rows = [jnp.roll(row, turn * i, 0) for i, row in enumerate(_quarter_round(*rows))]
        return rows

    return (first + jnp.concatenate(jax.lax.fori_loop(0, 10, double_round, jnp.split(first, 4)))).T


def _stream(key: jax.Array, shape: tuple[int, ...], use: int) -> jax.Array:
    size = math.prod(shape)
    counters = jnp.arange(-(-size // 16), dtype=jnp.uint32)
    return blocks(key, counters, (use, 0, 0)).ravel()[:size].reshape(shape)


def _bits(key: jax.Array, width: int, shape: tuple[int, ...]) -> jax.Array:
    if width == 64:
        return jax.lax.bitcast_convert_type(_stream(key, (*shape, 2), _BITS), jnp.uint64)
    return _stream(key, shape, _BITS).astype(f"uint{width}")


def _fold_in(key: jax.Array, number: jax.Array | int) -> jax.Array:
    return blocks(key, jnp.asarray(number).astype(jnp.uint32)[None], (_FOLD, 0, 0))[0, :WORDS]


_CHACHA = define_prng_impl(
    key_shape=(WORDS,),
    seed=lambda seed: _fold_in(jnp.zeros(WORDS, jnp.uint32), seed),
    split=lambda key, shape: _stream(key, (*shape, WORDS), _SPLIT),
    random_bits=_bits,
    fold_in=_fold_in,
    name="fedfusion_chacha20",
    tag="chacha",
)


def wide_key(words: jax.Array) -> jax.Array:
    """A key for `jax.random` that uses all of these `WORDS` words."""
    return jax.random.wrap_key_data(words, impl=_CHACHA)  # type: ignore[arg-type]
