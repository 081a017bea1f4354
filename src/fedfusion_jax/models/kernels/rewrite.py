"""Swap the stock convolutions and max-pools of any function for those of this package.

The swap is made in the function's jaxpr, so it reaches Linen and NNX layers and bare `lax` calls
alike. An operation that they do not cover stays as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from fedfusion_jax.core.types import Tree
from fedfusion_jax.models.kernels import layout
from fedfusion_jax.models.kernels.equations import Kernel, for_cpu, for_gpu

Choice = Callable[[core.JaxprEqn], Kernel | None]

_NESTING = ("jit", "scan", "remat2")  # primitives whose `jaxpr` is rewritten too


def _rewrite_equation(equation: core.JaxprEqn, choose: Choice) -> core.JaxprEqn:
    if replacement := choose(equation):
        operands: list[Any] = [operand.aval for operand in equation.invars]
        shapes = [jax.ShapeDtypeStruct(operand.shape, operand.dtype) for operand in operands]
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*shapes).eqns
        return equation.replace(primitive=call.primitive, params=call.params)
    if equation.primitive.name in _NESTING:
        inner = _rewrite(equation.params["jaxpr"], choose)
        return equation.replace(params={**equation.params, "jaxpr": inner})
    return equation


def _rewrite(jaxpr: Any, choose: Choice) -> Any:
    """The jaxpr with replacements; the same object if there are none."""
    equations = [_rewrite_equation(equation, choose) for equation in jaxpr.eqns]
    if all(new.params == old.params for new, old in zip(equations, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=equations)


def _on_cpu(jaxpr: core.Jaxpr, arguments: list[Any]) -> list[Any]:
    if layout.suits(jaxpr):
        others = functools.partial(_rewrite_equation, choose=for_cpu)
        return layout.evaluate(jaxpr, arguments, others)
    return core.jaxpr_as_fun(_rewrite(jaxpr, for_cpu))(*arguments)


def _on_gpu(jaxpr: core.Jaxpr, arguments: list[Any]) -> list[Any]:
    return core.jaxpr_as_fun(_rewrite(jaxpr, for_gpu))(*arguments)


def _rewritten(function: Callable[..., Tree], evaluate: Callable[..., Any]) -> Callable[..., Tree]:
    def run(*arguments: Tree) -> Tree:
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        results = evaluate(jaxpr, jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return run


def tuned(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, whose arguments are pytrees of arrays, computed with the CPU kernels."""
    return _rewritten(function, _on_cpu)


def mappable(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, with convolutions that suit a GPU when it is vmapped over their kernels."""
    return _rewritten(function, _on_gpu)
