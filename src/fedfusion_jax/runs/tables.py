"""Tables of results."""

from fedfusion_jax.reporting.tables import *  # noqa: F403
