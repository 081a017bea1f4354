"""3×3 convolution by Winograd's F(4×4, 3×3), after Lavin and Gray (arXiv 1509.09308).

A 4×4 tile of outputs takes 36 multiplications for each pair of channels instead of 144. The
transforms and the mixing of channels are all matrix products, and so are both gradients.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fedfusion_jax.models.kernels.geometry import Padding, Pair, adjoint_padding

Arrays = tuple[jax.Array, jax.Array]

_LEAST_CHANNELS = 32
_LEAST_PIXELS = 256  # in the whole batch
_TILE = 4
_SPAN = _TILE + 2
_POINTS = np.array([0, 1, -1, 0.5, -2])  # and infinity


def _values(terms: int) -> np.ndarray:
    """From a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_INPUT, _KERNEL, _OUTPUT = (
    np.kron(matrix, matrix)
    for matrix in (np.linalg.inv(_values(_SPAN)).T, _values(3), _values(_TILE))
)


def _transform(matrix: np.ndarray, stack: jax.Array) -> jax.Array:
    flat = lax.optimization_barrier(stack.reshape(len(stack), -1))
    product = lax.optimization_barrier(jnp.asarray(matrix, stack.dtype) @ flat)
    return product.reshape(len(matrix), *stack.shape[1:])


def _tiles(x: jax.Array, span: int, corner: Pair, grid: Pair) -> jax.Array:
    """`(span², tiles, channels)`: windows at every `_TILE` pixels, from `corner` outside `x`."""
    batch, height, width, channels = x.shape
    offsets = np.arange(span)
    rows = (offsets[:, None] + _TILE * np.arange(grid[0]) - corner[0])[:, None, None, :, None]
    columns = (offsets[:, None] + _TILE * np.arange(grid[1]) - corner[1])[None, :, None, None, :]
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixel = (jnp.arange(batch)[None, None, :, None, None] * height + rows) * width + columns
    pixel = jnp.where(inside, pixel, batch * height * width).reshape(span * span, -1)
    # A last row of zeros stands for the padding, and the barriers leave a plain copy of rows.
    pixels = jnp.pad(x.reshape(-1, channels), ((0, 1), (0, 0)))
    pixels, pixel = lax.optimization_barrier((pixels, pixel))
    tiles = pixels.at[pixel].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return lax.optimization_barrier(tiles)


def _output_size(x: jax.Array, padding: Padding) -> Pair:
    return x.shape[1] + sum(padding[0]) - 2, x.shape[2] + sum(padding[1]) - 2


def _grid(size: Sequence[int]) -> Pair:
    return -(-size[0] // _TILE), -(-size[1] // _TILE)


def _mix(spectrum: jax.Array, response: jax.Array, axis: int) -> jax.Array:
    """At each point, the product of `(tiles, channels)` with the response along its `axis`."""
    points = ((0,), (0,))
    if 4 * spectrum.shape[1] > response.shape[axis]:
        return lax.dot_general(spectrum, response, (((2,), (axis,)), points))
    # XLA first makes a packed copy of the second operand, which is slow if it is far the larger.
    product = lax.dot_general(response, spectrum, (((axis,), (2,)), points))
    return lax.optimization_barrier(product).swapaxes(1, 2)


def _correlate(x: jax.Array, response: jax.Array, padding: Padding, back: bool = False) -> Arrays:
    """The output, and the transformed input. `back` mirrors the kernel and swaps its channels.

    Mirroring each tile does the same as mirroring the kernel, so one response serves both ways.
    """
    size, step = _output_size(x, padding), -1 if back else 1
    grid = _grid(size)
    tiles = _tiles(x, _SPAN, (padding[0][0], padding[1][0]), grid)
    spectrum = _transform(_INPUT[:, ::step], tiles)
    y = _transform(_OUTPUT.T[::step], _mix(spectrum, response, 1 + back))
    y = y.reshape(_TILE, _TILE, len(x), *grid, -1).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(len(x), _TILE * grid[0], _TILE * grid[1], -1)
    return lax.optimization_barrier(y[:, : size[0], : size[1]]), spectrum


def suits(x: jax.Array, kernel: jax.Array, padding: Padding) -> bool:
    """Whether the saving repays the transforms, and the type has the digits that they cost."""
    return (
        kernel.shape[:2] == (3, 3)
        and min(kernel.shape[2:]) >= _LEAST_CHANNELS
        and len(x) * math.prod(_output_size(x, padding)) >= _LEAST_PIXELS
        and x.dtype in (jnp.float32, jnp.float64)
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def winograd_conv(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    """Convolve NHWC with `(3, 3, in, out)` at stride 1."""
    return _forward(x, kernel, padding)[0]


def _forward(x: jax.Array, kernel: jax.Array, padding: Padding) -> tuple[jax.Array, Arrays]:
    response = _transform(_KERNEL, kernel.reshape(9, *kernel.shape[2:]))
    y, spectrum = _correlate(x, response, padding)
    return y, (spectrum, response)


def _backward(padding: Padding, saved: Arrays, cotangent: jax.Array) -> Arrays:
    spectrum, response = saved
    to_input, _ = _correlate(cotangent, response, adjoint_padding((3, 3), padding), back=True)
    wanted = _transform(_OUTPUT, _tiles(cotangent, _TILE, (0, 0), _grid(cotangent.shape[1:3])))
    to_response = jnp.einsum("pti,pto->pio", spectrum, wanted)
    return to_input, _transform(_KERNEL.T, to_response).reshape(3, 3, *response.shape[1:])


winograd_conv.defvjp(_forward, _backward)
