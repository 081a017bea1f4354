"""One number or several for each example. With several, a metric is the mean of each one's."""

import jax
import jax.numpy as jnp

from fedfusion_jax.tasks.base import Groups, Metric, Task


def _squares(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.square(outputs - y).reshape(len(y), -1)


def squared_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Each example's squared error, averaged over the targets."""
    return _squares(outputs, y).mean(1)


def _rmse(squares: jax.Array, groups: Groups) -> jax.Array:
    return jnp.sqrt(groups.mean(squares)).mean(1)


def _r2(squares: jax.Array, groups: Groups) -> jax.Array:
    y = groups.y.reshape(squares.shape)
    y -= jax.ops.segment_max(y, groups.of, groups.sets)[groups.of]  # a constant becomes exactly 0
    error, spread = groups.sum(squares), groups.sum(_squares(groups.mean(y)[groups.of], y))
    explained = jnp.where(spread > 0, 1 - error / spread, 1 - jnp.sign(error))
    return jnp.where(groups.sum(groups.weights) > 1, explained.mean(1), jnp.nan)


def _absolute_error(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.abs(outputs - y).reshape(len(y), -1).mean(1)


REGRESSION = Task(
    squared_error,
    {
        "rmse": Metric(_squares, _rmse, lower_is_better=True),
        "mae": Metric(_absolute_error, lower_is_better=True),
        "r2": Metric(_squares, _r2, lower_is_better=False),
    },
    main="rmse",
)
