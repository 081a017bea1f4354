"""Convolution of one channel, with the batch last, as a matrix product with its patches."""

import jax
import jax.numpy as jnp

Pair = tuple[jax.Array, jax.Array]


@jax.custom_vjp
def _combine(matrix: jax.Array, patches: jax.Array) -> jax.Array:
    """`(taps, out)` and `(rows, taps, n)` to `(rows, out, n)`."""
    return jnp.broadcast_to(matrix.T, (len(patches), *matrix.T.shape)) @ patches


def _backward(saved: Pair, cotangent: jax.Array) -> Pair:
    matrix, patches = saved
    # Twice as fast as what autodiff gives: the operands the other way round, fused with the sum.
    by_row = jax.lax.dot_general(patches, cotangent, (((2,), (2,)), ((0,), (0,))))
    return jax.lax.optimization_barrier(by_row).sum(0), _combine(matrix.T, cotangent)


_combine.defvjp(lambda *operands: (_combine(*operands), operands), _backward)


def patch_conv(
    x: jax.Array, kernel: jax.Array, padding: int, bias: jax.Array | None = None
) -> jax.Array:
    """Convolve `(height, width, 1, batch)` directly, into `(height, out, width, batch)`.

    With one input channel there is no mixing for the transforms to save. A `bias` is one more
    tap, on ones, which saves a pass over the output in each direction.
    """
    size, _, _, outputs = kernel.shape
    x = jnp.pad(x.swapaxes(1, 2), ((padding, padding), (0, 0), (padding, padding), (0, 0)))
    height, _, width, batch = x.shape
    height, width, x = height - size + 1, width - size + 1, x.reshape(height, 1, -1)
    columns = [x[:, :, j * batch : (j + width) * batch] for j in range(size)]
    across = jnp.concatenate(columns, 1)
    patches, matrix = [across[i : i + height] for i in range(size)], kernel.reshape(-1, outputs)
    if bias is not None:
        patches.append(jnp.ones((height, 1, width * batch), x.dtype))
        matrix = jnp.concatenate([matrix, bias.reshape(1, outputs)])
    return _combine(matrix, jnp.concatenate(patches, 1)).reshape(height, outputs, width, batch)
