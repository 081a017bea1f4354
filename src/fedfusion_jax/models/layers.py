"""The layers that the built-in networks share.

Kernels start at PyTorch's scale and BatchNorm has PyTorch's momentum, as in the published
baselines. With Flax's momentum of 0.99, a dozen local steps would hardly move the statistics.
"""

import functools
import math

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedfusion_jax import defaults
from fedfusion_jax.errors import InputError

KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
EPSILON = 1e-5

Dense = functools.partial(nn.Dense, kernel_init=KERNEL_INIT)
Conv = functools.partial(nn.Conv, kernel_init=KERNEL_INIT)


class Classifier(nn.Module):
    """A network with `classes` outputs, and normalisation layers of the kind `norm`."""

    classes: int
    norm: str = defaults.NORM


def normalise(x: jax.Array, kind: str, train: bool, name: str | None = None) -> jax.Array:
    """Apply a new normalisation layer to `(batch, ..., channels)`."""
    if kind == "batch":
        return nn.BatchNorm(not train, momentum=0.9, epsilon=EPSILON, name=name)(x)
    if kind == "group":
        return nn.GroupNorm(math.gcd(2, x.shape[-1]), epsilon=EPSILON, name=name)(x)
    if kind == "layer":
        return nn.LayerNorm(EPSILON, reduction_axes=tuple(range(1, x.ndim)), name=name)(x)
    if kind == "none":
        return x
    raise InputError(f"Unknown norm {kind!r}. Choose batch, group, layer or none.")


def as_images(x: jax.Array, model: str, least: int = 1) -> jax.Array:
    """`(batch, height, width, channels)` in floating point, or an error that names `model`."""
    x = x[..., None] if x.ndim == 3 else x
    if x.ndim != 4 or min(x.shape[1:3]) < least:
        size = f" of at least {least}×{least} pixels" if least > 1 else ""
        raise InputError(
            f"{model} needs images{size}, but the examples have shape {x.shape[1:]}. "
            f"Use the model mlp, which takes any shape."
        )
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
