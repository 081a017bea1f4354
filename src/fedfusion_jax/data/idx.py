"""A folder of IDX files, as MNIST, Fashion-MNIST and EMNIST are published."""

import math
import re
import struct
from pathlib import Path

import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.checks import (
    MEMORY_PER_ROW,
    check_size,
    estimate_array_bytes,
    listed,
    read_bytes,
)
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.study import Study
from fedfusion_jax.errors import InputError

_NAME = re.compile(r"(?!\.)(?:.*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d.*", re.I)
_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """The folder's IDX files, by split ("train" or "test") and kind ("images" or "labels")."""
    found: dict[tuple[str, str], Path] = {}
    for path in sorted(folder.iterdir()):
        match = _NAME.fullmatch(path.name)
        if not (match and path.is_file() and path.name.lower().endswith(("ubyte", ".gz"))):
            continue
        split, kind = match[1].lower().replace("t10k", "test"), match[2].lower()
        other = found.setdefault((split, kind), path)
        if _stem(other) != _stem(path):  # a file beside its own archive is fine
            raise InputError(
                f"{folder} holds several sets of {split} {kind}: "
                f"{listed([other.name, path.name])}. Keep each data set in a folder of its own."
            )
    return found


def load_idx(folder: Path, study: Study) -> Dataset:
    files = idx_files(folder)
    arrays: list = []
    for split in ("train", "test") if any(key[0] == "test" for key in files) else ("train",):
        for kind, rank in (("images", 3), ("labels", 1)):
            if (split, kind) not in files:
                name = f"{split.replace('test', 't10k')}-{kind}-idx{rank}-ubyte.gz"
                raise InputError(f"{folder} has no {split} {kind}. Add a file such as {name}.")
            arrays.append(read_idx(files[split, kind]))
        if len(arrays[-2]) != len(arrays[-1]):
            raise InputError(
                f"{files[split, 'images']} has {len(arrays[-2])} images but "
                f"{files[split, 'labels'].name} has {len(arrays[-1])} labels. "
                "Use files of the same data set."
            )
    try:
        return build(study, *arrays)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None


def read_idx(path: Path) -> np.ndarray:
    """One IDX file, gzipped or not, whatever its name says."""
    content = read_bytes(path)
    try:
        zero, code, rank = struct.unpack_from(">HBB", content)
        if zero or code not in _DTYPES or not 1 <= rank <= 8:
            raise InputError(f"{path} is not an IDX file. Download or copy it again.")
        shape = struct.unpack_from(f">{rank}I", content, 4)
    except struct.error:
        raise InputError(f"{path} is truncated. Download or copy it again.") from None
    data = memoryview(content)[4 + 4 * rank :]
    size = math.prod(shape) * np.dtype(_DTYPES[code]).itemsize
    loaded_size = estimate_array_bytes(shape, np.dtype(_DTYPES[code])) + MEMORY_PER_ROW * shape[0]
    check_size(f"{path}, of shape {shape},", loaded_size)
    if len(data) != size:
        problem = f"is truncated after {len(data)}" if len(data) < size else "has more"
        raise InputError(
            f"{path} should hold {size} bytes for shape {shape}, but {problem}. "
            "Download or copy it again."
        )
    return np.frombuffer(data, _DTYPES[code]).reshape(shape)


def _stem(path: Path) -> str:
    return re.sub(r"[-_.]", "", path.name.lower().removesuffix(".gz"))
