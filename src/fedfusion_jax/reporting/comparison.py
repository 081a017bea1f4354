"""Line up the algorithms of one or more runs, and decide which can be compared seed by seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fedfusion_jax.directions import resolve_direction
from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.results import intervals, statistics
from fedfusion_jax.results.reader import Runs, read_runs
from fedfusion_jax.results.records import Record, Run, Scoring
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.config import FIELDS

_MAXIMIZED_METRICS = "accuracy", "balanced_accuracy", "f1", "auc", "r2"  # of the built-in tasks
DATA_SETTINGS = tuple(
    name
    for name, field in FIELDS.items()
    if field.metadata["group"] == "data" and name != "data_dir"
)
"""The keys of config.toml that decide what the clients hold and what is tested."""

_NOT_SETTINGS = ("format_version", "algorithm", "options", "seeds", "out", "resume")
_MOST_SETTINGS_IN_A_NAME = 3


@dataclass(frozen=True, eq=False)
class Series:
    """One algorithm of one run, over its seeds."""

    label: str
    algorithm: str
    run: Run
    records: list[Record]

    @property
    def federated(self) -> bool:
        return all(record.competes for record in self.records)

    @property
    def timed(self) -> bool:
        """Whether it ran with a clock."""
        return any("seconds" in record.history for record in self.records)

    @property
    def scoring(self) -> Scoring:
        return self.records[0].scoring


@dataclass(frozen=True)
class Comparison:
    """A series' score, and its difference from `against`. A baseline is against nothing."""

    series: Series
    score: statistics.Estimate | None
    against: Series | None
    difference: statistics.Estimate | None


def label_of(algorithm: str) -> str:
    """An algorithm's name in tables and plots: its `label=`, or else itself as typed."""
    return specs.label(algorithm) if "label=" in algorithm else algorithm


def guessing(run: Run) -> dict[str, float]:
    """The scores of a model that ignores its input, by their names in a history."""
    if "guessing" in run.summary:
        return {name: float(x) for name, x in run.summary["guessing"].items() if x is not None}
    if run.config.get("task", "classification") != "classification" or not run.label_counts:
        return {}
    totals = sum(counts.sum(0) for counts in run.label_counts.values())
    return {"test_accuracy": float(np.max(totals) / np.sum(totals))}  # of the training examples


def _setting(run: Run, key: str) -> Any:
    """A folder from before a setting existed has its default."""
    value = run.config.get(key, FIELDS[key].default if key in FIELDS else None)
    return list(value) if isinstance(value, tuple) else value


def scored_on(run: Run) -> str:
    """The examples that the run's `test_NAME` were measured on: `test` or `validation`."""
    return "validation" if run.config.get("validation") else "test"


def _get_declared_direction(everything: Sequence[Series], metric: str) -> bool | None:
    """Return the `lower_is_better` that the runs recorded for `metric`, or None if none did."""
    declared = set()
    for series in (series for series in everything if metric in metric_names([series])):
        is_custom = any(spec.endswith(f":{metric}") for spec in series.run.config.get("metric", ()))
        if metric in series.scoring.lower_is_better:
            declared.add(True)
        elif metric in series.scoring.higher_is_better or (
            metric in _MAXIMIZED_METRICS and not is_custom
        ):
            declared.add(False)
    if len(declared) > 1:
        raise InputError(
            f"The runs declare opposite directions for {metric}. Report on each apart."
        )
    return next(iter(declared), None)


def ranked_by(runs: Sequence[Run], metric: str | None, direction: str | None = None) -> list[Run]:
    """The runs with `metric`, such as `auc`, as their main metric.

    `direction`, `minimize` or `maximize`, is required for a metric that declared none.
    """
    if metric is None:
        if direction is not None:
            raise InputError("--direction needs --metric. Add that, or leave it out.")
        return list(runs)
    everything = list_series(runs)
    known, main = metric_names(everything), metric
    if main not in known:
        main = metric.lower().removeprefix("test_")
    if main not in known:
        raise InputError(f"No run has the metric {metric!r}. {suggest(main, known)}")
    declared = _get_declared_direction(everything, main)
    minimized = (main,) * resolve_direction(main, declared, direction, "--direction {}")

    def rank_record(record: Record) -> Record:
        lower_is_better = tuple(dict.fromkeys([*record.scoring.lower_is_better, *minimized]))
        scoring = record.scoring._replace(main=main, lower_is_better=lower_is_better)
        return replace(record, scoring=scoring)

    return [replace(run, records=list(map(rank_record, run.records))) for run in runs]


def metric_names(everything: Sequence[Series]) -> list[str]:
    """The test metrics that any of them has a value of, without `test_`."""
    found = {
        name.removeprefix("test_")
        for series in everything
        for record in series.records
        for name, values in record.history.items()
        if name.startswith("test_") and values.ndim == 1 and np.isfinite(values).any()
    }
    return sorted(found, key=lambda name: (name == "loss", name))


def differing_settings(runs: Sequence[Run]) -> list[str]:
    """The keys of config.toml on which the runs disagree."""
    keys = dict.fromkeys(key for run in runs for key in run.config if key not in _NOT_SETTINGS)
    return [k for k in keys if any(_setting(run, k) != _setting(runs[0], k) for run in runs)]


def setting_text(value: Any) -> str:
    """A value of config.toml as it would be typed on the command line."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {setting_text(item)}" for key, item in value.items())
    if isinstance(value, list):
        return " ".join(map(setting_text, value)) or "none"
    return "default" if value is None else str(value)


def run_names(runs: Sequence[Run]) -> list[str]:
    """A short, distinct name for each run: what sets it apart, or else its folder."""
    keys = differing_settings(runs)
    candidates = [
        [run.folder.resolve().name for run in runs],
        [str(run.folder) for run in runs],
    ]
    if 0 < len(keys) <= _MOST_SETTINGS_IN_A_NAME:
        settings = [[f"{key}={setting_text(_setting(run, key))}" for key in keys] for run in runs]
        candidates.insert(0, [", ".join(parts) for parts in settings])
    names = next((names for names in candidates if len(set(names)) == len(runs)), candidates[-1])
    mixed = len(set(map(scored_on, runs))) > 1
    return [
        name + ", validation" * (mixed and scored_on(run) != "test" and "validation=" not in name)
        for run, name in zip(runs, names, strict=True)
    ]


def list_series(runs: Sequence[Run]) -> list[Series]:
    """Every algorithm of every run that has begun."""
    return [
        Series(
            label_of(algorithm) + f" ({name})" * (len(runs) > 1),
            algorithm,
            run,
            [record for record in run.records if record.algorithm == algorithm],
        )
        for run, name in zip(runs, run_names(runs), strict=True)
        for algorithm in run.algorithms
    ]


def series_of(source: Runs) -> list[Series]:
    """The series of runs, folders or histories. A list of series stays as it is."""
    chosen = isinstance(source, list) and source and isinstance(source[0], Series)
    return list(source) if chosen else list_series(read_runs(source))  # type: ignore[arg-type]


def further_numbers(everything: Sequence[Series]) -> list[str]:
    """The names in any record's `further` that have one value a round."""
    records = (record for series in everything for record in series.records)
    return sorted({name for r in records for name, x in r.further.items() if x.ndim == 1})


def same_data(first: Run, second: Run) -> bool:
    """Whether the examples and data settings agree, and each shared seed dealt the same labels."""
    seeds = first.label_counts.keys() & second.label_counts.keys()
    sources = [run.summary.get("data_fingerprint") for run in (first, second)]
    if not all(sources):  # format 1 has only the path
        sources = [_setting(run, "dataset") for run in (first, second)]
    return (
        sources[0] == sources[1]
        and all(_setting(first, k) == _setting(second, k) for k in DATA_SETTINGS if k != "dataset")
        and first.class_names == second.class_names
        and all(np.array_equal(first.label_counts[s], second.label_counts[s]) for s in seeds)
    )


def by_data(everything: Sequence[Series]) -> list[list[Series]]:
    """The series, in groups within which a seed means the same federation."""
    groups: list[tuple[list[Run], dict[tuple, Run]]] = []  # and one run for each set of seeds
    for run in dict.fromkeys(series.run for series in everything):
        home = next((g for g in groups if all(same_data(run, one) for one in g[1].values())), None)
        if home is None:
            groups.append(home := ([], {}))
        home[0].append(run)
        home[1][tuple(run.label_counts)] = run
    return [[series for series in everything if series.run in runs] for runs, _ in groups]


def compare(runs: Sequence[Run], baseline: str | None = None) -> list[Comparison]:
    """Every series' score, and its difference from a baseline that saw the same data.

    `baseline` is an algorithm or a label, and by default a tuned run's rival. A series is paired
    with the baseline of its own run if that has one, and otherwise with the first on the same data.
    """

    def names(series: Series) -> tuple[str, ...]:
        return series.algorithm, series.label, label_of(series.algorithm)

    everything = list_series(runs)
    if baseline is not None and not any(baseline in names(series) for series in everything):
        known = ", ".join(series.label for series in everything)
        raise InputError(f"The baseline {baseline!r} is not among the results: {known}.")
    against: dict[Series, Series | None] = {}
    for members in by_data(everything):
        algorithms, rival = [s.algorithm for s in members], members[0].run.tuning.get("rival")
        name = baseline or (
            rival if rival in algorithms else statistics.default_baseline(algorithms)
        )
        baselines = [series for series in members if name in names(series)]
        for series in members:
            own = [other for other in baselines if other.run is series.run and other is not series]
            paired = baselines and series is not baselines[0]
            against[series] = (own or baselines)[0] if paired else None
    count = sum(other is not None for other in against.values())
    return [
        Comparison(
            series,
            statistics.mean_score(series.records),
            other,
            intervals.difference(series.records, other.records, count) if other else None,
        )
        for series, other in against.items()
    ]


def count_comparisons(rows: Sequence[Comparison]) -> int:
    """The number that the intervals of these rows are corrected for."""
    return max(sum(row.against is not None for row in rows), 1)
