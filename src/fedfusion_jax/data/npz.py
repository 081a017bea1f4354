"""A NumPy `.npz` archive. Nothing in it is ever unpickled."""

import lzma
import sys
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.checks import MEMORY_PER_ROW, check_size, estimate_array_bytes, listed
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, Study
from fedfusion_jax.errors import InputError

_ARGUMENTS = {
    "x": ("x", "x_train"),
    "y": ("y", "y_train"),
    "x_test": ("x_test",),
    "y_test": ("y_test",),
    "client": ("client", "client_train"),
    "client_test": ("client_test",),
    "group": ("group", "groups"),
}
_TARGET_BYTES = 8  # targets are validated as float64
_TOKEN_BYTES = 12  # token ids are validated as int64, and stored as int32
DAMAGE: tuple[type[Exception], ...] = (  # what reading a damaged archive raises
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    RuntimeError,
    SyntaxError,
    ValueError,
)
if sys.version_info >= (3, 14):  # whose zipfile also reads Zstandard
    from compression.zstd import ZstdError

    DAMAGE += (ZstdError,)


def load_npz(path: Path, study: Study) -> Dataset:
    try:
        needed = ("x",) if study.task == NEXT_TOKEN else ("x", "y")
        arrays, unused = read_arrays(path, needed, study.task)
        dataset = build(study, **arrays)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if unused:
        return dataset.with_note(f"These arrays in {path.name} are not used: {listed(unused)}.")
    return dataset


def read_arrays(
    path: Path, needed: tuple[str, ...], task: str = CLASSIFICATION
) -> tuple[dict[str, Any], list[str]]:
    """The arguments of `from_arrays` that the file holds, and the names of its other arrays."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
            chosen = _choose(names, needed)
            members = {key: archive.infolist()[names.index(name)] for key, name in chosen.items()}
            sizes = (_estimate_bytes(archive, *item, task) for item in members.items())
            check_size("its arrays", sum(sizes))
            arrays = {}
            for key, member in members.items():
                with archive.open(member) as stream:
                    arrays[key] = np.lib.format.read_array(stream, allow_pickle=False)
    except InputError:
        raise
    except DAMAGE as error:
        raise InputError(
            f"the file is truncated, damaged or not an .npz archive ({error}). "
            "Save it again with numpy.savez(path, x=x, y=y)."
        ) from None
    return arrays, [name for name in names if name not in chosen.values()]


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """The shape of one array of an archive, whether it is in Fortran's order, and its dtype."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _choose(names: list[str], needed: tuple[str, ...]) -> dict[str, str]:
    """The archive's name for each argument of `from_arrays`."""
    chosen = {}
    for argument, spellings in _ARGUMENTS.items():
        found = [name for name in names if name.lower() in spellings]
        if len(found) > 1:
            raise InputError(f"{listed(found)} both stand for {argument}. Keep one of them.")
        if found:
            chosen[argument] = found[0]
        elif argument in needed:
            raise InputError(
                f"there is no array named {' or '.join(spellings)}; it holds "
                f"{listed(names) or 'nothing'}. Save it with numpy.savez(path, x=x, y=y)."
            )
    return chosen


def _estimate_bytes(archive: zipfile.ZipFile, key: str, member: zipfile.ZipInfo, task: str) -> int:
    """Estimate from its header the memory of the array for the argument `key`, once loaded."""
    with archive.open(member) as stream:
        shape, _, dtype = read_header(stream)
    if dtype.hasobject:
        name = member.filename.removesuffix(".npy")
        raise InputError(
            f"{name} holds pickled Python objects, which could run code and are never loaded. "
            f"Save {name}.astype(str) or {name}.astype(float) instead."
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"{member.filename} has the shape {shape}")
    min_item_bytes = _TOKEN_BYTES if task == NEXT_TOKEN else _TARGET_BYTES * key.startswith("y")
    row_count = shape[0] if shape and key.startswith("x") else 0
    return estimate_array_bytes(shape, dtype, min_item_bytes) + MEMORY_PER_ROW * row_count
