"""The names, arguments, defaults and flags that a released manual showed keep working.

An argument is written as in Python, with a colon before one that must be given by name.
"""

import importlib
import inspect
import json
from pathlib import Path

import pytest

from fedfusion_jax.cli import main

RELEASED = json.loads((Path(__file__).parent / "names.json").read_text())
# The two defaults that changed with its server; CHANGELOG.md has the upgrade step.
RELEASED["fedfusion_jax fedfusion_plus"][6:8] = ":server_momentum=0.8", ":server_lr=0.8"
FORMAT_3 = json.loads((Path(__file__).parent / "format_3/expected/names.json").read_text())
# Defaults that gave wrong results; CHANGELOG.md has the upgrade steps.
for key, old, new in [
    ("fedfusion_jax Metric", "lower_is_better=False", "lower_is_better=None"),
    ("fedfusion_jax dp_fedavg", ":delta=1e-05", ":delta='auto'"),
    ("fedfusion_jax.aggregators private", "delta=1e-05", "delta='auto'"),
]:
    FORMAT_3[key][FORMAT_3[key].index(old)] = new
RELEASES = [RELEASED, FORMAT_3]  # of commits ab6e3fd and 08d4820
KEYS = [key.split() for release in RELEASES for key in release]
MARKS = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": ":"}


def written(parameter):
    text, default = MARKS.get(parameter.kind.name, "") + parameter.name, parameter.default
    if default is parameter.empty:
        return text
    plain = isinstance(default, int | float | str | None) or type(default) is tuple
    return f"{text}={repr(default) if plain else '...'}"


@pytest.mark.parametrize("place", sorted({place for place, _ in KEYS} - {"flags"}))
def test_a_modules_names_take_the_arguments_that_they_took(place):
    module = (pytest.importorskip if "flower" in place else importlib.import_module)(place)
    for key, released in (entry for release in RELEASES for entry in release.items()):
        value = key.startswith(f"{place} ") and getattr(module, key.split()[1])
        if value and released:
            now = list(map(written, inspect.signature(value).parameters.values()))
            positional = [text for text in released if text[0] not in ":*"]
            assert now[: len(positional)] == positional, key
            assert set(released) <= set(now), key
            assert all("=" in text or text[0] == "*" for text in set(now) - set(released)), key


@pytest.mark.parametrize("command", sorted({name for place, name in KEYS if place == "flags"}))
def test_a_command_has_the_flags_that_it_had(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = {flag for release in RELEASES for flag in release.get(f"flags {command}", ())}
    assert flags <= set(capsys.readouterr().out.split())
