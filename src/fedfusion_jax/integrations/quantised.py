"""Refuse quantised weights that differ between clients.

Each client's codes have their own scale, and one integer may pack several of them, so the mean of
the codes is not the mean of the weights. Codes that all clients share, as a frozen base under
adapters, pass through exactly.
"""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.clients import Client, Spec

_CODES = re.compile(r"u?int(1|2|4|8|16)|float[468]_.*")
_ABOUT_CODES = re.compile(r"scale|absmax|zero|quant|qweight|packed", re.IGNORECASE)
_SCALES = ("_scale", "_scale_inv", ".absmax")


def refusal(label: str, name: str, dtype: str, fault: str = "") -> InputError:
    return InputError(
        f"{label}: tensor {name!r} is quantised ({dtype}){fault}, so it cannot be averaged. "
        f"Dequantise each model to floats of at least 16 bits, fuse those, and quantise the result."
    )


def require_shared_codes(clients: Sequence[Client], weights: np.ndarray) -> None:
    """Refuse clients of one layout whose quantised tensors differ. Weight 0 is never read."""
    clients = [client for client, weight in zip(clients, weights, strict=True) if weight > 0]
    first = clients[0]
    names = _quantised(first.specs)
    digests: dict[str, bytes] = {}
    for client in clients:
        for name, tensor in client.fetch(names):
            digest = hashlib.sha256(tensor.tobytes()).digest()
            if digests.setdefault(name, digest) != digest:
                fault = f" and differs from that of {first.label}"
                raise refusal(client.label, name, first.specs[name].dtype, fault)


def _quantised(specs: Mapping[str, Spec]) -> list[str]:
    """The names of the tensors that hold codes, and not weights or counts."""
    scaled_layers = {_layer(name) for name in specs if _ABOUT_CODES.search(name)}

    def holds_codes(name: str, spec: Spec) -> bool:
        if math.prod(spec.shape) <= 1:
            return False
        if _CODES.fullmatch(spec.dtype):
            return True
        if "int" in spec.dtype:
            packed = spec.dtype.endswith("32") and len(spec.shape) > 1
            return packed or _layer(name) in scaled_layers
        return len(spec.shape) > 1 and any(name + suffix in specs for suffix in _SCALES)

    return [name for name, spec in specs.items() if holds_codes(name, spec)]


def _layer(name: str) -> str:
    return re.sub(r"[^./]*$", "", name)
