"""Image augmentation, drawn for each example on the device."""

import jax
import jax.numpy as jnp

from fedfusion_jax.errors import InputError


def _require_images(x: jax.Array) -> None:
    if x.ndim != 4:
        raise InputError(
            f"Augmentation needs images of shape (height, width, channels), but the examples "
            f"have shape {x.shape[1:]}. Switch augmentation off."
        )


def crop(key: jax.Array, x: jax.Array, padding: int = 4) -> jax.Array:
    """Pad `(batch, height, width, channels)` with zeros, and cut out a window of the old size."""
    _require_images(x)
    padded = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    corners = jax.random.randint(key, (len(x), 2), 0, 2 * padding + 1)

    def cut(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), x.shape[1:])

    return jax.vmap(cut)(padded, corners)


def flip(key: jax.Array, x: jax.Array) -> jax.Array:
    """Mirror each image left to right with probability 1/2."""
    _require_images(x)
    return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[:, :, ::-1], x)


def crop_and_flip(key: jax.Array, x: jax.Array) -> jax.Array:
    """`crop`, then `flip`."""
    crop_key, flip_key = jax.random.split(key)
    return flip(flip_key, crop(crop_key, x))
