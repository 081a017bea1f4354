"""A run's model file leaves out the arrays that are still its checkpoint's, and says whose."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedfusion_jax.core.types import Path
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.huggingface.transformers import Pretrained, load_pretrained

Arrays = dict[str, np.ndarray]  # by names such as `params/output/bias`


def stock_arrays(base: Pretrained, names: Iterable[str]) -> Iterable[tuple[str, np.ndarray]]:
    """The checkpoint's arrays with these names, one at a time. It need not have them all."""
    paths = (tuple(name.split("/")[1:]) for name in names if "/lora_" not in name)
    known = (path for path in paths if path[0] != "projection_head")
    return (("/".join(("params", *path)), array) for path, array in base.read(known))


def _digest(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _make_record(base: Pretrained, names: list[str], digest: str) -> dict[str, Any]:
    return {"source": base.source, "names": names, "sha256": digest, "legacy": base.is_legacy}


def without_base(arrays: Arrays, source: str) -> tuple[Arrays, dict[str, Any]]:
    """The arrays that differ from the checkpoint's, and the record that `with_base` needs."""
    base = load_pretrained(source)
    same = [name for name, x in stock_arrays(base, arrays) if np.array_equal(x, arrays[name])]
    record = _make_record(base, same, _digest(map(arrays.__getitem__, same)))
    return {name: arrays[name] for name in arrays.keys() - same}, record


def describe_base(base: Pretrained, paths: Iterable[Path]) -> dict[str, Any]:
    """Return a record under which `with_base` checks all of these parameters in the checkpoint."""
    stock = dict(stock_arrays(base, ("/".join(("params", *path)) for path in paths)))
    return _make_record(base, list(stock), _digest(stock.values()))


def is_legacy_model(header: Mapping[str, Any]) -> bool:
    """Return whether format 3 began the fine-tuning of the model with this header."""
    return "base" in header and header["base"].get("legacy", True)


def with_base(arrays: Arrays, header: Mapping[str, Any], source: str | None = None) -> Arrays:
    """All of a saved model's arrays. `source` is where its checkpoint is now, if it has moved."""
    if not (record := header.get("base")) or not record["names"]:
        return arrays
    base = load_pretrained(source or record["source"])
    stock = dict(stock_arrays(base, record["names"]))
    if _digest(stock.values()) != record["sha256"]:
        files = ", ".join(sorted({file.label for file in base.files.values()}))
        raise InputError(
            f"The weights in {files} are not those that the model was trained on, which "
            f"were in {record['source']}. Restore them, or name their new place as the model."
        )
    return stock | arrays
