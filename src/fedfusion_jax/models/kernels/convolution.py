"""Two-dimensional convolution of NHWC by HWIO whose gradients are fast on a CPU."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fedfusion_jax.models.kernels import winograd
from fedfusion_jax.models.kernels.geometry import Padding, Pair, adjoint_padding

FEW_CHANNELS = 4


def _direct(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    # Barriers stop XLA from folding transposes into a layout that has no fast kernel, and under
    # `vmap` a loop is many times faster than the grouped convolution that would result.
    @jax.custom_batching.sequential_vmap
    def convolve(x: jax.Array, kernel: jax.Array) -> jax.Array:
        x, kernel = lax.optimization_barrier((x, kernel))
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (1, 1), padding, dimension_numbers=layout)
        return lax.optimization_barrier(y)

    return convolve(x, kernel)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _unit_stride(x: jax.Array, kernel: jax.Array, padding: Padding) -> jax.Array:
    return _direct(x, kernel, padding)


def _unit_stride_backward(
    padding: Padding, saved: tuple[jax.Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    mirrored = kernel[::-1, ::-1].swapaxes(2, 3)
    to_input = _direct(cotangent, mirrored, adjoint_padding(kernel.shape, padding))
    to_kernel = _direct(x.transpose(3, 1, 2, 0), cotangent.transpose(1, 2, 0, 3), padding)
    return to_input, to_kernel.transpose(1, 2, 0, 3)


_unit_stride.defvjp(
    lambda x, kernel, padding: (_direct(x, kernel, padding), (x, kernel)), _unit_stride_backward
)


def shifted_views(
    x: jax.Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Iterator[jax.Array]:
    """For each position in a sliding window, row by row, the values that it passes over."""
    spans = [n - (w - 1) * d for n, w, d in zip(x.shape, window, dilation, strict=True)]
    for position in itertools.product(*map(range, window)):
        first = [p * d for p, d in zip(position, dilation, strict=True)]
        yield lax.slice(x, first, [f + s for f, s in zip(first, spans, strict=True)], strides)


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Pair, padding: Padding, dilation: Pair, groups: int
) -> jax.Array:
    """What `lax.conv_general_dilated` gives for NHWC input and an HWIO kernel."""
    height, width, inputs, _ = kernel.shape
    if groups > 1 and inputs > 1:
        parts = zip(jnp.split(x, groups, 3), jnp.split(kernel, groups, 3), strict=True)
        return jnp.concatenate([convolve(*p, strides, padding, dilation, 1) for p in parts], 3)
    plain = strides == dilation == (1, 1) and min(min(padding)) >= 0
    if plain and winograd.suits(x, kernel, padding):
        return winograd.winograd_conv(x, kernel, padding)
    # On a plane no larger than the kernel, XLA's convolution would work mostly on padding.
    if plain and inputs > FEW_CHANNELS and 1 < height * width < x.shape[1] * x.shape[2]:
        return _unit_stride(x, kernel, padding)
    return by_patches(x, kernel, strides, padding, dilation, groups)


def by_patches(
    x: jax.Array, kernel: jax.Array, strides: Pair, padding: Padding, dilation: Pair, groups: int
) -> jax.Array:
    """The same as a matrix product, for one group or one input channel in each."""
    height, width, inputs, outputs = kernel.shape
    edges = [(0, 0, 0), (*padding[0], 0), (*padding[1], 0), (0, 0, 0)]
    x = lax.pad(x, jnp.zeros((), x.dtype), edges)
    window = ((1, height, width, 1), (1, *strides, 1), (1, *dilation, 1))
    if groups > 1:  # depthwise
        views = shifted_views(jnp.repeat(x, outputs // groups, 3), *window)
        taps = kernel.reshape(-1, 1, 1, 1, outputs)
        return functools.reduce(jnp.add, (v * t for v, t in zip(views, taps, strict=True)))
    views = shifted_views(x, *window)
    matrix = kernel.reshape(-1, outputs)
    if inputs > FEW_CHANNELS:
        patches = jnp.concatenate(list(views), 3)
        return (patches.reshape(-1, len(matrix)) @ matrix).reshape(*patches.shape[:3], outputs)
    # With few channels, copying whole planes is far quicker than interleaving single values.
    planes = jnp.concatenate([view.transpose(3, 0, 1, 2) for view in views])
    y = jnp.einsum("kn,ko->no", planes.reshape(len(matrix), -1), matrix)
    return y.reshape(*planes.shape[1:], outputs)
