"""The table of scores and paired differences, for the terminal, Markdown and LaTeX."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import notes
from fedfusion_jax.reporting.comparison import (
    Comparison,
    Series,
    by_data,
    compare,
    count_comparisons,
)
from fedfusion_jax.reporting.conclusion import best_series
from fedfusion_jax.reporting.details import guesses, starred
from fedfusion_jax.reporting.privacy import epsilon_cell, privacy_notes
from fedfusion_jax.reporting.rendering import Table
from fedfusion_jax.reporting.scales import NOTHING, Scale, bytes_text, digits, scale_of
from fedfusion_jax.results import statistics
from fedfusion_jax.results.reader import Runs, read_runs
from fedfusion_jax.results.records import Record, Run

BOLD = "Bold marks a federated method whose lead over every other holds by such an interval."


def closing_table(run: Runs) -> str:
    """Mean, spread and paired difference of each algorithm, for the terminal."""
    runs = read_runs(run)
    return _table(runs, compare(runs), target=None).text()


def markdown_table(runs: Runs, target: float | None = None, baseline: str | None = None) -> str:
    """`results_table` as Markdown."""
    return results_table(runs, target, baseline).markdown()


def latex_table(runs: Runs, target: float | None = None, baseline: str | None = None) -> str:
    """`results_table` as LaTeX."""
    return results_table(runs, target, baseline).latex()


def results_table(runs: Runs, target: float | None = None, baseline: str | None = None) -> Table:
    """Scores, paired differences with 95% intervals, and rounds to the main metric's `target`.

    The target defaults to the baseline's score, rounded down to a whole per cent or to two digits.
    """
    runs = read_runs(runs)
    rows = compare(runs, baseline)
    scale = scale_of([row.series for row in rows])
    if target is not None and scale.factor > 1 and not 0 < target <= 1:
        raise InputError(f"The target is an accuracy from 0 to 1, such as 0.8; got {target:g}.")
    return _table(runs, rows, _default_target(rows, scale) if target is None else target)


def _default_target(rows: Sequence[Comparison], scale: Scale) -> float | None:
    """A round number that every baseline's score is as good as."""
    scores = [scale.sign * row.score.mean for row in rows if row.against is None and row.score]
    if not scores:
        return None
    if scale.factor > 1:
        return max(math.floor(100 * min(scores) + 1e-6), 1) / 100
    step = 10 ** (math.floor(math.log10(abs(min(scores)) or 1)) - 1)
    return scale.sign * math.floor(min(scores) / step + 1e-6) * step


def _table(runs: Sequence[Run], rows: Sequence[Comparison], target: float | None) -> Table:
    everything, count = [row.series for row in rows], count_comparisons(rows)
    scale, baselines = scale_of(everything), {row.against: None for row in rows if row.against}
    columns = {
        "Algorithm": [starred(series) for series in everything],
        "Seeds": [_seeds(row) for row in rows],
        scale.title(): [_score(row, scale) for row in rows],
    }
    if target is None and set(columns["Seeds"]) == {"1"}:
        del columns["Seeds"]
    remarks = [notes.score_note(runs, scale)]
    if baselines:
        columns["Difference"] = [_difference(row, row.series in baselines, scale) for row in rows]
        if any(row.difference and row.difference.interval for row in rows):
            columns["95% interval"] = [_interval(row, scale) for row in rows]
        against = next(iter(baselines)).label
        if len(baselines) > 1:
            against = "the row under Against"
            numbers = {row.series: str(number) for number, row in enumerate(rows, start=1)}
            columns = {"Row": list(numbers.values())} | columns
            columns["Against"] = [numbers[row.against] if row.against else "" for row in rows]
        above = "points above" if scale.factor > 1 else f"{scale.word} minus that of"
        remarks.append(f"Difference: {above} {against}, paired by seed.")
        remarks += notes.interval_notes(rows, count, scale)
    further = {} if target is None else _target_columns(everything, scale, target)
    for heading, (column, note) in (further | _optional_columns(everything, scale)).items():
        columns[heading] = column
        remarks.append(f"{heading}: {note}.")
    cells = [list(row) for row in zip(*columns.values(), strict=True)]
    for label, scores in guesses(everything).items():
        own = {scale.title(): f"test_{scale.name}", "Clients' mean": f"client_{scale.name}_mean"}
        shown = {
            heading: scale.number(scores[name]) for heading, name in own.items() if name in scores
        }
        if scale.title() in shown:
            cells.append([(shown | {"Algorithm": label}).get(heading, "") for heading in columns])
    remarks += privacy_notes(everything)
    if personal := [series.label for series in everything if series.scoring.models == "own"]:
        remarks.append(f"{', '.join(personal)}: each example is scored by its client's own model.")
    if len(cells) > len(rows):
        remarks.append(notes.guessing_note(runs[0]))
    if len(cells) > len(rows) or not all(series.federated for series in everything):
        remarks.append("* A reference, not a federated method.")
    if len(by_data(everything)) > 1:
        remarks.append("The runs differ in their data; only runs on the same data are paired.")
    remarks += [note for row in rows for note in notes.incidents(row)] + notes.unstarted(runs)
    name, score = (list(columns).index(heading) for heading in ("Algorithm", scale.title()))
    bold = [(everything.index(series), score) for series in best_series(everything, count)]
    protocol = notes.protocol(runs) + f" {BOLD}" * bool(bold)
    return Table(list(columns), cells, remarks, name, bold, protocol)


def _target_columns(
    everything: Sequence[Series], scale: Scale, target: float
) -> dict[str, tuple[list[str], str]]:
    """The rounds to the target and, with a clock, the simulated seconds and the bytes too."""

    def column(cost: Callable[[Record, int], float], text: Callable[[float], str]) -> list[str]:
        cells = []
        for records in (series.records for series in everything):
            costs = [cost(r, at) for r in records if (at := statistics.rounds_to_target(r, target))]
            share = f" ({len(costs)} of {len(records)})" * (len(costs) < len(records))
            median = float(np.median(costs)) if costs else None
            cell = (
                "not reached" if median is None else text(median) + share if median > 0 else NOTHING
            )
            cells.append(cell)
        return cells

    def seconds(record: Record, round: int) -> float:
        return record.history["seconds"][round - 1] if "seconds" in record.history else np.nan

    def sent(record: Record, round: int) -> float:
        ways = (record.history.get(name, [np.nan]) for name in ("bytes_up", "bytes_down"))
        return sum(np.sum(way[:round], dtype=float) for way in ways)

    to, median = f"to {scale.factor * target:g}" + "%" * (scale.factor > 1), "median over the seeds"
    columns = {
        f"Rounds {to}": (column(lambda _, at: at, "{:g}".format), f"{median} that got there")
    }
    if any(series.timed for series in everything):
        columns[f"Seconds {to}"] = column(seconds, digits), f"simulated, likewise a {median}"
        columns[f"Bytes {to}"] = column(sent, bytes_text), "sent up and down together"
    return columns


def _optional_columns(
    everything: Sequence[Series], scale: Scale
) -> dict[str, tuple[list[str], str]]:
    """The cells and the note of each column that only some comparisons need."""

    def scores(metric: str) -> list[str]:
        return [scale.text(statistics.mean_score(series.records, metric)) for series in everything]

    personal = any(series.scoring.models != "global" for series in everything)
    costs = [statistics.cost(series.records, "bytes_up") for series in everything]
    sent = [count for count in costs if count]
    columns = {
        "Clients' mean": (
            scores(f"client_{scale.name}_mean") if personal else [],
            "every client alike, each with its own model if it has one",
        ),
        "Unseen": (
            scores(f"unseen_{scale.name}"),
            "on the held-out clients, which no other column has"
            + "; they start from the global model, which local never trains" * personal,
        ),
        "Sent up": (
            [*map(bytes_text, costs)] if sent and max(sent) > 1.2 * min(sent) else [],
            "by all clients, over all rounds",
        ),
        "ε": ([*map(epsilon_cell, everything)], "the privacy that each model has spent"),
    }
    return {heading: column for heading, column in columns.items() if set(column[0]) - {NOTHING}}


def _seeds(row: Comparison) -> str:
    records = row.series.records
    scored, begun = sum(statistics.score(record) is not None for record in records), len(records)
    return str(scored) if scored == begun else f"{scored} of {begun}"


def _score(row: Comparison, scale: Scale) -> str:
    diverged_count = statistics.count_diverged(row.series.records)
    if not diverged_count:
        return scale.text(row.score)
    seed_count = len(row.series.records)
    return (
        f"diverged in {diverged_count} of {seed_count}"
        if diverged_count < seed_count
        else "diverged"
    )


def _difference(row: Comparison, is_baseline: bool, scale: Scale) -> str:
    if row.difference:
        return scale.difference(row.difference.mean)
    return "baseline" if is_baseline and row.against is None else NOTHING


def _interval(row: Comparison, scale: Scale) -> str:
    return (row.difference and scale.interval(row.difference)) or (NOTHING if row.against else "")
