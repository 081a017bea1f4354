"""A folder's JSON files, and its safetensors, whether in one file or in shards."""

import json
from pathlib import Path
from typing import Any

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.checkpoints import open_checkpoint
from fedfusion_jax.integrations.clients import Client

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PATTERNS = (WHOLE, INDEX, "model-*-of-*.safetensors")


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file's object."""
    try:
        return dict(json.loads(path.read_bytes()).items())
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Download or save the model again."
        ) from None
    except (AttributeError, RecursionError, ValueError) as error:
        raise InputError(
            f"{path} is truncated or damaged ({error}). Download or save it again."
        ) from None


def open_shards(folder: Path, source: object) -> dict[str, Client]:
    """For each tensor's name, the file that holds it."""
    names = {WHOLE}
    if (folder / INDEX).is_file() and not (folder / WHOLE).is_file():
        places = read_json(folder / INDEX).get("weight_map")
        names = set(map(str, places.values())) if isinstance(places, dict) else set()
        if not names or any(Path(name).name != name for name in names):
            raise InputError(f"{folder / INDEX} does not list files beside it. Save it again.")
    elif not (folder / WHOLE).is_file():
        raise InputError(
            f"{source} has no {WHOLE}, or its download was cut. A .bin file is a pickle, and is "
            f"never read: load it with transformers, and write a folder with save_pretrained."
        )
    files = [open_checkpoint(folder / name) for name in sorted(names)]
    return {name: file for file in files for name in file.specs}
