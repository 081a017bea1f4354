"""Evaluate a user's metric or loss that couples the examples of a batch."""

from typing import Any

import jax
import jax.numpy as jnp

from fedfusion_jax.core.coupling import takes_mask
from fedfusion_jax.core.objective import check_independence
from fedfusion_jax.errors import InputError
from fedfusion_jax.tasks.base import Groups, Metric

MAX_MASKED_OUTPUTS = 2**26
"""The most test outputs that are kept in memory for a function that takes `mask`."""


def with_coupling_check(name: str, metric: Metric) -> Metric:
    """Return `metric`, which raises when it is traced if it needs a `mask` and takes none."""
    if takes_mask(metric.measure):
        return with_group_masks(name, metric)

    def measure(outputs: jax.Array, y: jax.Array) -> Any:
        values = metric.measure(outputs, y)
        if all(map(jnp.ndim, jax.tree.leaves(values))):  # a scalar gets the caller's shape error
            check_independence(f"The metric {name}", metric.measure, outputs, y)
        return values

    return metric._replace(measure=measure)


def with_group_masks(name: str, metric: Metric) -> Metric:
    """Return `metric`, evaluated once for each group of test examples if it takes `mask`.

    Each call gets the whole test set, and the mask of the group, such as one client's examples.
    """
    if not takes_mask(metric.measure):
        return metric

    def combine(outputs: jax.Array, groups: Groups) -> jax.Array:
        if outputs.size > MAX_MASKED_OUTPUTS:
            raise InputError(
                f"The metric {name} takes `mask`, so it is given all {outputs.size:,} test outputs "
                f"at once, and the limit is {MAX_MASKED_OUTPUTS:,}. Use a smaller test set."
            )

        def score_group(index: jax.Array) -> jax.Array:
            mask = groups.of == index
            values = metric.measure(outputs, groups.y, mask=mask)  # type: ignore[call-arg]
            if getattr(values, "shape", None) == ():
                return jnp.where(mask.any(), values, jnp.nan)
            return metric.combine(values, groups._replace(of=(~mask).astype(int), sets=1))[0]

        return jax.lax.map(score_group, jnp.arange(groups.sets))

    return metric._replace(measure=lambda outputs, y: outputs, combine=combine)
