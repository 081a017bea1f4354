"""Short vectors that keep the lengths and angles of long ones."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fedfusion_jax.core.hashing import mix


def sketch(blocks: Sequence[jax.Array], width: int) -> jax.Array:
    """`(clients, width)` from blocks of `(clients, ...)`, the same map in every round.

    Each number gets a fixed random sign, and every `width`-th are added up, as in a count sketch.
    """
    total, done = jnp.zeros((len(blocks[0]), width), jnp.float32), 0
    for block in blocks:
        rows = block.reshape(len(block), -1)
        positions = jnp.arange(rows.shape[1], dtype=jnp.uint32) + jnp.uint32(done % 2**32)
        signed = jnp.where((mix(positions) >> 31 == 0)[None], rows, -rows)
        signed = jnp.pad(signed, ((0, 0), (done % width, -(done + rows.shape[1]) % width)))
        total, done = total + signed.reshape(len(rows), -1, width).sum(1), done + rows.shape[1]
    return total
