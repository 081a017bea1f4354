"""FedFusion's options."""

import dataclasses

from fedfusion_jax.errors import InputError, require_count, require_range

KINDS = ("mean", "variance", "shift", "scale")
"""The arrays of a normalisation layer."""

MAX_COMPONENTS = 100


@dataclasses.dataclass(frozen=True)
class FusionSettings:
    """How the VAE is built and fitted, and how far its weights may go.

    Args:
      components: M, the most components that the VAE may use.
      max_boost: a client's weight is at most this many times its share of the examples.
      max_steps: the cap on Adam steps in one fit.
      tolerance: the fit stops once the ELBO per client, averaged over 25 steps, gains less.
      resolution: components are merged if their members' mean features differ by less than this
        in mean square, beyond noise, where the cohort's own variance is 1. With 0, none are.
      features: which arrays of each normalisation layer are read.
    """

    components: int = 15
    max_boost: float = 5.0
    max_steps: int = 1000
    tolerance: float = 1.0
    resolution: float = 0.5
    features: tuple[str, ...] = KINDS

    def __post_init__(self) -> None:
        require_count("components", self.components)
        require_range("components", self.components, 1, MAX_COMPONENTS + 1)
        require_count("max_steps", self.max_steps)
        require_range("max_boost", self.max_boost, 1)
        require_range("resolution", self.resolution, 0)
        require_range("tolerance", self.tolerance, 0)
        if not self.features or not set(self.features) <= set(KINDS):
            raise InputError(f"features must be some of {', '.join(KINDS)}, not {self.features!r}.")
