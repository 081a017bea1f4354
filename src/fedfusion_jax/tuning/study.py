"""The `[tune]` table of a study, checked. Reading it imports nothing heavy."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from fedfusion_jax.errors import InputError, require_count, require_range, suggest
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.config import TRACED
from fedfusion_jax.settings.grid import MAX_SEED, expand

MAX_TRIALS = 1000
_KEYS = (
    "trials",
    "metric",
    "direction",
    "validation",
    "seeds",
    "stops",
    "on",
    "ranges",
    "untuned",
    "rivals",
)


@dataclasses.dataclass(frozen=True)
class Study:
    """A run's settings, and how its algorithms are tuned. They are named by their typed text."""

    settings: dict[str, Any]
    tuned: list[str]
    untuned: list[str]
    rivals: list[str] | None
    trials: int
    metric: str | None
    direction: str | None  # for a metric that declares none
    validation: float | None  # the training examples to hold out: a count, or a share
    seeds: list[int]
    stops: list[float]
    on: dict[str, Any]  # the settings that differ for the trials
    ranges: dict[str, Any]  # for each algorithm that has the option
    own_ranges: dict[str, dict[str, Any]]

    @property
    def trial_settings(self) -> dict[str, Any]:
        return {**self.settings, **self.on, "seeds": self.seeds, "algorithm": self.tuned}

    @property
    def stages(self) -> list[int]:
        """The numbers of trials after which the ranges are looked at."""
        return sorted({math.ceil(self.trials * share) for share in (0.5, 0.75, 1)})


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _table(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name} must be a table, written [{name}], not {value!r}.")
    return dict(value)


def _spelt(table: Mapping[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("-", "_"): value for key, value in table.items()}


def _algorithm(name: Any, algorithms: Sequence[str]) -> str:
    known = {specs.label(spec): spec for spec in algorithms} | {spec: spec for spec in algorithms}
    if not isinstance(name, str) or name not in known:
        hint = suggest(str(name), map(specs.label, algorithms))
        raise InputError(f"[tune] names {name!r}, which is none of the algorithms. {hint}")
    return known[name]


def _stops(given: Any) -> list[float]:
    stops = _listed(given)
    numbers = all(type(stop) in (int, float) for stop in stops)
    if not numbers or not all(a < b for a, b in itertools.pairwise([0, *stops, 1])):
        raise InputError(
            f"stops must be rising shares of a run, as in [0.25, 0.5], or [] for none, not {given}."
        )
    return stops


def read_study(document: Mapping[str, Any]) -> Study:
    """The study in a run's settings and their table `tune`, which may be absent."""
    settings = dict(document)
    table = _spelt(_table("tune", settings.pop("tune", {})))
    for key in (key for key in table if key not in _KEYS):
        raise InputError(
            f"[tune] has no key {key!r}. {suggest(key, _KEYS)} Ranges go under [tune.ranges]."
        )
    validation = table.get("validation", settings.pop("validation", None))
    if validation is not None:
        require_range("validation", validation, 1e-6)
    if "folds" in settings:
        raise InputError(
            "One fold's training rows are another's test rows, so a study cannot have folds. Tune "
            "without them."
        )
    grid = list(expand(settings).values())
    algorithms, reported = grid[0].algorithm, grid[0].seeds
    for name in (name for name in TRACED if len({getattr(point, name) for point in grid}) > 1):
        raise InputError(f"{name} is a list. Give its values under [tune.ranges] instead.")

    trials = table.get("trials", 16)
    require_count("trials", trials, 2)
    require_range("trials", trials, 2, MAX_TRIALS, closed=True)
    unused = next(seed for seed in range(1000, MAX_SEED) if seed not in reported)
    seeds = _listed(table.get("seeds", unused))
    if both := [seed for seed in seeds if seed in reported]:
        raise InputError(f"Seed {both[0]} is both tuned on and reported. Give [tune] other seeds.")
    on = _spelt(_table("tune.on", table.get("on", {})))
    for name in on.keys() & {"algorithm", "seeds", "validation", "options", "folds", *TRACED}:
        raise InputError(f"[tune.on] cannot change {name}. Leave it out there.")

    untuned = [_algorithm(name, algorithms) for name in _listed(table.get("untuned", []))]
    tuned = [spec for spec in algorithms if spec not in untuned]
    if not tuned:
        raise InputError("Every algorithm is untuned. Use `fedfusion run`, without [tune].")
    ranges = _table("tune.ranges", table.get("ranges", {}))
    own = {
        _algorithm(name, tuned): _spelt(ranges.pop(name))
        for name in list(ranges)
        if isinstance(ranges[name], Mapping)
    }
    rivals = table.get("rivals")
    study = Study(
        settings=settings,
        tuned=tuned,
        untuned=untuned,
        rivals=None if rivals is None else [_algorithm(name, tuned) for name in _listed(rivals)],
        trials=trials,
        metric=table.get("metric"),
        direction=table.get("direction"),
        validation=validation,
        seeds=seeds,
        stops=_stops(table.get("stops", [0.25, 0.5])),
        on=on,
        ranges=_spelt(ranges),
        own_ranges=own,
    )
    expand(study.trial_settings)
    return study
