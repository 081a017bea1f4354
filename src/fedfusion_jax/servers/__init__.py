"""Parts that decide the next global model, and what clients are sent."""

from fedfusion_jax.servers.calibration import refitted_head
from fedfusion_jax.servers.chain import chain
from fedfusion_jax.servers.clusters import by_cluster
from fedfusion_jax.servers.components import vae_components
from fedfusion_jax.servers.lowest_loss import lowest_loss
from fedfusion_jax.servers.muon import muon
from fedfusion_jax.servers.optimizers import adam, momentum, optimised, yogi
from fedfusion_jax.servers.sharing import shared_statistics
from fedfusion_jax.servers.smoothing import smoothed
from fedfusion_jax.servers.statistics import (
    frozen_statistics,
    pooled_statistics,
    settled_statistics,
)
from fedfusion_jax.servers.target import targeted

__all__ = [
    "adam",
    "by_cluster",
    "chain",
    "frozen_statistics",
    "lowest_loss",
    "momentum",
    "muon",
    "optimised",
    "pooled_statistics",
    "refitted_head",
    "settled_statistics",
    "shared_statistics",
    "smoothed",
    "targeted",
    "vae_components",
    "yogi",
]
