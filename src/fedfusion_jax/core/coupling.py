"""Detect functions whose value for one example depends on the other examples of the batch.

Short batches are padded, so such a function needs the mask of the real rows. It is traced, without
being run, at a batch size that identifies the batch axis in every intermediate shape.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters.partial_eval import dce_jaxpr

from fedfusion_jax.core.types import Tree

PROBE_BATCH_SIZES = (8 * 127, 8 * 131)
"""The second size confirms a finding, since another axis may be a multiple of the first."""

_SEQUENTIAL_PRIMITIVES = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")


def takes_mask(function: Callable[..., Any]) -> bool:
    """Return whether `function` has a parameter `mask` that is required or defaults to None."""
    parameter = inspect.signature(function).parameters.get("mask")
    if parameter is None:
        return False
    return parameter.default is parameter.empty or parameter.default is None


def bind_mask(function: Callable[..., Any], mask: jax.Array | None) -> Callable[..., Any]:
    """Return `function` with its `mask` argument bound, or unchanged if it takes none."""
    return functools.partial(function, mask=mask) if takes_mask(function) else function


def resize_batch(batch: Tree, batch_size: int) -> Tree:
    """Return the shapes and dtypes of the arrays in `batch`, with `batch_size` rows."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), batch)


def reads_mask(function: Callable[..., Tree], *arguments: Tree) -> bool:
    """Return whether the result depends on the last array in `arguments`, a `Batch`'s mask."""
    return _prune_jaxpr(jax.make_jaxpr(function)(*arguments))[1][-1]


def _prune_jaxpr(jaxpr: core.Jaxpr) -> tuple[core.Jaxpr, list[bool]]:
    """Return `jaxpr` without dead code, and for each input whether it is used."""
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))


def find_coupling(function: Callable[..., Tree], *batch: Tree) -> str | None:
    """Describe an operation by which `function` couples the examples of a batch.

    Args:
      function: is called as `function(*batch)`.
      batch: arrays, or their shapes, whose leading axis is the batch axis.

    Returns:
      The operation and its source line, or None if each example is treated independently.
    """
    equations: list[core.JaxprEqn] = []
    for batch_size in PROBE_BATCH_SIZES:
        try:
            jaxpr = jax.make_jaxpr(function)(*resize_batch(batch, batch_size))
        except (TypeError, ValueError):
            return "it works with only one batch size"
        equations = next(_find_coupling_equations(_prune_jaxpr(jaxpr)[0], batch_size), [])
        if not equations:
            return None
    locations = (source_info_util.summarize(equation.source_info) for equation in equations)
    return f"{equations[0].primitive.name} at {next(filter(None, locations), 'an unknown line')}"


def _find_coupling_equations(jaxpr: core.Jaxpr, batch_size: int) -> Iterator[list[core.JaxprEqn]]:
    """Yield each equation that couples examples, followed by the calls that enclose it."""
    for equation in _list_live_equations(jaxpr):
        parameters = jax.tree.leaves(list(equation.params.values()))
        bodies = [parameter for parameter in parameters if hasattr(parameter, "eqns")]
        for body in bodies:
            yield from ([*inner, equation] for inner in _find_coupling_equations(body, batch_size))
        scans_batch = equation.primitive.name == "scan" and _is_batch_axis(
            equation.params["length"], batch_size
        )
        if (scans_batch or not bodies) and _couples_examples(equation, batch_size):
            yield [equation]


def _list_live_equations(jaxpr: core.Jaxpr) -> list[core.JaxprEqn]:
    """Return the equations that reach an output through arrays that are not empty.

    `jnp.pad` reduces or slices every axis, and then repeats the result zero times along the batch.
    """
    live_ids, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if any(id(x) in live_ids and 0 not in _get_shape(x) for x in equation.outvars):
            live_ids.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _get_shape(variable: Any) -> tuple[int, ...]:
    return getattr(variable.aval, "shape", ())


def _is_batch_axis(length: int, batch_size: int) -> bool:
    return length > 0 and length % batch_size == 0


def _couples_examples(equation: core.JaxprEqn, batch_size: int) -> bool:
    """Return whether `equation` removes or reorders a batch axis, or scales by its length."""

    def find_batch_axes(variable: Any) -> set[int]:
        shape = _get_shape(variable)
        return {axis for axis, length in enumerate(shape) if _is_batch_axis(length, batch_size)}

    name, parameters = equation.primitive.name, equation.params
    input_axes = [find_batch_axes(variable) for variable in equation.invars]
    max_axis_count = max(map(len, input_axes), default=0)
    if any(len(find_batch_axes(variable)) < max_axis_count for variable in equation.outvars):
        return True
    if name in _SEQUENTIAL_PRIMITIVES:
        return parameters["axis"] in input_axes[0]
    if name == "sort":
        return parameters["dimension"] in input_axes[0]
    if name == "rev":
        return not input_axes[0].isdisjoint(parameters["dimensions"])
    if name == "gather":  # `x[order]` selects rows, and `x[arange(len(x)), y]` selects within each
        indexed_axes = set(parameters["dimension_numbers"].start_index_map)
        return bool(indexed_axes) and indexed_axes <= input_axes[0]
    if name in ("mul", "div"):
        factors = [
            float(x.val) for x in equation.invars if isinstance(x, core.Literal) and _is_real(x)
        ]
        return any(np.isclose(factor, [batch_size, 1 / batch_size]).any() for factor in factors)
    return False


def _is_real(literal: Any) -> bool:
    return np.ndim(literal.val) == 0 and np.issubdtype(literal.aval.dtype, np.floating)
