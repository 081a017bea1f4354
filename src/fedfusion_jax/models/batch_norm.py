"""BatchNorm in training mode that ignores padding and can normalise with frozen statistics.

Both adapters run this in place of Flax's own layer, on the layer's own variables.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from numpy.lib.array_utils import normalize_axis_tuple

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Path, Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.models.norm_inputs import Note

MARK = 61
"""A prime factor of the first trace's batch size, by which the examples' axis is recognised."""

SENT = {"mean": "sent_mean", "var": "sent_var"}
"""Frozen statistics lie beside a layer's own under these names, so lifted transforms map both."""


@dataclasses.dataclass
class Layout:
    """Where the examples are in each BatchNorm layer's input. The first trace fills it in."""

    axes: dict[tuple[Path, int], int | None] = dataclasses.field(default_factory=dict)
    """By the layer and its input's rank; `None` for an input that holds no batch."""
    runs: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    """For an axis with so many rows an example, how many of them follow each other."""
    momenta: dict[Path, float] = dataclasses.field(default_factory=dict)
    """Each layer's weight on the past in its running statistics."""


class Batch(NamedTuple):
    """What every BatchNorm layer needs to know about the training step in progress."""

    mask: jax.Array  # (batch,) bool
    layout: Layout
    frozen: jax.Array | None = None  # () bool: whether to normalise with the statistics sent
    held: Collection[Path] = ()  # the layers that run as in testing
    note: Note | None = None  # is shown the input of every normalisation layer


def _normalise(
    axes: tuple[int, ...],
    epsilon: float,
    x: jax.Array,
    scale: jax.Array,
    shift: jax.Array,
    share: jax.Array,
    fixed: Tree,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The output, mean and variance. `share` is each value's weight in the statistics.

    `x` is centred on a constant, and the mean's derivative comes in through `drift`, which is 0.
    The gradient then takes two sums over `x`, not four.
    """
    unmasked = tuple(axis for axis in axes if share.shape[axis] == 1)

    def average(values: jax.Array) -> jax.Array:  # masking the few partial sums is cheaper
        return (values.sum(unmasked, keepdims=True) * share).sum(axes, keepdims=True)

    mean = average(x)
    centre = jax.lax.stop_gradient(mean)
    if fixed is not None:
        active, sent_mean, sent_variance = fixed
        centre = jnp.where(active, sent_mean, centre)
    centred, drift = x - centre, mean - centre
    variance = spread = average(jnp.square(centred)) - jnp.square(drift)
    if fixed is not None:
        spread, drift = trees.select(active, (sent_variance, 0 * centre), (variance, drift))
        variance = jnp.maximum(variance, 0)  # rounding, about a centre that is not the mean
    gain = scale * jax.lax.rsqrt(spread + epsilon)
    return centred * gain + (shift - drift * gain), mean, variance


def _real_values(
    path: Path, shape: tuple[int, ...], axes: tuple[int, ...], batch: Batch
) -> jax.Array:
    """The batch's mask, on the one of `axes` that holds the examples."""
    size, layout = len(batch.mask), batch.layout
    found = next((axis for axis in axes if shape[axis] % size == 0), None)
    axis = layout.axes.setdefault((path, len(shape)), found)
    if axis is None and all(shape[axis] % MARK for axis in axes):
        return jnp.ones((1,) * len(shape), bool)
    repeats, left = divmod(shape[axis or 0], size)
    run, *others = layout.runs.get(repeats, [repeats])
    if axis is None or left or others:
        raise InputError(
            f"The padding of a short batch cannot be masked in BatchNorm layer {'/'.join(path)}: "
            f"its input splits or shuffles the examples. Keep them together along one axis."
        )
    rows = jnp.tile(jnp.repeat(batch.mask, run), repeats // run)
    return jnp.expand_dims(rows, [i for i in range(len(shape)) if i != axis])


def _is_mapped(axis_name: Any) -> bool:
    try:
        return axis_name is not None and jax.lax.axis_size(axis_name) > 0
    except NameError:  # the module was written for pmap
        return False


def train_batch_norm(
    layer: Any,
    path: Path,
    arrays: dict[str, jax.Array],
    x: jax.Array,
    batch: Batch,
    own_mask: jax.Array | None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The output of a Linen or NNX `layer`, and its new running `mean` and `var`.

    `arrays` holds its `mean` and `var`, and `scale` and `bias` if it has them. `own_mask` is the
    mask that the model itself passed to the layer.
    """
    axes = tuple(i for i in range(x.ndim) if i not in normalize_axis_tuple(layer.axis, x.ndim))
    if own_mask is not None:
        own_mask = jnp.broadcast_to(own_mask, x.shape).astype(bool)
    if not _is_mapped(layer.axis_name):
        return _train(layer, path, arrays, x, axes, batch, own_mask)
    x, own_mask = jax.lax.all_gather((x, own_mask), layer.axis_name)
    y, running = _train(layer, path, arrays, x, (0, *(i + 1 for i in axes)), batch, own_mask)
    return y[jax.lax.axis_index(layer.axis_name)], running


def _train(
    layer: Any,
    path: Path,
    arrays: dict[str, jax.Array],
    x: jax.Array,
    axes: tuple[int, ...],
    batch: Batch,
    own_mask: jax.Array | None,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    if isinstance(layer.momentum, float):
        batch.layout.momenta[path] = layer.momentum
    real = _real_values(path, x.shape, axes, batch)
    if own_mask is not None:
        real &= own_mask
    unmasked = math.prod(x.shape[axis] // real.shape[axis] for axis in axes)
    dtype = jnp.promote_types(x.dtype, jnp.float32)
    share = real.astype(dtype) / (jnp.maximum(real.sum(axes, keepdims=True), 1) * unmasked)

    def aligned(values: jax.Array) -> jax.Array:
        return jnp.expand_dims(values, axes).astype(dtype)

    fixed = None
    if SENT["mean"] in arrays:
        fixed = (batch.frozen, *(aligned(arrays[name]) for name in SENT.values()))
    scale = aligned(arrays.get("scale", jnp.ones_like(arrays["mean"])))
    shift = aligned(arrays.get("bias", jnp.zeros_like(arrays["mean"])))
    y, *measured = _normalise(axes, layer.epsilon, x.astype(dtype), scale, shift, share, fixed)
    running = {
        name: layer.momentum * arrays[name] + (1 - layer.momentum) * value.squeeze(axes)
        for name, value in zip(("mean", "var"), measured, strict=True)
    }
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    return y.astype(layer.dtype or (x.dtype if floating else dtype)), running
