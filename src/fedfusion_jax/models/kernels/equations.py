"""What replaces a stock convolution or max-pool, given its equation in a jaxpr."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from fedfusion_jax.models.kernels.convolution import by_patches, convolve
from fedfusion_jax.models.kernels.mapped import mapped_conv
from fedfusion_jax.models.kernels.pooling import max_pool

Kernel = Callable[..., jax.Array]

_MAX_POOL_CELLS = 25


def _convolution(
    convolve: Kernel, params: dict[str, Any], x: jax.Array, kernel: jax.Array
) -> jax.Array:
    """The convolution with an equation's `params`, by a `convolve` that takes NHWC and HWIO."""
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    x = x.transpose(x_axes[0], *x_axes[2:], x_axes[1])
    kernel = kernel.transpose(*kernel_axes[2:], kernel_axes[1], kernel_axes[0])
    geometry = [tuple(params[name]) for name in ("window_strides", "padding", "rhs_dilation")]
    flat = x.ndim == 3
    if flat:
        x, kernel = x[:, None], kernel[None]
        geometry = [(unit, *rest) for unit, rest in zip((1, (0, 0), 1), geometry, strict=True)]
    strides, padding, dilation = geometry
    y = convolve(x, kernel, strides, padding, dilation, params["feature_group_count"])
    y = y[:, 0] if flat else y
    return jnp.moveaxis(y, range(y.ndim), (y_axes[0], *y_axes[2:], y_axes[1]))


def is_convolution(equation: core.JaxprEqn) -> bool:
    """Whether it is one of the kinds that are covered."""
    params = equation.params
    result: Any = equation.outvars[0].aval if equation.outvars else None
    return (
        equation.primitive is lax.conv_general_dilated_p
        and result.ndim in (3, 4)
        and result.size > 0
        and params["batch_group_count"] == 1
        and set(params["lhs_dilation"]) == {1}
        and params["preferred_element_type"] is None
    )


def for_gpu(equation: core.JaxprEqn) -> Kernel | None:
    if not is_convolution(equation):
        return None
    params, kernel = equation.params, equation.invars[1].aval
    axes = tuple(params["dimension_numbers"].rhs_spec)
    if params["feature_group_count"] > 1 and kernel.shape[axes[1]] > 1:  # type: ignore[attr-defined]
        return None

    def patches(x: jax.Array, kernel: jax.Array) -> jax.Array:
        precision = params["precision"] and params["precision"][0].name.lower()
        with jax.default_matmul_precision(precision):
            return _convolution(by_patches, params, x, kernel)

    stock = functools.partial(equation.primitive.bind, **params)
    return functools.partial(mapped_conv, lambda x, kernel: stock(x, kernel), patches, axes)


def pool(equation: core.JaxprEqn, order: Sequence[int] | None = None) -> Kernel | None:
    """A max-pool for a CPU, of an operand whose axes have been put in `order`."""
    if equation.primitive is not lax.reduce_window_max_p:
        return None
    params = equation.params
    result: Any = equation.outvars[0].aval
    covered = (
        {*params["base_dilation"], *params["window_dilation"]} == {1}
        and math.prod(params["window_dimensions"]) <= _MAX_POOL_CELLS
        and jnp.issubdtype(result.dtype, jnp.floating)
    )
    if not covered or not result.size:
        return None
    names = ("window_dimensions", "window_strides", "padding")
    geometry = [[params[name][axis] for axis in order or range(result.ndim)] for name in names]
    return lambda x: max_pool(x, *geometry)


def for_cpu(equation: core.JaxprEqn) -> Kernel | None:
    if is_convolution(equation):
        return functools.partial(_convolution, convolve, equation.params)
    return pool(equation)
