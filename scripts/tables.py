"""Rewrite the manual's tables of settings, algorithms and parts: `python -m scripts.tables`.

Each stands between `<!-- table: NAME -->` and `<!-- end -->`, and follows from the registry and the
functions' signatures and docstrings.
"""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedfusion_jax.settings.algorithms import options_of
from fedfusion_jax.settings.config import FIELDS, default_text
from fedfusion_jax.settings.registry import ALGORITHMS, PARTS, look_up


def _typed(value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(value)
    return f"{value:g}" if isinstance(value, float) else str(value).lower()


def _functions(known: Mapping[str, str], prefix: str = "") -> list[list[str]]:
    rows = [["Name", "In Python", "What it does", "Options and defaults"]]
    for name, place in known.items():
        function = look_up("name", name, known)
        options = ", ".join(f"`{k}={_typed(v)}`" for k, v in options_of(function).items())
        summary = inspect.getdoc(function).partition("\n")[0]
        rows.append([f"`{prefix}{name}`", f"`ff.{place}`", summary, options])
    return rows


def _settings() -> list[list[str]]:
    rows = [["Setting", "Default", "Meaning"]]
    for name, field in FIELDS.items():
        choices = " or ".join(f"`{choice}`" for choice in field.metadata.get("choices", ()))
        meaning = field.metadata["help"] + (f": {choices}" if choices else "")
        rows.append([f"`{name}`", default_text(name), meaning])
    return rows


def table(name: str) -> str:
    if name == "settings":
        header, *rows = _settings()
    else:
        header, *rows = (
            _functions(PARTS[name], f"{name}=") if name in PARTS else _functions(ALGORITHMS)
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def filled(text: str) -> str:
    pattern = r"(<!-- table: (.+?) -->).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}\n{table(m[2])}\n{m[3]}", text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in Path(__file__).parent.parent.glob("docs/*.md"):
        page.write_text(filled(page.read_text("utf-8")), "utf-8")
