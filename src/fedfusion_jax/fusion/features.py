"""Line 4 of Algorithm 1: each client's feature vector d_k, from its normalisation layers."""

from collections.abc import Sequence
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import NORM_INPUTS, Anatomy, NormLayer, Path, Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion.settings import KINDS

AXES = 64
"""How many principal axes of the features the VAE is given."""

_RMS_FLOOR = 1e-6
_VARIANCE_FLOOR = 1e-5


class Coordinates(NamedTuple):
    """Features in the basis of their principal axes, scaled so that Σ d² becomes mean d²."""

    leading: jax.Array  # (clients, AXES)
    remainder: jax.Array  # (clients,) the squared length along all other axes


def with_inputs(anatomy: Anatomy) -> Anatomy:
    """`anatomy` in which the moments that clients send stand in for missing running statistics.

    Its paths lead into a client's model joined with its message.
    """
    layers = {layer.name: layer for layer in anatomy.norm_layers}
    for name, _ in anatomy.norm_inputs:
        own = layers.get(name, NormLayer(name, None, None, None, None))
        mean, variance = ((NORM_INPUTS, name, kind) for kind in ("mean", "var"))
        layers[name] = own._replace(mean=mean, variance=variance)
    return anatomy._replace(norm_layers=tuple(layers.values()))


def feature_paths(
    layers: Sequence[NormLayer], kinds: Sequence[str] = KINDS
) -> list[tuple[str, Path]]:
    """The kind and path of each array that fusion reads, or an error if there is none."""
    if not layers:
        raise InputError(
            "FedFusion infers the clients' distributions from their normalisation layers, and "
            "this model has none. Add BatchNorm, GroupNorm or LayerNorm (for a built-in one but "
            "linear, --norm batch), or use another algorithm."
        )
    found = [(kind, getattr(layer, kind)) for layer in layers for kind in KINDS if kind in kinds]
    found = [(kind, path) for kind, path in found if path]
    if not found:
        raise InputError(
            f"The model's normalisation layers have no {' or '.join(kinds)}: only BatchNorm keeps "
            f"running statistics. Add shift and scale to the features."
        )
    return found


def norm_blocks(
    models: Tree, layers: Sequence[NormLayer], kinds: Sequence[str] = KINDS
) -> list[jax.Array]:
    """One `(clients, width)` block for each layer and kind: μ, log σ, β and γ.

    `models` is nested dictionaries of arrays with a leading axis over clients.
    """
    blocks = []
    for kind, path in feature_paths(layers, kinds):
        block = jnp.asarray(trees.at(models, path), jnp.float32)
        if kind == "variance":
            block = 0.5 * jnp.log(block + _VARIANCE_FLOOR)
        blocks.append(block.reshape(len(block), -1))
    return blocks


def standardise(blocks: Sequence[jax.Array], present: jax.Array) -> jax.Array:
    """Centre on the cohort's mean, scale each block to unit RMS, and join: `(clients, features)`.

    The rows of absent clients are zero, and so is a block that is the same for everyone.
    """
    chex.assert_equal_shape_prefix([present, *blocks], 1)
    count = jnp.maximum(present.sum(), 1)
    rows = present[:, None]

    # All blocks are done at once, since each operation takes time to compile.
    widths = np.array([block.shape[1] for block in blocks])
    owner = np.repeat(np.arange(len(blocks)), widths)
    owned = jnp.arange(len(blocks))[:, None] == owner[None]
    joined = jnp.concatenate(blocks, 1)
    # Measuring from one client first keeps a constant block at exactly zero.
    joined = jnp.where(rows, joined - joined[present.argmax()][None], 0)
    joined = jnp.where(rows, joined - joined.sum(0, keepdims=True) / count, 0)
    # Dividing by a power of two is exact, and keeps enormous squares finite.
    largest = jnp.where(owned, jnp.abs(joined).max(0, keepdims=True), 0).max(1)
    unit = jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 1)
    squares = jnp.square(joined / unit[owner][None]).sum(0, keepdims=True)
    rms = unit * jnp.sqrt(jnp.where(owned, squares, 0).sum(1) / (count * widths))
    return joined / jnp.maximum(rms, _RMS_FLOOR)[owner][None]


def principal_coordinates(features: jax.Array) -> Coordinates:
    """Rotate `features`, so that the VAE's cost does not grow with the model.

    The decoder is linear and its noise is the same in every direction, so a rotation leaves the
    likelihood as it is. K centred clients span fewer than K axes: up to `AXES` + 1 clients, nothing
    is left over.
    """
    clients, width = features.shape
    features = features / width**0.5
    if clients <= width:
        values, vectors = jnp.linalg.eigh(jnp.matmul(features, features.T, precision="highest"))
        leading = vectors * jnp.sqrt(jnp.maximum(values, 0))[None]
    else:
        values, vectors = jnp.linalg.eigh(jnp.matmul(features.T, features, precision="highest"))
        leading = jnp.matmul(features, vectors, precision="highest")
    # Axes that are only rounding error, and each axis's sign, must not depend on the device.
    leading = jnp.where(values[None] > 1e-5 * values[-1], leading, 0)[:, ::-1][:, :AXES]
    arbitrary = jnp.cos(jnp.square(jnp.arange(clients, dtype=jnp.float32) % 1000))
    leading *= jnp.where((arbitrary[:, None] * leading).sum(0, keepdims=True) < 0, -1, 1)
    remainder = jnp.square(features).sum(1) - jnp.square(leading).sum(1)
    leading = jnp.pad(leading, ((0, 0), (0, AXES - leading.shape[1])))
    return Coordinates(leading, jnp.maximum(remainder, 0))
