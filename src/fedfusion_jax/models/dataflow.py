"""Questions about a traced function that its jaxpr answers without being run."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr


def _bodies(equation: core.JaxprEqn) -> list[Any]:
    """The jaxprs inside a `jit`, `scan`, `remat` or `cond`."""
    found = equation.params.get("branches") or [equation.params.get("jaxpr")]
    return [body for body in found if body is not None]


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation in order, with the bodies in place of those that have any."""
    for equation in jaxpr.eqns:
        for body in (bodies := _bodies(equation)):
            yield from equations(body)
        if not bodies:
            yield equation


def _position(variable: Any, among: Sequence[Any]) -> int | None:
    return next((at for at, other in enumerate(among) if other is variable), None)


def copied_input(jaxpr: core.Jaxpr, output: int) -> int | None:
    """The number of the input that this output is, if it is handed through unchanged."""
    variable = jaxpr.outvars[output]
    for equation in reversed(jaxpr.eqns):
        if (at := _position(variable, equation.outvars)) is not None:
            bodies = _bodies(equation)
            source, *others = {copied_input(body, at) for body in bodies} or {None}
            if source is None or others:
                return None
            variable = equation.invars[source - len(bodies[0].invars)]
    return _position(variable, jaxpr.invars)


def inputs_read(jaxpr: core.Jaxpr, outputs: Collection[int]) -> set[int]:
    """The numbers of the inputs that these outputs depend on."""
    _, used = dce_jaxpr(jaxpr, [at in outputs for at in range(len(jaxpr.outvars))])
    return {at for at, read in enumerate(used[-len(jaxpr.invars) :]) if read}


def inputs_with_gradient(program: core.Jaxpr, among: Sequence[int]) -> set[int]:
    """Those of some floating-point inputs that a gradient of the first output reaches."""

    def tangent(tangents: list[jax.Array], inputs: list[jax.Array]) -> jax.Array:
        def first_output(chosen: list[jax.Array]) -> jax.Array:
            given = dict(enumerate(inputs)) | dict(zip(among, chosen, strict=True))
            return core.jaxpr_as_fun(program)(*given.values())[0]

        return jax.jvp(first_output, ([inputs[at] for at in among],), (tangents,))[1]

    shapes = [jax.ShapeDtypeStruct(kind.shape, kind.dtype) for kind in program.in_avals]  # type: ignore[attr-defined]
    traced = jax.make_jaxpr(tangent)([shapes[at] for at in among], shapes)
    return {among[at] for at in inputs_read(traced, [0]) if at < len(among)}


def find_matrix_inputs(jaxpr: core.Jaxpr, weight_count: int) -> set[int]:
    """Return the indices of the weights that enter a product or a convolution and no lookup.

    The first `weight_count` inputs are weights, and the others are data. A weight is followed
    through any operation that involves no data, such as a cast or a weight normalisation.
    """
    multiplied, looked_up = set[int](), set[int]()
    type Sources = frozenset[int] | None  # the weights behind a value; None if data is among them

    def propagate(body: core.Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
        sources = {id(v): x for v, x in zip(body.invars[::-1], inputs[::-1], strict=False)}
        for equation in body.eqns:
            operands = [sources.get(id(variable), frozenset()) for variable in equation.invars]
            weights = frozenset[int]().union(*filter(None, operands))
            outputs = [None if None in operands else weights] * len(equation.outvars)
            for inner in _bodies(equation):
                outputs = propagate(inner, operands)
            if equation.primitive.name in ("dot_general", "conv_general_dilated"):
                multiplied.update(weights)
            elif equation.primitive.name == "gather":
                looked_up.update(weights)
            sources.update(zip(map(id, equation.outvars), outputs, strict=False))
        return [sources.get(id(variable), frozenset()) for variable in body.outvars]

    indices = range(len(jaxpr.invars))
    propagate(jaxpr, [frozenset([i]) if i < weight_count else None for i in indices])
    return multiplied - looked_up


def batch_runs(jaxpr: core.Jaxpr, batch: int) -> dict[int, set[int]]:
    """For each number of rows an example that an axis comes to hold, how many are adjacent.

    Folding (batch, 3) into one axis gives runs of 3; folding (3, batch) or joining three batches
    gives runs of 1.
    """
    runs: dict[int, set[int]] = defaultdict(set, {1: {1}})
    for equation in equations(jaxpr):
        if equation.primitive.name in ("reshape", "concatenate", "tile"):
            ends: list[Any] = [equation.invars[0].aval, equation.outvars[0].aval]
            old, new = (_from_batch_axis(end.shape, batch) for end in ends)
            if old and new and new[0] > old[0] and ends[0].dtype != jnp.bool_:  # not a mask
                joined = math.prod(old[1:]) // math.prod(new[1:])
                factor = joined if equation.primitive.name == "reshape" else 1
                runs[new[0] // batch] |= {run * factor for run in runs[old[0] // batch]}
    return {rows: lengths for rows, lengths in runs.items() if lengths and 0 not in lengths}


def _from_batch_axis(shape: tuple[int, ...], batch: int) -> tuple[int, ...]:
    return next((shape[at:] for at, size in enumerate(shape) if size and size % batch == 0), ())
