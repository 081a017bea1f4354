"""Checks on a file that a command is to write."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedfusion_jax.errors import InputError


def check_output(
    flag: str, path: Path, suffixes: Sequence[str], inputs: Sequence[Path], overwrite: bool
) -> None:
    """Refuse a path that cannot be written, or whose writing would lose a file."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} must end in {' or '.join(suffixes)}, but is {path}.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {path.parent} is missing or read-only.")
    if not os.path.lexists(path):
        return
    if path.is_dir():
        raise InputError(f"{flag} {path} is a folder. Give a file's name.")
    if path.exists() and any(path.samefile(file) for file in inputs):
        raise InputError(f"{flag} {path} is one of the inputs. Choose another name.")
    if not overwrite:
        raise InputError(f"{path} exists. Choose another name, or pass --overwrite to replace it.")
