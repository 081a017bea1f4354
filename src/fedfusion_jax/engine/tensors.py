"""Named arrays in a safetensors file, with a checksum that notices any change to them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.files import atomic_write
from fedfusion_jax.integrations.checkpoints import write_safetensors

_ABOUT, _CHECKSUM = "fedfusion", "sha256"


class Damaged(Exception):
    """A file cannot be read, or does not hold what was written."""


def digest(arrays: Arrays, about: str = "") -> str:
    """A hash of the arrays' names, types, shapes and values, and of `about`."""
    total = hashlib.sha256(about.encode())
    for name, values in sorted(arrays.items()):
        total.update(ascii((name, values.dtype.name, values.shape)).encode())
        total.update(values.ravel().view(np.uint8).data)
    return total.hexdigest()


def write(path: Path, arrays: Mapping[str, Any], about: Any = None) -> None:
    """Write `arrays` and the JSON value `about`. The file appears once it has read back."""
    dense = {name: np.asarray(values, order="C") for name, values in arrays.items()}
    text = json.dumps(about, sort_keys=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        write_safetensors(file, dense, {_ABOUT: text, _CHECKSUM: digest(dense, text)})
        file.flush()
        try:
            read(Path(file.name))
        except Damaged as error:
            raise OSError(None, f"it does not read back: {error}", str(path)) from None


def read(path: Path) -> tuple[Arrays, Any]:
    """The arrays and their `about`."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = file.metadata() or {}
        if _ABOUT not in notes:
            raise Damaged("fedfusion did not write it")
        unchecked = len(notes) == 1  # as the models of format 1 are
        if not unchecked and notes.get(_CHECKSUM) != digest(arrays, notes[_ABOUT]):
            raise Damaged("its checksum does not match")
        return arrays, json.loads(notes[_ABOUT])
    except (OSError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise Damaged(str(error)) from None
