"""Store the clients' personal models, in shards of bounded size.

A model is stored as the arrays in which it differs from the global one, named `NUMBER/PATH`. The
first file holds the first shard, and its header gives each client's model number.
"""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedfusion_jax.core import trees
from fedfusion_jax.engine import tensors
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.errors import InputError

MAX_SHARD_BYTES = 2**27
"""A shard is closed once it reaches this size."""


def _get_shard_path(path: Path, digest: str) -> Path:
    """Name a shard by its content, so that an interrupted save cannot mix two rounds' shards."""
    return path.with_name(f"{path.stem}-{digest[:16]}{path.suffix}")


def write_client_models(path: Path, differences: Iterable[Arrays]) -> None:
    """Write each distinct model once, with at most two shards in memory.

    Args:
      path: the first file. Further shards are written beside it.
      differences: for each client, the arrays that differ from the global model's.
    """
    numbers: dict[str, int] = {}
    model_numbers: list[int] = []
    shard_digests: list[str | None] = []  # by model number; None stands for the first file
    first_shard: Arrays = {}
    shard = first_shard

    def close_shard() -> None:
        digest = None if shard is first_shard else tensors.digest(shard)
        if digest:
            tensors.write(_get_shard_path(path, digest), shard)
        shard_digests.extend([digest] * (len(numbers) - len(shard_digests)))

    size = 0
    for arrays in differences:
        if (digest := tensors.digest(arrays)) not in numbers:
            if size >= MAX_SHARD_BYTES:
                close_shard()
                shard, size = {}, 0
            numbers[digest], size = len(numbers), size + trees.size_in_bytes(arrays)
            shard |= {f"{numbers[digest]}/{name}": values for name, values in arrays.items()}
        model_numbers.append(numbers[digest])
    close_shard()
    index = {"clients": model_numbers, "shards": shard_digests}
    tensors.write(path, first_shard, index if any(shard_digests) else model_numbers)
    current = {_get_shard_path(path, digest) for digest in shard_digests if digest}
    pattern = _get_shard_path(Path(glob.escape(path.name)), "?" * 16).name
    for stale in set(path.parent.glob(pattern)) - current:
        stale.unlink()


def read_model_file(path: Path, missing_cause: str) -> tuple[Arrays, Any]:
    """Return the arrays and the header of a file in `models/`.

    Raises:
      InputError: if the file is corrupt, or with `missing_cause` if it does not exist.
    """
    if not path.exists():
        raise InputError(f"{path} is missing: {missing_cause}.")
    try:
        return tensors.read(path)
    except tensors.Damaged as error:
        raise InputError(f"{path} is damaged: {error}. --resume writes it again.") from None


class ClientModels:
    """Reads what `write_client_models` wrote. It caches the first and the latest shard."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first_shard, index = self._read_file(path)
        self._index: Any = index if isinstance(index, dict) else {"clients": index, "shards": None}
        self._latest: dict[str, Arrays] = {}

    @staticmethod
    def _read_file(path: Path) -> tuple[Arrays, Any]:
        return read_model_file(path, "`fedfusion run --resume --out RUN` writes it")

    def read_arrays(self, client_index: int) -> Arrays:
        """Return the arrays in which one client's model differs from the global one."""
        number, shard = self._index["clients"][client_index], self._first_shard
        if digest := self._index["shards"] and self._index["shards"][number]:
            if digest not in self._latest:
                self._latest = {digest: self._read_file(_get_shard_path(self._path, digest))[0]}
            shard = self._latest[digest]
        prefix = f"{number}/"
        return {
            name.removeprefix(prefix): x for name, x in shard.items() if name.startswith(prefix)
        }
