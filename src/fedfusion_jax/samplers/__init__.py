"""Parts that decide who trains."""

from fedfusion_jax.samplers.balanced import balanced
from fedfusion_jax.samplers.clustered import clustered
from fedfusion_jax.samplers.poisson import poisson
from fedfusion_jax.samplers.power_of_choice import power_of_choice
from fedfusion_jax.samplers.uniform import uniform

__all__ = ["balanced", "clustered", "poisson", "power_of_choice", "uniform"]
