"""Keep the batch last from a small network's first convolution to its last pool.

On a CPU such layers are fastest with the batch as the last axis, but only if nothing between them
puts it back. So the jaxpr is evaluated on arrays that know the order of their axes, and an array is
put back only for an operation that cannot work in that order. Its gradients then follow suit.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core

from fedfusion_jax.models.kernels.equations import Kernel, is_convolution, pool
from fedfusion_jax.models.kernels.patches import patch_conv
from fedfusion_jax.models.kernels.spectral import spectral_conv

Order = tuple[int, ...]
"""An array's four axes as they lie in memory, from the outermost."""
Rewrite = Callable[[core.JaxprEqn], core.JaxprEqn]

_MOST_SIDE = 64  # the Fourier transforms' cost grows with the cube of the side
_MOST_CHANNELS = 64
_LEAST_BATCH = 8
_LARGE_KERNEL = 5
_ELEMENTWISE = {
    getattr(lax, f"{name}_p")
    for names in (
        "add sub mul div neg abs max min square integer_pow sqrt rsqrt",
        "exp expm1 log log1p logistic tanh erf erfc",
        "ge gt le lt select_n convert_element_type",
    )
    for name in names.split()
}
_ACTIVATIONS = (jax.nn.relu, jax.nn.relu6)  # these have derivative rules of their own


class _Laid(NamedTuple):
    """An array whose axes were put in `order`, if that is given."""

    array: Any
    order: Order | None = None
    with_bias: Callable[[jax.Array], "_Laid"] | None = None  # the same plus a value a channel

    def to(self, order: Order | None = None) -> Any:
        if order == self.order or not np.ndim(self.array):
            return self.array
        places = np.argsort(self.order or range(4))
        return lax.transpose(self.array, _permuted(places.tolist(), order or range(4)))


def _permuted(values: Any, order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _order_after(equation: core.JaxprEqn, order: Order | None) -> Order | None:
    """The order in which `_convolve` leaves this convolution's output, if it suits."""
    if not is_convolution(equation):
        return None
    params = equation.params
    operands: list[Any] = [operand.aval for operand in equation.invars]
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    batch, _, *sides = _permuted(operands[0].shape, x_axes)
    outputs, inputs, *window = _permuted(operands[1].shape, kernel_axes)
    padding, *others = {edge for edges in params["padding"] for edge in edges}
    suits = (
        window == [window[0]] * 2
        and {*params["window_strides"], *params["rhs_dilation"], params["feature_group_count"]}
        == {1}
        and not others
        and 0 <= padding < window[0]
        and max(sides) <= _MOST_SIDE
        and max(inputs, outputs) <= _MOST_CHANNELS
        and batch >= _LEAST_BATCH
        and window[0] >= (2 if order else _LARGE_KERNEL)
    )
    if not suits:
        return None
    batch, channels, down, across = y_axes
    return (down, channels, across, batch) if inputs == 1 else (down, across, channels, batch)


def _convolve(
    equation: core.JaxprEqn, operands: list[_Laid], order: Order, bias: jax.Array | None = None
) -> _Laid:
    """The output of a layer that `_order_after` accepts. One of one channel may get a `bias`."""
    x_axes, kernel_axes, _ = equation.params["dimension_numbers"]
    x = operands[0].to((*x_axes[2:], x_axes[1], x_axes[0]))
    kernel = operands[1].to((*kernel_axes[2:], kernel_axes[1], kernel_axes[0]))
    padding = equation.params["padding"][0][0]
    if x.shape[2] > 1:
        return _Laid(spectral_conv(x, kernel, padding), order)
    again = functools.partial(_convolve, equation, operands, order) if bias is None else None
    return _Laid(lax.optimization_barrier(patch_conv(x, kernel, padding, bias)), order, again)


def _activation(equation: core.JaxprEqn) -> Kernel | None:
    """Found by where it was defined, since a user's own `relu` may have another derivative."""
    if equation.primitive.name != "custom_jvp_call":
        return None
    source = equation.params["call_jaxpr"].debug_info.func_src_info or ""
    for activation in _ACTIVATIONS:
        code = inspect.unwrap(activation).__code__
        if source.startswith(f"{code.co_name} at {code.co_filename}:"):
            return activation
    return None


def _follow(equation: core.JaxprEqn, operands: list[_Laid], order: Order | None) -> _Laid | None:
    """The result, if the equation is of a kind that brings the batch last or can leave it so."""
    params = equation.params
    if after := _order_after(equation, order):
        return _convolve(equation, operands, after)
    if not order:
        return None
    if equation.primitive is lax.add_p and operands[0].with_bias:
        bias = operands[1].to(order)
        if np.shape(bias) == (1, operands[0].array.shape[1], 1, 1):
            return operands[0].with_bias(bias)
    if equation.primitive is lax.reduce_sum_p:
        summed = sorted(order.index(axis) for axis in params["axes"])
        kept = np.argsort([axis for axis in order if axis not in params["axes"]])
        return _Laid(lax.reduce_sum(operands[0].array, summed).transpose(kept))
    function = _activation(equation) or pool(equation, order)
    if equation.primitive in _ELEMENTWISE:
        function = functools.partial(equation.primitive.bind, **params)
    return _Laid(function(*(x.to(order) for x in operands)), order) if function else None


def _apply(equation: core.JaxprEqn, operands: list[_Laid], others: Rewrite) -> list[_Laid]:
    order = next((operand.order for operand in operands if operand.order), None)
    if result := _follow(equation, operands, order):
        return [result]
    if equation.primitive.name == "jit" and (order or suits(equation.params["jaxpr"])):
        return _evaluate(equation.params["jaxpr"], operands, others)
    equation = others(equation)
    params = equation.primitive.get_bind_params(equation.params)
    with equation.ctx.manager:
        results = equation.primitive.bind(*(operand.to() for operand in operands), **params)
    return list(map(_Laid, results if equation.primitive.multiple_results else [results]))


def _evaluate(jaxpr: Any, arguments: list[_Laid], others: Rewrite) -> list[_Laid]:
    known = (*map(_Laid, jaxpr.consts), *arguments)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), known, strict=True))

    def read(atoms: Sequence[Any]) -> list[_Laid]:
        return [_Laid(a.val) if isinstance(a, core.Literal) else values[a] for a in atoms]

    for equation in jaxpr.eqns:
        results = _apply(equation, read(equation.invars), others)
        values.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def suits(jaxpr: core.Jaxpr) -> bool:
    """Whether some convolution in it would bring the batch last."""
    return any(
        suits(each.params["jaxpr"]) if each.primitive.name == "jit" else _order_after(each, None)
        for each in jaxpr.eqns
    )


def evaluate(jaxpr: core.Jaxpr, arguments: Sequence[Any], others: Rewrite) -> list[Any]:
    """The jaxpr's results. An equation that needs the usual order goes through `others`."""
    return [result.to() for result in _evaluate(jaxpr, list(map(_Laid, arguments)), others)]
