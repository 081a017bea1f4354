"""Measuring what enters a model's normalisation layers while it trains."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from fedfusion_jax.core.types import Path, Tree

Note = Callable[[Path, jax.Array], None]
"""`(a layer's path, its input) -> None`, which the adapters call for each normalisation layer."""


def noting_in(inputs: dict[str, jax.Array]) -> Note:
    """A `Note` that keeps each layer's first input in `inputs`, under the layer's name.

    It passes over layers inside a transform such as `nn.scan`, whose values cannot leave it.
    """
    trace = get_opaque_trace_state()

    def note(path: Path, x: jax.Array) -> None:
        if x.ndim > 1 and get_opaque_trace_state() == trace:
            inputs.setdefault("/".join(path), x)

    return note


def tallied(sums: Tree, x: jax.Array, mask: jax.Array) -> Tree:
    """`sums` plus the `mean` and `var` of `x` along its last axis, once for each real example."""
    x = jax.lax.stop_gradient(x).astype(jnp.float32)
    rows = mask if len(x) == len(mask) else jnp.ones(len(x))
    shares = (rows / jnp.maximum(rows.sum(), 1)).astype(jnp.float32)[:, None]

    def average(values: jax.Array) -> jax.Array:
        return (shares * values.mean(tuple(range(1, x.ndim - 1)))).sum(0)

    mean = average(x)
    variance = average(jnp.square(x - jnp.expand_dims(mean, tuple(range(x.ndim - 1)))))
    return {"mean": sums["mean"] + mask.sum() * mean, "var": sums["var"] + mask.sum() * variance}
