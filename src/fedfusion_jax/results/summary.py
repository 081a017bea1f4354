"""The content of summary.json."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from fedfusion_jax.results import intervals, privacy, statistics
from fedfusion_jax.results.layout import FORMAT_VERSION
from fedfusion_jax.results.records import Record, Scoring


def summarise(records: Sequence[Record], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Scores and paired differences by algorithm, merged with `extra`, as strict JSON values."""
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(record.algorithm, []).append(record)
    baseline = statistics.default_baseline(list(groups)) if groups else None
    scoring = records[0].scoring if records else Scoring()
    summary = {
        "format_version": FORMAT_VERSION,
        "metric": scoring.main,
        "lower_is_better": scoring.main in scoring.lower_is_better,
        "baseline": baseline,
        "scores": {name: _scores(group) for name, group in groups.items()},
        "paired_differences": {
            name: _differences(group, groups[baseline])
            for name, group in groups.items()
            if baseline is not None and name != baseline
        },
        "costs": {name: _costs(group) for name, group in groups.items()},
        "warnings": [],
        "divergences": [
            {"algorithm": record.algorithm, "seed": record.seed, "round": record.diverged_round}
            for record in records
            if record.diverged_round is not None
        ],
    }
    text = json.dumps(summary | dict(extra), default=lambda value: np.asarray(value).tolist())
    return json.loads(text, parse_constant=lambda _: None)


def _scores(records: Sequence[Record]) -> dict[str, Any]:
    return _fields(intervals.score(records)) | {
        "by_seed": {str(record.seed): statistics.score(record) for record in records},
        "diverged_seeds": statistics.count_diverged(records),
        "rounds_by_seed": {str(record.seed): record.rounds for record in records},
        "federated": records[0].competes,
        "dropped_clients": sum(record.count("dropped") for record in records),
        "fallback_rounds": sum(record.count("fallback") for record in records),
    }


def _costs(records: Sequence[Record]) -> dict[str, Any]:
    costs = {cost: statistics.cost(records, cost) for cost in statistics.COSTS}
    return costs if costs["epsilon"] is None else costs | {"private": privacy.is_private(records)}


def _differences(records: Sequence[Record], baseline: Sequence[Record]) -> dict[str, Any]:
    by_seed = statistics.paired_differences(records, baseline)
    return _fields(intervals.difference(records, baseline)) | {
        "by_seed": {str(seed): value for seed, value in by_seed.items()}
    }


def _fields(estimate: statistics.Estimate | None) -> dict[str, Any]:
    return asdict(estimate or statistics.Estimate(0, np.nan, None, None))
