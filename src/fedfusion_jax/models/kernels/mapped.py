"""Convolution for a GPU that trains many clients at once, each with a kernel of its own.

`jax.vmap` would turn the convolution and both its gradients into grouped forward convolutions, and
cuDNN's backward kernels would go unused. Here each of the three is either a loop over the clients,
or one batched matrix product with the patches.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from fedfusion_jax.models.kernels.convolution import FEW_CHANNELS

Bilinear = Callable[[jax.Array, jax.Array], jax.Array]

_FILLING_FLOPS = 1e9  # so much work takes a recent GPU longer than its launch does
_MOST_PATCH_BYTES = 2**28
_TIMED_CALLS = 5
_timings: dict[str, float] = {}


def _may_time() -> bool:
    """A timing can end either way, so not where runs must repeat or processes must agree."""
    repeatable = "nondeterministic_ops" in os.environ.get("XLA_FLAGS", "")
    return jax.devices()[0].platform == "gpu" and jax.process_count() == 1 and not repeatable


def _seconds(function: Bilinear, *operands: jax.Array) -> float:
    """The least of a few timings on arrays of these shapes, taken once for each computation."""
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]

    def measure() -> float:
        lowered = jax.jit(function).lower(*shapes)
        if (text := lowered.as_text()) not in _timings:
            compiled, times = lowered.compile(), []
            arrays = jax.device_put([np.ones(x.shape, x.dtype) for x in shapes])
            for _ in range(_TIMED_CALLS):
                began = time.perf_counter()
                jax.block_until_ready(compiled(*arrays))
                times.append(time.perf_counter() - began)
            _timings[text] = min(times)
        return _timings[text]

    with ThreadPoolExecutor(1) as thread:  # which is outside the trace in progress
        return thread.submit(measure).result()


def _loops(kernel: tuple[int, ...], y: Any, clients: int) -> bool | None:
    """Whether a loop beats the patches, for a kernel of (out, in, ...); `None` if unsure."""
    outputs, inputs, *window = kernel
    taps = inputs * int(np.prod(window))
    if inputs <= FEW_CHANNELS or taps == inputs:  # the patches are about as large as the output
        return False
    patch_bytes = clients * y.size // outputs * taps * y.dtype.itemsize
    return True if 2 * y.size * taps >= _FILLING_FLOPS or patch_bytes > _MOST_PATCH_BYTES else None


def _choosing(stock: Bilinear, patches: Bilinear, loops: Callable[[int], bool | None]) -> Bilinear:
    """`stock`, but under a `vmap` of both operands a loop over it, or `patches`."""
    operation = jax.custom_batching.custom_vmap(stock)

    def looped(*operands: jax.Array) -> jax.Array:
        return jax.lax.map(lambda own: operation(*own), operands)

    @operation.def_vmap
    def mapped(clients: int, batched: list[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        if not all(batched):
            return jax.vmap(stock, [0 if each else None for each in batched])(*operands), True
        loop, batch = loops(clients), jax.vmap(patches)
        if loop is None:
            loop = not _may_time() or _seconds(looped, *operands) < _seconds(batch, *operands)
        return (looped if loop else batch)(*operands), True

    return operation


def mapped_conv(
    stock: Bilinear, patches: Bilinear, kernel_axes: tuple[int, ...], *operands: jax.Array
) -> jax.Array:
    """`stock(x, kernel)`, which `patches` computes too. `kernel_axes` are (out, in, ...)."""
    x, kernel = (jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands)
    y, sizes = jax.eval_shape(stock, x, kernel), tuple(kernel.shape[a] for a in kernel_axes)

    def to_input(f: Bilinear) -> Bilinear:
        return lambda k, cotangent: jax.linear_transpose(lambda x: f(x, k), x)(cotangent)[0]

    def to_kernel(f: Bilinear) -> Bilinear:
        return lambda x, cotangent: jax.linear_transpose(lambda k: f(x, k), kernel)(cotangent)[0]

    forward, backward_input, backward_kernel = (
        _choosing(part(stock), part(patches), lambda clients: _loops(sizes, y, clients))
        for part in (lambda f: f, to_input, to_kernel)
    )
    convolve = jax.custom_vjp(lambda x, kernel: forward(x, kernel))
    convolve.defvjp(
        lambda *saved: (forward(*saved), saved),
        lambda saved, back: (backward_input(saved[1], back), backward_kernel(saved[0], back)),
    )
    return convolve(*operands)
