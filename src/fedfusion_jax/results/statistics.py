"""Scores, their spread over seeds, and paired differences."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedfusion_jax.results.layout import format_number
from fedfusion_jax.results.records import Record

SCORE_ROUNDS = 5
COSTS = ("bytes_up", "bytes_down", "epsilon")


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` seeds. One seed has no sample deviation."""

    n: int
    mean: float
    std: float | None
    interval: tuple[float, float] | None
    covers: tuple[str, ...] = ()  # what the interval allows for: `seeds`, test `examples` or both


def quantile(freedom: int, tail: float) -> float:
    """The value that Student's t exceeds with the chance `tail`."""
    from scipy.special import stdtrit  # far lighter to import than scipy.stats

    return float(stdtrit(freedom, 1 - tail))


def estimate(values: Sequence[float], tail: float = 0.025) -> Estimate | None:
    """The mean of one value per seed, with a t-interval; None if there are none."""
    n = len(values)
    if n < 2:
        return Estimate(1, float(values[0]), None, None) if n else None
    mean, std = float(np.mean(values)), float(np.std(values, ddof=1))
    margin = quantile(n - 1, tail) * std / math.sqrt(n)
    return Estimate(n, mean, std, (mean - margin, mean + margin), ("seeds",))


def at_equal_time(records: Sequence[Record], seconds: float | None) -> list[Record]:
    """The records of a run that the clock ends, to be scored at the last time that all reach."""
    if seconds is None:
        return list(records)
    timed = [r for r in records if r.rounds and "seconds" in r.history]
    until = min([seconds, *(r.history["seconds"][-1] for r in timed if not r.diverged_round)])
    return [replace(r, until=float(format_number(until))) if r in timed else r for r in records]


def _scored(record: Record, metric: str | None) -> np.ndarray:
    """The tests that a score is the mean of: the last five, or those in force at five times."""
    rounds, values = record.evaluations(metric)
    if record.until is None or not len(rounds):
        return values[-SCORE_ROUNDS:]
    times = record.until * (1 + 1e-6) * np.linspace(0.9, 1, SCORE_ROUNDS)
    latest = np.searchsorted(record.history["seconds"][rounds - 1], times, "right") - 1
    return values[latest[latest >= 0]]


def score(record: Record, metric: str | None = None) -> float | None:
    """The mean over the last five tests, of the main metric by default; None if there is none."""
    values = _scored(record, metric)
    if record.diverged_round is not None or not len(values) or not np.isfinite(values).all():
        return None
    # Rounded as in the CSV files, so that a record scores the same before and after writing.
    return float(np.mean([float(format_number(value)) for value in values.tolist()]))


def has_diverged(record: Record, metric: str | None = None) -> bool:
    """Return whether training diverged, or `metric` overflowed, as a perplexity can."""
    return record.diverged_round is not None or bool(np.isinf(_scored(record, metric)).any())


def count_diverged(records: Iterable[Record], metric: str | None = None) -> int:
    """Return the number of diverged seeds.

    With any, an algorithm has no mean and no paired difference. Those over its other seeds would
    omit its worst results.
    """
    return sum(has_diverged(record, metric) for record in records)


def mean_score(records: Sequence[Record], metric: str | None = None) -> Estimate | None:
    """The score over the seeds that have been evaluated; None if any seed diverged."""
    if count_diverged(records) or count_diverged(records, metric):
        return None
    scores = (score(record, metric) for record in records)
    return estimate([value for value in scores if value is not None])


def class_score(records: Sequence[Record], label: int) -> Estimate | None:
    """The score on one class; None without test examples of it, or if any seed diverged."""
    if count_diverged(records):
        return None
    scored = [record for record in records if score(record) is not None]
    values = [_scored(r, "class_accuracy")[:, label].mean() for r in scored]
    return estimate([float(value) for value in values if np.isfinite(value)])


def pairs(records: Iterable[Record], baseline: Iterable[Record]) -> list[tuple[Record, Record]]:
    """Each record with the baseline's of its seed, if both have scores from the same moment."""

    def key(record: Record) -> tuple[object, ...]:
        return record.seed, record.until or tuple(record.evaluations()[0][-SCORE_ROUNDS:])

    partners = {key(record): record for record in baseline if score(record) is not None}
    return [(r, partners[key(r)]) for r in records if key(r) in partners and score(r) is not None]


def paired_differences(records: Iterable[Record], baseline: Iterable[Record]) -> dict[int, float]:
    """Score minus the baseline's, by seed."""
    return {a.seed: (score(a) or 0) - (score(b) or 0) for a, b in pairs(records, baseline)}


def default_baseline(algorithms: Sequence[str]) -> str:
    """`fedavg`, even with a label or a rate of its own, or else the first of the algorithms."""
    plain = (name for name in algorithms if re.fullmatch(r"fedavg([:,](label|lr)=[^,]*)*", name))
    return "fedavg" if "fedavg" in algorithms else next(plain, algorithms[0])


def rounds_to_target(record: Record, target: float) -> int | None:
    """The first evaluated round in which the main metric is as good as `target`, if any."""
    rounds, values = record.evaluations()
    lead = (
        target - values
        if record.scoring.main in record.scoring.lower_is_better
        else values - target
    )
    reached = rounds[lead >= -1e-7 * max(abs(target), 1)]  # float32's 0.7 lies just below 0.7
    return int(reached[0]) if len(reached) else None


def cost(records: Iterable[Record], name: str) -> float | None:
    """The seeds' mean total of `bytes_up` or `bytes_down`, or their largest final `epsilon`.

    None if it was not reported in every round, or is infinite.
    """
    reported = [r.history[name].astype(float) for r in records if r.rounds and name in r.history]
    if not reported:
        return None
    ends = [values[-1] if name == "epsilon" else values.sum() for values in reported]
    total = np.max(ends) if name == "epsilon" else np.mean(ends)
    return float(total) if np.isfinite(total) else None
