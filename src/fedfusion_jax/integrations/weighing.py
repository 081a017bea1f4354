"""From clients' named tensors to their weights, by the code that the simulator runs."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral

import jax
import numpy as np
from numpy.typing import ArrayLike

from fedfusion_jax import fusion
from fedfusion_jax.core.types import NormLayer
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion.features import feature_paths
from fedfusion_jax.integrations.clients import Client, diverged, require_same_layout
from fedfusion_jax.integrations.conventions import LayerChoice, find_norm_layers
from fedfusion_jax.integrations.quantised import require_shared_codes

_SMALLEST_BUCKET = 16
_LARGEST_FEATURE = 1e12  # so that sums of squares stay within float32

_norm_blocks = jax.jit(fusion.norm_blocks, static_argnames=("layers", "kinds"))
_fusion_weights = jax.jit(fusion.fusion_weights, static_argnames="settings")


@dataclasses.dataclass(frozen=True)
class Diagnostics:
    """How the clients were weighed. Rows are in the order in which they were given."""

    weights: np.ndarray  # (clients,) non-negative, with sum 1
    examples: np.ndarray  # (clients,)
    allocations: np.ndarray  # (clients, components) a; zero for a client without examples
    component_weights: np.ndarray  # (components,) π
    elbo: float  # per client
    vae_steps: int
    fallback: bool  # the fit was not finite, so the weights are FedAvg's
    norm_layers: tuple[NormLayer, ...]  # the layers that were read

    @property
    def shares(self) -> np.ndarray:
        """FedAvg's weights: each client's share of the examples."""
        return self.examples / self.examples.sum()

    @property
    def main_components(self) -> np.ndarray:
        """Each client's largest component; -1 for a client without examples."""
        return np.where(self.examples > 0, self.allocations.argmax(1), -1)

    @property
    def component_shares(self) -> dict[int, np.ndarray]:
        """For each component that is some client's main one, the clients' weights in its model."""
        mass = self.examples[:, None] * self.allocations
        used = sorted(set(self.main_components.tolist()) - {-1})
        return {component: mass[:, component] / mass[:, component].sum() for component in used}

    @property
    def warning(self) -> str | None:
        """Why these weights say nothing about groups of clients, if they do not."""
        main = self.main_components[self.examples > 0]
        if self.fallback:
            return "The VAE's fit was not finite, so the weights are FedAvg's."
        if len(set(main)) == len(main) > 2:
            return (
                "Every client got a component of its own, so no groups were found. "
                "If you expect some, allow fewer components than there are clients."
            )
        if len(set(main)) == 1 < len(main):
            return "No groups stand out among these clients, so the weights are near FedAvg's."
        return None


def bucket(count: int) -> int:
    """The power of two that absent clients fill a cohort up to, so that few sizes are compiled."""
    return max(_SMALLEST_BUCKET, 1 << (count - 1).bit_length())


def weigh(
    clients: Sequence[Client],
    examples: ArrayLike | None,
    key: jax.Array | int,
    settings: fusion.FusionSettings | None,
    norm_layers: Sequence[LayerChoice] | None,
) -> Diagnostics:
    """Check that the clients hold one architecture, read its normalisation layers, and fit."""
    settings = settings or fusion.FusionSettings()
    sizes = _sizes(examples, len(clients))
    for client in clients[1:]:
        require_same_layout(client, clients[0])
    require_shared_codes(clients, sizes)  # `average` would too, but only after the fit
    layers = find_norm_layers(clients[0].specs, norm_layers)

    count = len(clients)
    rows = bucket(count)
    names = [path[0] for _, path in feature_paths(layers, settings.features)]
    stacked = {name: np.ones((rows, *clients[0].specs[name].shape), np.float32) for name in names}
    for row in np.flatnonzero(sizes).tolist():
        require_usable_features(clients[row], layers)
        for name, tensor in clients[row].read(stacked):
            stacked[name][row] = tensor
    padded = np.pad(sizes, (0, rows - count)).astype(np.float32)

    key = jax.random.key(int(key)) if isinstance(key, Integral) else key
    blocks = _norm_blocks(stacked, layers, settings.features)
    fused = jax.device_get(_fusion_weights(key, blocks, padded, settings))
    weights = fused.weights[:count].astype(float)
    return Diagnostics(
        weights / weights.sum(),
        sizes,
        fused.allocations[:count],
        fused.component_weights,
        float(fused.elbo),
        int(fused.vae_steps),
        bool(fused.fallback),
        layers,
    )


def require_usable_features(client: Client, layers: Sequence[NormLayer]) -> None:
    """Refuse a negative variance or an enormous value, which would spoil the fit for everyone."""
    variances = {layer.variance[0] for layer in layers if layer.variance}
    for name, tensor in client.read([path[0] for layer in layers for path in layer.paths]):
        largest = np.abs(tensor.astype(float)).max(initial=0)
        if largest > _LARGEST_FEATURE ** (2 if name in variances else 1):
            raise diverged(client.label, name, f"a value of size {largest:.0e}")
        if name in variances and (tensor < 0).any():
            raise InputError(
                f"{client.label}: tensor {name!r} is a variance but has negative values. "
                f"Fusion needs whole models, not their differences from the global one."
            )


def _sizes(examples: ArrayLike | None, clients: int) -> np.ndarray:
    if not clients:
        raise InputError("There are no models to fuse.")
    try:
        sizes = np.ones(clients) if examples is None else np.asarray(examples, float)
    except (TypeError, ValueError):
        raise InputError(f"Example counts must be numbers, not {examples!r}.") from None
    if sizes.shape != (clients,):
        raise InputError(
            f"There are {clients} models but {sizes.size} example counts. Give a list with one "
            f"count for each model, in the same order."
        )
    if not (np.isfinite(sizes).all() and sizes.min() >= 0 and sizes.max() > 0):
        raise InputError(
            f"Example counts must be finite, at least 0 and not all 0, but are {examples!r}."
        )
    return sizes
