"""FedFusion as strategies for Flower's `flwr.serverapp.strategy` API."""

try:
    import flwr.serverapp  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "The Flower strategy needs Flower 1.42 or later: install fedfusion-jax[flower].",
        name=error.name,
    ) from error

from fedfusion_jax.integrations.flower.auto import FedFusionAuto
from fedfusion_jax.integrations.flower.strategy import FedFusion, FusedRound

__all__ = ["FedFusion", "FedFusionAuto", "FusedRound"]
