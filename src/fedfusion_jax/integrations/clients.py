"""A client's model as named tensors, wherever it is kept, and the checks that it must pass."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from fedfusion_jax.errors import InputError


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str


class Client(NamedTuple):
    """A model whose values are fetched on demand, so that only one need be in memory."""

    label: str  # what messages call it
    specs: Mapping[str, Spec]
    fetch: Callable[[Collection[str]], Iterator[tuple[str, np.ndarray]]]

    def read(self, names: Collection[str], masks: bool = False) -> Iterator[tuple[str, np.ndarray]]:
        """The named tensors one by one, each checked to be finite, or with `masks` free of NaN."""
        for name, tensor in self.fetch(names):
            if not (jnp.issubdtype(tensor.dtype, jnp.number) or tensor.dtype == bool):
                raise InputError(
                    f"{self.label}: tensor {name!r} holds {tensor.dtype}, not numbers. "
                    f"Keep only the model's arrays."
                )
            if np.isnan(tensor).any() if masks else not np.isfinite(tensor).all():
                raise diverged(self.label, name)
            yield name, tensor


def diverged(label: str, name: str, values: str = "NaN or infinity") -> InputError:
    return InputError(
        f"{label}: tensor {name!r} holds {values}. Its training probably diverged: leave it out."
    )


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """The type that an `.npy` header stands for. NumPy saves bfloat16 as two nameless bytes."""
    return np.dtype(jnp.bfloat16) if dtype == np.dtype("V2") else dtype


def require_same_layout(client: Client, reference: Client) -> None:
    """Refuse a client whose names, shapes or dtypes differ from the reference's."""
    advice = "All clients must hold the same model."
    missing = [name for name in reference.specs if name not in client.specs]
    extra = [name for name in client.specs if name not in reference.specs]
    faults = [
        f"{verb} tensor {names[0]!r}" + f" and {len(names) - 1} more" * (len(names) > 1)
        for verb, names in (("lacks", missing), ("has the extra", extra))
        if names
    ]
    if faults:
        raise InputError(
            f"{client.label} {' and '.join(faults)}, unlike {reference.label}. {advice}"
        )
    for name, expected in reference.specs.items():
        for field, own, other in zip(Spec._fields, client.specs[name], expected, strict=True):
            if own != other:
                raise InputError(
                    f"{client.label}: tensor {name!r} has {field} {own}, but {other} in "
                    f"{reference.label}. {advice}"
                )
