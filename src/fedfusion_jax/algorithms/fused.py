"""FedFusion."""

from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax import aggregators
from fedfusion_jax.algorithms.composition import Options, variant
from fedfusion_jax.fusion import FusionSettings
from fedfusion_jax.round.algorithm import Algorithm


def fedfusion(
    model: Any,
    optimizer: Optimizer,
    *,
    components: int = FusionSettings.components,
    max_boost: float = FusionSettings.max_boost,
    max_steps: int = FusionSettings.max_steps,
    tolerance: float = FusionSettings.tolerance,
    resolution: float = FusionSettings.resolution,
    features: tuple[str, ...] = FusionSettings.features,
    **options: Unpack[Options],
) -> Algorithm:
    """Algorithm 1 of Duan et al., "Federated Learning with Data-Agnostic Distribution Fusion".

    A VAE reads the normalisation layers of the returned models and allocates each client k to
    components m. The new model is Σ_m π_m w_m, where w_m = Σ_k n_k a_km w_k / Σ_k n_k a_km.
    `FusionSettings` describes the named arguments, and `fedavg` the options.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=20)
    >>> algorithm = ff.fedfusion(ff.models.MLP(classes=10), optax.sgd(0.01))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> info.allocations.shape
    (5, 15)
    """
    settings = FusionSettings(components, max_boost, max_steps, tolerance, resolution, features)
    return variant("fedfusion", model, optimizer, options, aggregator=aggregators.fusion(settings))
