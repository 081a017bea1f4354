"""Parts that turn a cohort's models into one."""

from fedfusion_jax.aggregators.balanced import balanced
from fedfusion_jax.aggregators.base import discounted, mean
from fedfusion_jax.aggregators.distribution_weights import covering
from fedfusion_jax.aggregators.fused import fusion
from fedfusion_jax.aggregators.geometric import centered_clip, geometric_median
from fedfusion_jax.aggregators.oracle import oracle
from fedfusion_jax.aggregators.private import after_spending, private
from fedfusion_jax.aggregators.robust import krum, median, trimmed_mean

__all__ = [
    "after_spending",
    "balanced",
    "centered_clip",
    "covering",
    "discounted",
    "fusion",
    "geometric_median",
    "krum",
    "mean",
    "median",
    "oracle",
    "private",
    "trimmed_mean",
]
