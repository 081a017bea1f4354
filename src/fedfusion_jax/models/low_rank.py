"""Run any network as if its kernels W were W + AB, without forming that sum.

A product xW in the network's jaxpr becomes xW + (xA)B, so no client needs a kernel or a kernel's
gradient of its own. Any other use of a kernel, as inside a scan, gets the sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from fedfusion_jax.core import adapters, trees
from fedfusion_jax.core.types import Tree, Variables


@functools.partial(jax.jit, static_argnums=(0, 1))
def _product(
    dtype: Any, precision: Any, x: jax.Array, kernel: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    def dot(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.dot(left.astype(dtype), right.astype(dtype), precision=precision)

    rows = x.reshape(-1, len(kernel))
    return (dot(rows, kernel) + dot(dot(rows, a), b)).reshape(*x.shape[:-1], -1)


def _is_dense(equation: Any) -> bool:
    if equation.primitive.name != "dot_general":
        return False
    x, kernel = (operand.aval for operand in equation.invars)
    plain = (((x.ndim - 1,), (0,)), ((), ()))
    return kernel.ndim == 2 and equation.params["dimension_numbers"] == plain


def _factored(equation: Any, parts: list[Any]) -> core.JaxprEqn:
    operands = [equation.invars[0], *parts]
    product = functools.partial(
        _product, equation.outvars[0].aval.dtype, equation.params["precision"]
    )
    shapes = [jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in operands]
    (call,) = jax.make_jaxpr(product)(*shapes).eqns
    return equation.replace(primitive=call.primitive, params=call.params, invars=operands)


def run_adapted(run: Callable[[Variables], Tree], variables: Variables) -> Tree:
    """`run(variables)`, in which each layer with a kernel and two factors has their sum."""
    layers = [("params", *layer) for layer in adapters.layers_in(variables)]
    own = {(*path, "kernel"): trees.at(variables, path) for path in layers}
    arrays = {
        path: [layer[name] for name in ("kernel", adapters.A, adapters.B)]
        for path, layer in own.items()
        if "kernel" in layer
    }
    sums = [kernel + (a @ b).reshape(kernel.shape) for kernel, a, b in arrays.values()]

    def plain(sums: list[jax.Array], _: Tree) -> Tree:
        return run(trees.with_leaves(variables, dict(zip(arrays, sums, strict=True))))

    arguments = sums, list(arrays.values())
    traced, shapes = jax.make_jaxpr(plain, return_shape=True)(*arguments)
    kernels, others = traced.invars[: len(sums)], traced.invars[len(sums) :]
    parts = {id(kernel): others[3 * at : 3 * at + 3] for at, kernel in enumerate(kernels)}
    equations = []
    for equation in traced.eqns:
        found = equation.invars and parts.get(id(equation.invars[-1]))
        if found and equation.primitive.name == "convert_element_type":
            parts[id(equation.outvars[0])] = found
        equations.append(_factored(equation, found) if found and _is_dense(equation) else equation)
    rewritten = traced.replace(eqns=equations)
    results = core.jaxpr_as_fun(rewritten)(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
