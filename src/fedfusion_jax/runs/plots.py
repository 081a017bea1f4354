"""Plots of a run."""

from fedfusion_jax.reporting.plots import *  # noqa: F403
