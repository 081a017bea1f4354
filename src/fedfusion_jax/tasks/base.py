"""What a task and a metric are."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""`(outputs, y) -> (batch,)`"""

_MOST_SUMS = 2**18


class Groups(NamedTuple):
    """The test examples in sets that are scored apart: all together, or by client or class."""

    of: jax.Array  # (examples,) each one's set; `sets` stands for none
    sets: int
    y: jax.Array  # (examples, ...)
    weights: jax.Array  # (examples,) int32: 1, or a sequence's tokens
    width: int  # of the model's outputs
    revisit: Callable[[Callable[[jax.Array, jax.Array], Any]], Any]
    """Applies `(outputs, rows) -> values` to every test example, for a metric of two passes."""

    def sum(self, values: jax.Array) -> jax.Array:
        """`(examples, ...) -> (sets, ...)`"""
        values = values.astype(int) if values.dtype == bool else values
        if self.sets == 1:
            counted = (self.of == 0).reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(counted, values, 0).sum(0, keepdims=True)
        # Many short sums, since float32 loses digits when one value at a time joins a long one.
        lanes = max(1, min(len(values) // 8, _MOST_SUMS // (self.sets * values[0].size)))
        sums = jnp.zeros((self.sets, lanes, *values.shape[1:]), values.dtype)
        return sums.at[self.of, jnp.arange(len(values)) % lanes].add(values, mode="drop").sum(1)

    def mean(self, values: jax.Array) -> jax.Array:
        """`(examples, ...) -> (sets, ...)`, by `weights`. It is NaN for an empty set."""
        weights = self.weights.reshape(-1, *[1] * (values.ndim - 1))
        return self.sum(values * weights) / self.sum(weights)

    def tally(self, labels: jax.Array, counted: jax.Array | int = 1) -> jax.Array:
        """`(sets, classes)`: how many of the `counted` examples have each label."""
        empty = jnp.zeros((self.sets, max(self.width, 2)), jnp.int32)
        return empty.at[self.of, labels].add(counted, mode="drop")


def _mean(values: jax.Array, groups: Groups) -> jax.Array:
    return groups.mean(values)


class Metric(NamedTuple):
    """A score that is measured on each example, and summed over any set of examples."""

    measure: Callable[[jax.Array, jax.Array], Any]
    """`(outputs, y) -> values`, with a leading axis over the batch."""
    combine: Callable[[Any, Groups], jax.Array] = _mean
    """`(values, groups) -> (sets,)`, by `groups.sum` or `groups.mean`."""
    lower_is_better: bool | None = None
    """None if the metric has no declared direction, in which case nothing is ranked by it."""


class Task(NamedTuple):
    """A loss and metrics. Each metric becomes `test_NAME` in `History` and the run folder."""

    loss: Loss
    metrics: Mapping[str, Metric]
    main: str
    """The metric by which runs are ranked."""
    weights: Callable[[jax.Array], jax.Array] = lambda y: jnp.ones(len(y), jnp.int32)
    """`(y) -> (batch,)`: how much each example counts in a mean."""
