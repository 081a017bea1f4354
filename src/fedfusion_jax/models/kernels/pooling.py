"""Max-pooling without `reduce_window`, whose gradient is slow on a CPU.

As in the stock operation, the gradient goes to the first of several equal values.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fedfusion_jax.models.kernels.convolution import shifted_views


def _cells(x: jax.Array, window: tuple[int, ...]) -> list[jax.Array]:
    """For each position in the window, its value in every tile."""
    tiles = x.reshape([n for side, w in zip(x.shape, window, strict=True) for n in (side // w, w)])
    return [
        tiles[tuple(index for p in position for index in (slice(None), p))]
        for position in itertools.product(*map(range, window))
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _tiled(x: jax.Array, window: tuple[int, ...]) -> jax.Array:
    return functools.reduce(jnp.maximum, _cells(x, window))


def _tiled_forward(x: jax.Array, window: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    cells = _cells(x, window)
    y = functools.reduce(jnp.maximum, cells)
    winner = jnp.full(y.shape, len(cells) - 1, jnp.float32)
    for number in reversed(range(len(cells) - 1)):
        winner = jnp.where(cells[number] == y, number, winner)
    return lax.optimization_barrier((y, winner))


def _tiled_backward(
    window: tuple[int, ...], winner: jax.Array, cotangent: jax.Array
) -> tuple[jax.Array]:
    # Without barriers XLA recomputes the operands for every cell of every tile.
    winner, cotangent = lax.optimization_barrier((winner, cotangent))
    within = tuple(range(1, 2 * len(window), 2))
    numbers = jnp.arange(math.prod(window), dtype=jnp.float32)
    numbers = numbers.reshape([n for w in window for n in (1, w)])
    won = jnp.expand_dims(winner, within) == numbers
    spread = lax.optimization_barrier(jnp.where(won, jnp.expand_dims(cotangent, within), 0))
    return (spread.reshape([n * w for n, w in zip(winner.shape, window, strict=True)]),)


_tiled.defvjp(_tiled_forward, _tiled_backward)


def max_pool(
    x: jax.Array,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
) -> jax.Array:
    """What `lax.reduce_window` gives with `lax.max`; each argument covers every axis."""
    x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(*edges, 0) for edges in padding])
    if tuple(window) == tuple(strides):
        whole = tuple(slice(n - n % w) for n, w in zip(x.shape, window, strict=True))
        return _tiled(x[whole], tuple(window))
    views = shifted_views(x, window, strides, [1] * x.ndim)
    return functools.reduce(lambda a, b: jnp.where((b > a) | jnp.isnan(b), b, a), views)
