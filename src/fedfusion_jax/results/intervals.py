"""Intervals that cover the sampling of the test examples as well as the seeds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedfusion_jax.results import statistics
from fedfusion_jax.results.records import Record
from fedfusion_jax.results.statistics import Estimate


def score(records: Sequence[Record], client: int | None = None) -> Estimate | None:
    """The main metric over the seeds, with its 95% interval; or that of one `client`.

    It is None if any seed diverged.
    """
    if statistics.count_diverged(records):
        return None
    found = _estimate([(record,) for record in records], client, 1)
    metric = next((record.scoring.main for record in records), None)
    if found and found.interval and metric in ("accuracy", "auc"):
        return replace(found, interval=(max(found.interval[0], 0), min(found.interval[1], 1)))
    return found


def difference(
    records: Sequence[Record],
    baseline: Sequence[Record],
    comparisons: int = 1,
    client: int | None = None,
) -> Estimate | None:
    """The main metric minus the baseline's, paired by seed and by test example.

    The intervals of so many `comparisons` hold together with a chance of 95% (Bonferroni). The
    result is None if any seed of either algorithm diverged.
    """
    if statistics.count_diverged([*records, *baseline]):
        return None
    return _estimate(statistics.pairs(records, baseline), client, comparisons)


def _estimate(
    seeds: Sequence[Sequence[Record]], client: int | None, comparisons: int
) -> Estimate | None:
    """Each of `seeds` is one record, or a record and the one to subtract from it."""

    def value(record: Record) -> float:
        if client is None:
            return np.nan if (found := statistics.score(record)) is None else found
        return (
            record.by_client[record.metric][client] if record.metric in record.by_client else np.nan
        )

    values = [float(np.subtract.reduce([value(record) for record in own])) for own in seeds]
    seeds = [own for own, x in zip(seeds, values, strict=True) if np.isfinite(x)]
    tail = 0.025 / comparisons
    found = statistics.estimate([x for x in values if np.isfinite(x)], tail)
    if found is None or (margin := _margin_of_examples(seeds, client, tail)) is None:
        return found
    if not np.isfinite(margin):
        return replace(found, interval=None, covers=())
    # Each part keeps its own quantile, which holds whichever of them is the larger (Banerjee).
    margin = float(np.hypot(margin, found.interval[1] - found.mean if found.interval else 0))
    interval = found.mean - margin, found.mean + margin
    return replace(found, interval=interval, covers=(*found.covers, "examples"))


def _margin_of_examples(
    seeds: Sequence[Sequence[Record]], client: int | None, tail: float
) -> float | None:
    """The test examples' part of the margin; None if it is not known, and infinite for too few."""
    moves, held = [], []
    for records in seeds:
        parts = [
            r.influence for r in records if r.influence and r.influence.metric == r.scoring.main
        ]
        if len(parts) < len(records):
            return None
        held.append(parts[0].client >= 0 if client is None else parts[0].client == client)
        each = [part.overall if client is None else part.own for part in parts]
        moves.append(np.subtract.reduce(each) * held[-1])
    counted, first = np.any(held, axis=0), parts[0]
    table, folds = np.array(moves, float)[:, counted], len(np.unique(first.fold))
    if (groups := len(np.unique(first.group[counted]))) < 2:
        return np.inf
    variance = _shared_variance(table, first.group[counted])
    if folds > 1:
        # The folds share training examples, so their errors do not average out as independent
        # ones would. This factor is that of Nadeau and Bengio (2003).
        variance = max(variance, _shared_variance(table, first.fold[counted]))
        variance *= 1 + folds / (folds - 1)
    if first.metric in ("accuracy", "auc"):  # a few examples may all agree by chance
        variance += 2 / groups**2
    return statistics.quantile(groups - 1, tail) * float(np.sqrt(variance))


def _shared_variance(moves: np.ndarray, groups: np.ndarray) -> float:
    """The variance that `groups` of examples give to all seeds alike; `moves` is (seeds, examples).

    What an example does to one seed alone is in the spread over the seeds already.
    """
    codes = np.unique(groups, return_inverse=True)[1]
    sums = np.array([np.bincount(codes, own) for own in moves])
    (seeds, count), squares = sums.shape, float(np.square(sums).sum())
    if seeds > 1:
        squares = float(np.square(sums.sum(0)).sum() - squares) / (seeds * (seeds - 1))
    return max(squares, 0) * count / max(count - 1, 1)
