"""Convolution and pooling that suit the device.

XLA's CPU backend has no fast kernel for the gradient convolutions that appear inside a loop.
`tuned(function)` swaps them, and max-pooling, for the equivalents in this package. On a GPU,
`mappable(function)` keeps `jax.vmap` from making grouped convolutions of them.
"""

from fedfusion_jax.models.kernels.rewrite import mappable, tuned

__all__ = ["mappable", "tuned"]
