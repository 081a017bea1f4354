"""Replace a file in one step, so that a crash or a full disk leaves the old one."""

import os
import re
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: str | Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a binary file that takes the place of `path` if the block ends without an error."""
    path = Path(path)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def remove_unfinished(folder: Path) -> None:
    """Delete what `atomic_write` left in `folder` and below it when its process was killed."""
    for path in folder.rglob(f".*.{'[0-9a-f]' * 8}.tmp"):
        path.unlink(missing_ok=True)


def write_text(path: str | Path, text: str) -> None:
    """Write `text` atomically as UTF-8, with its line endings unchanged."""
    with atomic_write(path) as file:
        file.write(text.encode())


def safe_name(text: str, unsafe: str, most: int) -> str:
    """A file name without what matches `unsafe`, which differs for different texts."""
    name = re.sub(unsafe, "_", text)[:most]
    return name if name == text else f"{name}-{zlib.crc32(text.encode()):08x}"
