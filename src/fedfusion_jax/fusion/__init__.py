"""FedFusion's server side: from normalisation layers to client weights. It needs no simulator."""

from fedfusion_jax.fusion.bound import convergence_bound
from fedfusion_jax.fusion.features import norm_blocks
from fedfusion_jax.fusion.settings import FusionSettings
from fedfusion_jax.fusion.weights import Fusion, fusion_weights

__all__ = ["Fusion", "FusionSettings", "convergence_bound", "fusion_weights", "norm_blocks"]
