"""Checking settings, and expanding their lists into a grid of runs."""

import itertools
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedfusion_jax.data import study
from fedfusion_jax.errors import InputError, require_count, require_range, suggest
from fedfusion_jax.settings import pretrained, specs
from fedfusion_jax.settings.config import FIELDS, ROUNDS_BY_THE_CLOCK, Config

MAX_POINTS = 1000
MAX_SEEDS = 1000
MAX_SEED = 2**32 - 1


def _checked(name: str, value: Any) -> Any:
    rules = FIELDS[name].metadata
    if rules["kind"] is int:
        require_count(name, value, rules.get("least", 1))
        if value > (most := MAX_SEED if name == "seeds" else 2**31 - 1):
            raise InputError(
                f"{name} must be from {rules.get('least', 1)} to {most:,}, not {value:,}."
            )
    elif rules["kind"] is float:
        limit = rules.get("most", rules.get("below", math.inf))
        require_range(name, None if isinstance(value, bool) else value, 0, limit, "most" in rules)
        value = float(value)
    elif rules.get("numbers") and type(value) in (int, float):
        value = str(value)
    elif not isinstance(value, str) or not value:
        raise InputError(f"{name} must be text in quotes, not {value!r}.")
    elif value not in rules.get("choices", [value]):
        raise InputError(f"{name} cannot be {value!r}. {suggest(value, rules['choices'])}")
    return value


def _values(name: str, given: Any) -> tuple[Any, ...]:
    if name not in FIELDS:
        raise InputError(f"There is no setting {name!r}. {suggest(name, FIELDS)}")
    values = tuple(
        _checked(name, v) for v in (given if isinstance(given, list | tuple) else [given])
    )
    if not values and FIELDS[name].default != ():
        raise InputError(f"{name} is an empty list. Give at least one value.")
    if name == "seeds" and len(values) > MAX_SEEDS:
        raise InputError(
            f"There are {len(values):,} seeds, and the limit is {MAX_SEEDS:,} a run. Split them."
        )
    if len(set(values)) < len(values):
        raise InputError(f"{name} lists a value twice: {list(values)}. Give each once.")
    return values


def _options(tables: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise InputError('options must hold a table for each algorithm, as in [options."fedprox"].')
    for spec, table in tables.items():
        for name in table.keys() & specs.split(spec)[1].keys():
            raise InputError(f"{name} is given both in {spec} and in its options. Keep one.")
    return {
        spec: {k: tuple(v) if isinstance(v, list) else v for k, v in table.items()}
        for spec, table in tables.items()
    }


def expand(settings: Mapping[str, Any]) -> dict[str, Config]:
    """Each point of the grid by the name of its subfolder, which is "" if there is only one.

    A list of values for a setting that takes one value is an axis of the grid.
    """
    settings = dict(settings)
    if "tune" in settings:
        raise InputError("These settings have a [tune] table. Give them to `fedfusion tune`.")
    fixed: dict[str, Any] = {"options": _options(settings.pop("options", {}))}
    if settings.get("attack", "none") not in ("none", ["none"]) and "attackers" not in settings:
        raise InputError("Give --attack with --attackers, as in --attack sign-flip --attackers 2.")
    if settings.get("lora_layers") and "lora" not in settings:
        raise InputError("Give --lora-layers with --lora, as in --lora 8.")
    if "init_data" in settings and "init_from" not in settings:
        raise InputError("--init-data describes the model of --init-from. Give both, or neither.")
    if "seconds" in settings:
        settings.setdefault("rounds", ROUNDS_BY_THE_CLOCK)
    if "folds" in settings or "fold" in settings:
        study.check_folds(settings.get("folds"), 1)
        if "validation" in settings or "seconds" in settings:
            raise InputError("folds cannot go with validation or seconds. Leave one of them out.")
        settings.setdefault("fold", list(range(1, int(settings["folds"]) + 1)))
    axes = {}
    for name, given in settings.items():
        values = _values(name, given)
        if FIELDS[name].metadata.get("many"):
            fixed[name] = values
        elif len(values) == 1:
            fixed[name] = values[0]
        else:
            axes[name] = values
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise InputError(f"The sweep has {count} points, and the limit is {MAX_POINTS}. Split it.")
    axes = {name: axes[name] for name in FIELDS if name in axes}
    points: dict[str, Config] = {}
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        name = "_".join(f"{key}={Path(str(value)).name}" for key, value in chosen.items())
        name = re.sub(r"[^\w=,.+-]", "-", name)[:200]
        while name.lower() in map(str.lower, points):
            name += "+"
        points[name] = Config(**pretrained.defaults_for(fixed | chosen) | fixed | chosen)
    return points
