"""Random permutations that are read at a few positions and never built whole.

A batch then costs the same whatever the largest client holds, and the length may be traced.
The method is the swap-or-not shuffle of Hoang, Morris and Rogaway (CRYPTO 2012).
"""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.hashing import GOLDEN, mix

_PASSES = 20


@jax.named_scope("shuffle")
def shuffled(seed: jax.Array, positions: jax.Array, length: jax.Array | int) -> jax.Array:
    """Entries `positions` of the permutation of `range(length)` that the uint32 `seed` names."""
    size = jnp.maximum(length, 1).astype(jnp.uint32)

    def swap(x: jax.Array, turn: jax.Array) -> tuple[jax.Array, None]:
        salt = mix(mix(seed) + turn * jnp.uint32(GOLDEN))
        pivot = salt % size
        partner = jnp.where(x <= pivot, pivot - x, pivot + size - x)
        return jnp.where(mix(jnp.maximum(x, partner) ^ salt) >> 31 == 1, partner, x), None

    start, turns = positions.astype(jnp.uint32), jnp.arange(_PASSES, dtype=jnp.uint32)
    # On an accelerator every trip of a loop is a launch. On a CPU a loop compiles much sooner.
    return jax.lax.platform_dependent(
        cpu=lambda: jax.lax.scan(swap, start, turns)[0],
        default=lambda: jax.lax.scan(swap, start, turns, unroll=True)[0],
    ).astype(jnp.int32)
