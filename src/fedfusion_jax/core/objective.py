"""How a model meets the data's task: its loss, and the outputs that it must give."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from fedfusion_jax.core.coupling import bind_mask, find_coupling, takes_mask
from fedfusion_jax.core.federation import FederatedData, as_inputs
from fedfusion_jax.core.types import Model, Variables
from fedfusion_jax.errors import InputError, refuse_idle
from fedfusion_jax.tasks import TASKS, has_classes
from fedfusion_jax.tasks.classification import cross_entropy

if TYPE_CHECKING:
    from fedfusion_jax.data.encoding.target import TargetScale


def aligned(outputs: jax.Array, y: jax.Array) -> jax.Array:
    """Outputs in the shape of real-valued targets, so that `outputs - y` never broadcasts."""
    return outputs.reshape(y.shape) if jnp.issubdtype(y.dtype, jnp.floating) else outputs


def for_task(model: Model, task: str) -> Model:
    """`model` with the task's usual loss, unless it was given another than the default."""
    loss = TASKS[task].loss if model.loss is cross_entropy else model.loss

    def compute_loss(outputs: jax.Array, y: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        mask = jnp.ones(len(y), bool) if mask is None else mask
        return bind_mask(loss, mask)(aligned(outputs, y), y)

    if takes_mask(loss):
        return model._replace(loss=compute_loss)
    return model._replace(loss=lambda outputs, y: compute_loss(outputs, y))


def in_units(values: jax.Array, target: "TargetScale") -> jax.Array:
    """A regression's outputs in the target's own units."""
    with jax.numpy_rank_promotion("allow"):
        return target.in_units(values)


def _convert(
    values: jax.Array, conversion: Callable[[Any], Any], gradient_factors: np.ndarray
) -> jax.Array:
    """Return `conversion(values)`, whose derivative is replaced by `gradient_factors`."""
    columns = values.reshape(len(values), -1)
    constant = jax.lax.stop_gradient(columns)
    with jax.numpy_rank_promotion("allow"):
        converted = conversion(constant) + (columns - constant) * gradient_factors
    return converted.reshape(values.shape)


def standardise(values: jax.Array, target: "TargetScale | None") -> jax.Array:
    """Invert the conversion of `with_target_units`, in both value and derivative."""
    if target is None:
        return values
    return _convert(values, target.standardised, np.asarray(target.scale, np.float32))


def with_target_units(model: Model, target: "TargetScale | None") -> Model:
    """Return a regression `model` whose outputs, and whose loss's arguments, are in target units.

    Client hooks then compare outputs with the exact targets. The loss standardises both, so its
    value and gradient are those on the training scale. The derivative of the outputs is
    `1 / target.scale` instead of `target.scale`. This divides the gradient of a hook's own term by
    the target's variance, so that the learning rate suits it whatever the units.
    """
    if target is None:
        return model

    def convert_outputs(outputs: jax.Array) -> jax.Array:
        return _convert(outputs, target.in_units, 1 / np.asarray(target.scale, np.float32))

    def train(*arguments: Any) -> Any:
        outputs, changed = model.train(*arguments)
        return convert_outputs(outputs), changed

    return model._replace(
        train=train,
        predict=lambda variables, x: convert_outputs(model.predict(variables, x)),
        loss=lambda outputs, y: model.loss(standardise(outputs, target), standardise(y, target)),
    )


def as_scaled_for(model: Model, data: FederatedData) -> FederatedData:
    """`data` without its target scale, if the model's own loss trains it in the target's units."""
    return data if model.loss is cross_entropy else data.replace(target=None)


def check_independence(
    subject: str, function: Callable[..., Any], outputs: jax.Array, y: jax.Array
) -> None:
    """Reject a `function(outputs, y)` that couples a batch's examples and takes no `mask`."""
    if not takes_mask(function) and (coupling := find_coupling(function, outputs, y)):
        refuse_idle(
            f"{subject} couples the examples of a batch ({coupling}), but a batch may hold "
            f"padding or other clients' examples. Give it a third parameter, `mask`, and exclude "
            f"the rows where that is false. If it only takes the mean, leave the mean out."
        )


def check_outputs(model: Model, variables: Variables, data: FederatedData) -> None:
    """Refuse a model or a loss whose shapes do not fit the data."""
    x, y = as_inputs(data.train.x[:2]), data.train.y[:2]
    outputs = jax.eval_shape(model.predict, variables, x)
    if not hasattr(outputs, "shape"):
        raise InputError("The model must return one array, the logits, not several values.")
    _check_shape(outputs.shape[1:], y.shape[1:], data)
    loss = for_task(model, data.task).loss
    losses = jax.eval_shape(loss, outputs, y)
    if losses.shape != (len(x),):
        raise InputError(
            f"The loss must return one value per example, but gave shape {losses.shape} for "
            f"{len(x)} examples. Leave out the mean: padding is masked before averaging."
        )
    if model.loss is not cross_entropy:
        check_independence("The loss", loss, outputs, y)


def _check_shape(output: tuple[int, ...], target: tuple[int, ...], data: FederatedData) -> None:
    width = output[-1] if output else 1
    if has_classes(data.task):
        needed, what = data.classes, "classes"
        fits = width >= needed or (width, needed) == (1, 2)
    elif data.vocabulary_size:
        if output[:-1] != target:
            raise InputError(
                f"Next-token prediction needs logits at each of a sequence's {target[0]} places, "
                f"but the model gives shape {output} for one. Use the model transformer."
            )
        needed, what = data.vocabulary_size, "token ids"
        fits = width >= needed
    else:
        width, needed, what = math.prod(output), math.prod(target), f"targets for {data.task}"
        fits = width == needed
    if not fits:
        raise InputError(
            f"The model has {width} outputs, but the data has {needed} {what}. "
            f"Build the model with {needed} outputs."
        )
