"""The weighted mean of many models, taken one tensor at a time."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from fedfusion_jax.integrations.clients import Client, diverged
from fedfusion_jax.integrations.quantised import require_shared_codes


def average(clients: Sequence[Client], weights: np.ndarray) -> dict[str, np.ndarray]:
    """Σ weight · model, in the first client's order and dtypes. Weight 0 is never read.

    An infinity is allowed where every client has the same, as in an attention mask.
    """
    require_shared_codes(clients, weights)
    means: dict[str, _RunningMean] = {}
    total = 0.0
    for client, weight in zip(clients, weights.tolist(), strict=True):
        if weight > 0:
            total += weight
            for name, tensor in client.read(client.specs, masks=True):
                if name in means:
                    means[name].add(tensor, weight / total, client.label)
                else:
                    means[name] = _RunningMean(tensor, name, client.label)
    return {name: means.pop(name).result() for name in clients[0].specs}


class _RunningMean:
    """Kept in at least float32. A tensor that all clients share comes back exactly as it is."""

    def __init__(self, first: np.ndarray, name: str, label: str) -> None:
        self.dtype, self.name, self.first_label = first.dtype, name, label
        if jnp.issubdtype(self.dtype, jnp.inexact):
            self.whole = None
            self.mean = first.astype(np.float32 if self.dtype.itemsize < 4 else self.dtype, "C")
        else:
            self.whole = first.copy()
            self.mean = first.astype(np.float64, "C")

    def add(self, tensor: np.ndarray, fraction: float, label: str) -> None:
        step = tensor.astype(self.mean.dtype)
        moved = step != self.mean
        for owner, values in ((label, step), (self.first_label, self.mean)):
            if (moved & np.isinf(values)).any():
                raise diverged(owner, self.name)
        step = np.subtract(step, self.mean, out=np.zeros_like(step), where=moved)
        step *= fraction
        self.mean += step

    def result(self) -> np.ndarray:
        if self.whole is None:
            return self.mean.astype(self.dtype, copy=False)
        moved = self.mean != self.whole  # float64 cannot hold every int64
        self.whole[moved] = np.rint(self.mean[moved])
        return self.whole
