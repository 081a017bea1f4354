"""Algorithms as the command line writes them: `name:option=value,option=value`."""

import contextlib
import re
from typing import Any

from fedfusion_jax.errors import InputError
from fedfusion_jax.settings.registry import IMPLIED, PARTS, plain

NONE = "none"
"""Stands for Python's `None`, which neither flags nor TOML have."""

LABEL = "label"
NOT_BOTH = (
    "An asynchronous round has no deadline and no over-selection. To compare the two, give each "
    "algorithm its own, as in fedavg:deadline=30 fedbuff:concurrency=20."
)

_LISTS = ("features", "trainable", "local")


def _value(name: str, text: str) -> Any:
    if name == LABEL:
        return text
    if name in _LISTS:
        return tuple(text.split("+"))
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def split(spec: str) -> tuple[str, dict[str, Any]]:
    """An algorithm's name, and the options that were typed after it."""
    match = re.fullmatch(r"([^=]*?\.py:\w+|[^:]*)(?::(.*))?", spec, re.DOTALL)
    assert match is not None
    options: dict[str, Any] = {}
    for item in match[2].split(",") if match[2] else ():
        name, _, text = (part.strip() for part in item.partition("="))
        name = name.replace("-", "_")
        if not name or not text or name in options:
            raise InputError("Write each option once, as in fedprox:mu=0.1,norm_stats=pooled.")
        options[name] = _value(name, text)
    return match[1], options


def label(spec: str) -> str:
    """An algorithm's name in tables: its `label=`, or else all that was typed."""
    return split(spec)[1].get(LABEL, spec)


def chosen_parts(typed: dict[str, Any], own: list[str]) -> dict[str, list[str]]:
    """The parts that `typed` names or implies for each stage. `own` are the algorithm's options."""
    if "concurrency" in typed and typed.keys() & {"deadline", "over_select"}:
        raise InputError(NOT_BOTH)
    implied = dict(part for name, part in IMPLIED.items() if name in typed and name not in own)
    chosen: dict[str, list[str]] = {}
    for stage, known in PARTS.items():
        for piece in str((implied | typed)[stage]).split("+") if stage in implied | typed else ():
            names = chosen.setdefault(stage, [])
            if names and plain(names[-1]) not in known and ".py:" not in names[-1]:
                names[-1] += f"+{piece}"  # a folder's name may have a plus sign in it
            else:
                names.append(piece)
    return chosen
