"""Reject a client hook that couples the examples of a batch and ignores its padding."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedfusion_jax.core.coupling import find_coupling, reads_mask
from fedfusion_jax.core.types import Setup, Tree, Variables
from fedfusion_jax.errors import refuse_idle
from fedfusion_jax.round.batches import Batch
from fedfusion_jax.round.local import Step


def _mock_rowwise(rows: jax.Array, row_shape: tuple[int, ...], variables: Tree = ()) -> jax.Array:
    """Return a `(batch, *row_shape)` array, each row of which depends on that row of `rows`."""
    totals = rows.reshape(len(rows), -1).sum(1, dtype=jnp.float32)
    totals += sum(jnp.sum(leaf, dtype=jnp.float32) for leaf in jax.tree.leaves(variables))
    return jax.lax.broadcast_in_dim(totals, (len(rows), *row_shape), [0])


class _MockStep(Step):
    """A `Step` whose own functions are mocks, so that only a hook's operations are examined."""

    def features(self, variables: Variables, x: jax.Array) -> jax.Array:
        width, _ = Setup(self.variables, self.anatomy, 0).output_shape
        return _mock_rowwise(x, (width,), variables)


def _mock_step(local: Step, batch: Batch) -> Step:
    def predict(variables: Variables, x: jax.Array) -> jax.Array:
        outputs = jax.eval_shape(local.model.predict, variables, local.batch.x)
        return _mock_rowwise(x, outputs.shape[1:], variables)

    fields = {field.name: getattr(local, field.name) for field in dataclasses.fields(local)}
    step: Step = _MockStep(**fields).replace(
        batch=batch,
        model=local.model._replace(predict=predict),
        loss=lambda outputs: _mock_rowwise(outputs, ()),
        objective=lambda params: jnp.zeros(()),
        batch_features=lambda params: step.features(params, batch.x),
    )
    return step


def with_padding_check(name: str, hook: Callable[..., Tree]) -> Callable[..., Tree]:
    """Return the hook `name` of a `ClientRule`, which is checked whenever it is traced.

    The returned hook raises `InputError` if `hook` couples the examples of a batch and does not
    read `local.batch.mask`.
    """

    def call_checked(*arguments: Any) -> Tree:
        result = hook(*arguments)
        local, batched_count = arguments[-1], int(name == "loss")  # only its outputs have rows
        if name == "loss" and not jnp.ndim(result):  # which gets the round's shape error
            return result

        def call_mocked(batched_arguments: Tree, batch: Batch) -> Tree:
            return hook(*batched_arguments, *arguments[batched_count:-1], _mock_step(local, batch))

        batch = arguments[:batched_count], local.batch
        coupling = find_coupling(call_mocked, *batch)
        if coupling and not reads_mask(call_mocked, *batch):
            refuse_idle(
                f"A client's {name} hook couples the examples of a batch ({coupling}), so it would "
                f"count the padding of a short batch. Exclude the rows where local.batch.mask is "
                f"false, as in values.mean(where=local.batch.mask)."
            )
        return result

    return call_checked
