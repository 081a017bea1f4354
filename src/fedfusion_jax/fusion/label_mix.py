"""Estimate a client's mix of labels from how its output layer moved."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Path, Scalar, Tree

NOISE_SHARE = 0.25


def estimate_label_mix(bias: jax.Array, kernel: jax.Array, noise_share: Scalar) -> jax.Array:
    """`(clients, classes)`, with rows that sum to 1.

    Under cross-entropy a class's bias rises with its labels and falls with its predictions, so the
    classes that a client lacks all fall about alike. The median class marks that level, if it fell.

    With balanced labels those moves are noise. Skewed labels are told apart by the kernel, most of
    whose change then follows the bias's pattern over the classes. The estimate is uniform while the
    share that does is under `noise_share`, and is trusted in full from twice that.

    Args:
      bias: `(clients, outputs)` changes of the output layer's bias.
      kernel: `(clients, inputs, outputs)` changes of its kernel.
      noise_share: 0 trusts every estimate.
    """
    along = jnp.square((kernel * bias[:, None]).sum(2)).sum(1)
    whole = jnp.square(kernel).sum((1, 2)) * jnp.square(bias).sum(1)
    share = jnp.where(whole > 0, along / whole, 0)
    trust = jnp.clip(share / jnp.maximum(noise_share, 1e-9) - 1, 0, 1)[:, None]

    if bias.shape[1] == 1:  # one logit, for class 1
        bias = jnp.concatenate([-bias, bias], 1)
    rise = jnp.maximum(bias - jnp.minimum(jnp.median(bias, 1, keepdims=True), 0), 0)
    total, uniform = rise.sum(1, keepdims=True), 1 / bias.shape[1]
    return uniform + trust * (jnp.where(total > 0, rise / total, uniform) - uniform)


def output_moves(models: Tree, start: Tree, layer: tuple[Path, ...]) -> tuple[jax.Array, jax.Array]:
    """`bias` and `kernel` for stacked `models`, whose output `layer` began as in `start`."""
    bias, kernel = (trees.at(models, path) - trees.at(start, path)[None] for path in layer)
    return bias, kernel.reshape(len(bias), -1, bias.shape[1])
