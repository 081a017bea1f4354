"""Data sources, and the ways to deal their examples to clients."""

from fedfusion_jax.data import partition
from fedfusion_jax.data.arrays import from_arrays
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.dealing import federate
from fedfusion_jax.data.sources import load

__all__ = ["Dataset", "federate", "from_arrays", "load", "partition"]
