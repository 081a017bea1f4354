"""Recognise a model that ends in a sigmoid or a softmax, and get its logits back."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from fedfusion_jax.models.dataflow import equations

_PRODUCTS = ("dot_general", "conv_general_dilated")
_SQUASHING = ("exp", "logistic", "tanh", "erf", "min", "clamp", "custom_jvp_call")
_DRAWS = 16
_TINY = 1e-30


def _from_softmax(outputs: jax.Array) -> jax.Array:
    return jnp.log(jnp.maximum(outputs, _TINY))


def _from_sigmoid(outputs: jax.Array) -> jax.Array:
    return _from_softmax(outputs) - jnp.log(jnp.maximum(1 - outputs, 2.0**-25))


def _from_log_sigmoid(outputs: jax.Array) -> jax.Array:
    return outputs - _from_softmax(-jnp.expm1(outputs))


def _inverses(outputs: np.ndarray) -> set[Callable[[jax.Array], jax.Array]]:
    """Those that these outputs allow. A log-softmax needs none: it gives logits."""
    single, bounded = outputs.shape[1:] in ((), (1,)), ((outputs >= 0) & (outputs <= 1.01)).all()
    allowed = {
        _from_softmax: bounded and not single and np.allclose(outputs.sum(-1), 1, atol=0.02),
        _from_sigmoid: bounded,
        _from_log_sigmoid: single and (outputs <= 0).all(),
    }
    return {inverse for inverse, fits in allowed.items() if fits}


def to_logits(
    program: core.Jaxpr, is_free: Sequence[bool]
) -> Callable[[jax.Array], jax.Array] | None:
    """What makes logits of `program`'s output, or `None` if it gives logits.

    A program is run only if a bounded function follows its last layer. Its free inputs, the
    parameters and the batch, are then drawn widely enough that no logit would stay in bounds.
    """
    names = [equation.primitive.name for equation in equations(program)]
    if not set(_SQUASHING) & {*itertools.takewhile(lambda n: n not in _PRODUCTS, names[::-1])}:
        return None
    rng = np.random.default_rng(0)

    def draw(like: Any, free: bool = False) -> np.ndarray:
        if not (free and jnp.issubdtype(like.dtype, jnp.floating)):
            return np.ones(like.shape, like.dtype)
        spread = 2 / math.sqrt(math.prod(like.shape[:-1]) or 1)
        return np.asarray(rng.normal(0, spread, like.shape)).astype(like.dtype)

    constants = [draw(c) if isinstance(c, jax.core.Tracer) else c for c in program.consts]
    function = jax.jit(core.jaxpr_as_fun(program.replace(consts=constants)))
    compiled = function.lower(*map(draw, program.in_avals)).compile()  # even within a trace
    allowed, values = {_from_softmax, _from_sigmoid, _from_log_sigmoid}, set()
    for _ in range(_DRAWS):
        outputs = np.asarray(compiled(*map(draw, program.in_avals, is_free))[0], np.float32)
        if np.isfinite(outputs).all():
            allowed &= _inverses(outputs)
            values.add(outputs.tobytes())
        if not allowed:
            break
    ranked = (_from_softmax, _from_sigmoid, _from_log_sigmoid) if len(values) > 1 else ()
    return next((inverse for inverse in ranked if inverse in allowed), None)
