"""Convolution as discrete Fourier transforms, for activations laid out with the batch last.

The transforms are separable, so each is a matrix product with a small constant matrix; so is the
mixing of channels at each frequency. Complex numbers are held as pairs of real rows. All the
gradients are matrix products too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class _Transforms(NamedTuple):
    rows: np.ndarray  # (frequencies · 2, height)
    columns: np.ndarray  # (width' · 2, 2 · width)
    kernel: np.ndarray  # (frequencies · width' · 2, taps)
    columns_back: np.ndarray  # (2 · out width, width' · 2)
    rows_back: np.ndarray  # (out height, frequencies · 2)


def _waves(frequencies: int, positions: np.ndarray, period: int) -> np.ndarray:
    """The frequencies are ½, 1½ and so on, so that none is wasted on a purely real wave."""
    return np.exp(-2j * np.pi * np.outer(np.arange(frequencies) + 0.5, positions) / period)


def _as_real(matrix: np.ndarray) -> np.ndarray:
    """A complex (m, n) matrix as the real (2, m, 2, n) one that acts on (real, imaginary)."""
    blocks = np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
    return blocks.reshape(2, matrix.shape[0], 2, matrix.shape[1])


@functools.cache
def _transforms(height: int, width: int, size: int, padding: int) -> _Transforms:
    # A period of side + padding is enough: both edges wrap into the same zeros.
    tall, wide = height + padding, width + padding
    half = (tall + 1) // 2  # real input: the other row frequencies are conjugates
    out_height, out_width = (side + 2 * padding - size + 1 for side in (height, width))
    rows = _waves(half, np.arange(height), tall)
    columns = _as_real(_waves(wide, np.arange(width), wide))
    taps = padding - np.arange(size)
    kernel = np.einsum("fi,gj->fgij", _waves(half, taps, tall), _waves(wide, taps, wide))
    kernel = kernel.reshape(half * wide, size * size)
    columns_back = _as_real(_waves(wide, np.arange(out_width), wide).conj().T / wide)
    copies = np.where(2 * np.arange(half) + 1 == tall, 1, 2)
    rows_back = _waves(half, np.arange(out_height), tall).conj().T * copies / tall
    return _Transforms(
        np.stack([rows.real, rows.imag], 1).reshape(2 * half, height),
        columns.transpose(1, 0, 2, 3).reshape(2 * wide, 2 * width),
        np.stack([kernel.real, kernel.imag], 1).reshape(-1, size * size),
        columns_back.transpose(0, 1, 3, 2).reshape(2 * out_width, 2 * wide),
        np.stack([rows_back.real, -rows_back.imag], 2).reshape(out_height, 2 * half),
    )


def _each(matrix: jax.Array, stack: jax.Array) -> jax.Array:
    """`matrix @ stack[i]` as a batched product, which needs no transposition."""
    return jnp.broadcast_to(matrix, (len(stack), *matrix.shape)) @ stack


def spectral_conv(x: jax.Array, kernel: jax.Array, padding: int) -> jax.Array:
    """Convolve `(height, width, in, batch)` with `(size, size, in, out)` at stride 1."""
    height, width, inputs, batch = x.shape
    size, _, _, outputs = kernel.shape
    constants = _transforms(height, width, size, padding)
    rows, columns, taps, columns_back, rows_back = (jnp.asarray(m, x.dtype) for m in constants)
    half, wide = len(rows) // 2, len(columns) // 2

    spectrum = (rows @ x.reshape(height, -1)).reshape(half, 2 * width, inputs * batch)
    spectrum = _each(columns, spectrum).reshape(half * wide, 2 * inputs, batch)

    response = taps @ kernel.swapaxes(2, 3).reshape(size * size, -1)
    real, imaginary = jnp.split(response.reshape(half * wide, 2 * outputs, inputs), 2, 1)
    spectrum = jnp.block([[real, -imaginary], [imaginary, real]]) @ spectrum

    y = _each(columns_back, spectrum.reshape(half, 2 * wide, outputs * batch))
    y = rows_back @ y.reshape(2 * half, -1)
    y = y.reshape(len(rows_back), len(columns_back) // 2, outputs, batch)
    # Left to itself, XLA computes the cotangent twice, and slowly for the reshaped product.
    return jax.lax.optimization_barrier(y)
