"""Run folders of formats 1 and 2, which go on with the split, encoding and noise that they had."""

import re
from pathlib import Path

from fedfusion_jax.files import write_text
from fedfusion_jax.textfiles import decode

_OLDER = r"(?m)^format_version *= *[12]\b"
NOTE = (
    "An earlier release began this run, and it keeps that release's split and encoding. If it has "
    "an ε, it is not private: its noise comes from its seed, and its encoding from its rows."
)


def _mark(out: Path) -> Path:
    return out / "checkpoints" / "begun-before-format-3"


def is_older(out: Path) -> bool:
    """Whether `out` holds a run that was begun in format 1 or 2."""
    settings = out / "config.toml"
    if not (settings.exists() and _mark(out).parent.is_dir()):
        return False
    return _mark(out).exists() or bool(
        re.search(_OLDER, decode(settings, settings.read_bytes())[0])
    )


def remember(out: Path) -> None:
    """Keep `is_older` true once config.toml has been written in today's format."""
    _mark(out).parent.mkdir(exist_ok=True)
    write_text(_mark(out), NOTE + "\n")
