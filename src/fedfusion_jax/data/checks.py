"""Size limits, reading files within them, and the checks that several modules share."""

import gzip
import math
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedfusion_jax.errors import InputError, require_count
from fedfusion_jax.resources import get_total_memory
from fedfusion_jax.textfiles import WINDOWS, decode

if TYPE_CHECKING:
    import numpy as np

LIMIT_VARIABLE = "FEDFUSION_MAX_DATA_GB"
MEMORY_PER_BYTE = 15  # about what a byte of a text file takes as Python objects
MEMORY_PER_ROW = 96  # an example's label, client and group, and the indices that split and sort it
_MEMORY_PER_STRING = 64  # a Python object and its pointer
MAX_CLASSES = 10_000
MAX_LABEL_COUNTS = 100_000_000  # clients × classes


def check_size(what: str, size: int) -> None:
    """Refuse data that would take `size` bytes, if that is over the limit.

    The default is a third of the memory, within any cgroup's limit: the data is held on the host,
    again on the device, and briefly once more while a test set is split off.
    """
    setting = os.environ.get(LIMIT_VARIABLE)
    try:
        limit = float(setting) * 1e9 if setting else get_total_memory() / 3
    except ValueError:
        limit = math.nan
    if not limit > 0:
        raise InputError(f"{LIMIT_VARIABLE} is {setting!r}. Set it to a number of GB, such as 8.")
    if size > limit:
        raise InputError(
            f"{what} would take about {size / 1e9:.3g} GB of memory, and the limit is "
            f"{limit / 1e9:.3g} GB. Use fewer or smaller examples, or raise {LIMIT_VARIABLE}."
        )


def estimate_array_bytes(shape: Sequence[int], dtype: "np.dtype", min_item_bytes: int = 0) -> int:
    """Estimate the memory of a stored array once it has been converted for training.

    Args:
      shape: the stored array's.
      dtype: the stored array's. Numbers narrower than 32 bits, except uint8 pixels, get a 32-bit
        copy, and strings become Python objects.
      min_item_bytes: the size of an element, if the caller converts them to a wider type.

    Returns:
      The bytes that count against the limit of `check_size`.
    """
    item_bytes = dtype.itemsize
    if dtype.kind in "SU":
        item_bytes += _MEMORY_PER_STRING
    elif item_bytes < 4 and dtype.name != "uint8":
        item_bytes += 4
    return math.prod(shape) * max(item_bytes, min_item_bytes)


def read_bytes(path: Path, growth: int = 1) -> bytes:
    """A file's content, unpacked if it is gzipped. In memory it will take `growth` times that."""
    check_size(f"Reading {path}", growth * path.stat().st_size)
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        content = bytearray()
        try:
            while block := stream.read(2**22):
                content += block
                check_size(f"Reading {path}", growth * len(content))
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path} is truncated or damaged ({error}). Copy it again.") from None
    return bytes(content)


def read_text(path: Path, notes: list[str], growth: int = MEMORY_PER_BYTE) -> str:
    """A file's text. If its encoding had to be guessed, `notes` says so."""
    text, encoding = decode(path, read_bytes(path, growth))
    line_count = max(text.count("\n"), text.count("\r"))
    check_size(f"The {line_count:,} lines of {path}", MEMORY_PER_ROW * line_count)
    if encoding == WINDOWS:
        notes.append(f"{path.name} is not UTF-8, and was read as {WINDOWS}.")
    return text


def whole_number(name: str, value: Any, least: int = 1) -> int:
    require_count(name, value, least)
    return int(value)


def listed(names: Sequence[object], most: int = 12) -> str:
    """The first few names, for a message."""
    shown = ", ".join(repr(str(name)[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
