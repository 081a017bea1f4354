"""Each algorithm's ranges: from the study and from its parts, and widened past a winner."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

from optuna.distributions import (
    CategoricalDistribution as Choices,
    FloatDistribution,
    IntDistribution,
)

from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.algorithms import SHARED, defaults_of, factories_of, options_of
from fedfusion_jax.settings.config import TRACED
from fedfusion_jax.settings.registry import PARTS
from fedfusion_jax.tuning import declared
from fedfusion_jax.tuning.study import Study

Interval = FloatDistribution | IntDistribution
Ranges = dict[str, Interval | Choices]
Values = dict[str, Any]
Check = Callable[[Values], object]
"""Raises an `InputError` if an algorithm cannot have these options."""

_EDGE = 0.15  # of a range, at each end
_WIDENING = 0.5  # of its width


def given_ranges(study: Study) -> dict[str, dict[str, list[Any]]]:
    """The study's ranges for each algorithm. Those for all pass over an option that was typed."""
    given, known = {}, set()
    for spec in study.tuned:
        typed, own = specs.split(spec)[1], study.own_ranges.get(spec, {})
        offered = [*TRACED, *defaults_of(spec), *SHARED]
        known |= {*offered}
        for name in own:
            if name in typed:
                raise InputError(f"{name} has a range, and is fixed in {spec}. Keep one.")
            if name not in offered:
                raise InputError(f"{spec} has no option {name!r} to tune. {_hint(name, offered)}")
        common = {k: x for k, x in study.ranges.items() if k in offered and k not in typed}
        given[spec] = {name: _values(name, x) for name, x in (common | own).items()}
    for name in (name for name in study.ranges if name not in known):
        raise InputError(f"No algorithm has an option {name!r} to tune. {_hint(name, known)}")
    return given


def _hint(name: str, known: Any) -> str:
    if name in PARTS:
        return "To compare parts, list an algorithm for each."
    return suggest(name, sorted(known))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _values(name: str, given: Any) -> list[Any]:
    values: list[Any] = list(given) if isinstance(given, list | tuple) else [None]
    if not all(_is_number(x) or isinstance(x, str | bool) for x in values):
        raise InputError(
            f"The range of {name} must be a list, of its two ends or of its choices, not {given!r}."
        )
    if len(values) == 2 and all(map(_is_number, values)) and values[0] >= values[1]:
        raise InputError(f"The range of {name} is {values}. Give the lower end first.")
    return values


def _allows(check: Check, name: str, *values: Any) -> bool:
    try:
        for value in values:
            check({name: value})
    except InputError:
        return False
    return True


def first_ranges(spec: str, given: Mapping[str, list[Any]], lr: float, check: Check) -> Ranges:
    """The `given` ranges, and those that the parts declare for the options that were not typed."""
    usual: dict[str, Any] = {"lr": (lr / declared.LR_FACTOR, lr * declared.LR_FACTOR)}
    for factory in reversed(factories_of(spec)):
        usual |= declared.ranges_of(factory, options_of(factory))
    typed, defaults = specs.split(spec)[1], defaults_of(spec)
    # An algorithm refuses the options of a part that it was told to replace.
    usual = {k: _values(k, x) for k, x in usual.items() if k not in typed and _allows(check, k, *x)}
    ranges: Ranges = {}
    for name, values in (usual | dict(given)).items():
        for value in values:
            check({name: value})
        if len(values) == 2 and all(map(_is_number, values)):
            low, high = values
            whole = type(defaults.get(name)) is int or not _allows(check, name, float(low))
            kind = (
                IntDistribution if whole and type(low) is type(high) is int else FloatDistribution
            )
            ranges[name] = kind(low, high, log=low > 0)
        elif values:
            ranges[name] = Choices(values)
    if not ranges:
        raise InputError(f"{spec} has nothing to tune. Give it a range, or list it under untuned.")
    return ranges


def position(interval: Interval, value: float) -> float:
    """Where `value` lies, from 0 at the low end to 1 at the high one, on the interval's scale."""
    scale = math.log if interval.log else float
    return (scale(value) - scale(interval.low)) / (scale(interval.high) - scale(interval.low))


def value_at(interval: Interval, place: float) -> Any:
    """The inverse of `position`, to three digits."""
    low, high = interval.low, interval.high
    value = low * (high / low) ** place if interval.log else low + place * (high - low)
    if isinstance(interval, IntDistribution):
        return math.floor(value) if place < 0 else math.ceil(value) if place > 1 else round(value)
    return float(f"{value:.3g}")


def nearest(allowed: Interval | Choices, value: Any) -> Any:
    """`value` to three digits, or what is nearest to it in the range."""
    if isinstance(allowed, Choices):
        return value if value in allowed.choices else allowed.choices[0]
    value = value if _is_number(value) else value_at(allowed, 0.5)
    value = round(value) if isinstance(allowed, IntDistribution) else float(f"{value:.3g}")
    return min(max(value, allowed.low), allowed.high)


def _further(interval: Interval | Choices, name: str, end: str, check: Check) -> Any:
    """Where that end would move to, or None if the option cannot go there."""
    if isinstance(interval, Choices) or getattr(interval, end) == 0:
        return None
    value = value_at(interval, -_WIDENING if end == "low" else 1 + _WIDENING)
    return value if (value > 0 or not interval.log) and _allows(check, name, value) else None


def edges(ranges: Ranges, winner: Values | None, check: Check) -> dict[str, str]:
    """The end, `low` or `high`, of each range that `winner` is near and that could be widened.

    If every trial diverged there is no winner, and lower rates are wanted.
    """
    near = {"lr": "low"} if winner is None and "lr" in ranges else {}
    for name, value in (winner or {}).items():
        if not isinstance(interval := ranges[name], Choices):
            place = position(interval, value)
            if not _EDGE < place < 1 - _EDGE:
                near[name] = "low" if place < 0.5 else "high"
    return {k: end for k, end in near.items() if _further(ranges[k], k, end, check) is not None}


def widened(ranges: Ranges, ends: set[tuple[str, str]], check: Check) -> Ranges:
    """`ranges`, with these ends of these options moved out by half their width."""
    wider = copy.deepcopy(ranges)
    for name, end in ends:
        if name in ranges and (value := _further(ranges[name], name, end, check)) is not None:
            setattr(wider[name], end, value)
    return wider


def as_json(allowed: Interval | Choices) -> dict[str, Any]:
    if isinstance(allowed, Choices):
        return {"choices": list(allowed.choices)}
    return {"low": allowed.low, "high": allowed.high, "log": allowed.log}
