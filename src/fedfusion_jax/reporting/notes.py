"""What a table of results must say in words: how it was measured, and what went wrong."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedfusion_jax.reporting.comparison import Comparison, differing_settings, label_of, run_names
from fedfusion_jax.reporting.scales import Scale, scale_of
from fedfusion_jax.results import statistics
from fedfusion_jax.results.records import Run

_PROTOCOL = {
    "dataset": "data {}",
    "partition": "partition {}",
    "clients": "{} clients",
    "clients_per_round": "{} a round",
    "model": "model {}",
    "rounds": "{} rounds",
    "seconds": "{:g} simulated seconds",
    "profiles": "devices {}",
    "local_epochs": "{} local epochs",
    "batch_size": "batches of {}",
    "optimizer": "optimizer {}",
    "lr": "learning rate {:g}",
    "folds": "{}-fold cross-validation within clients",
}
_GUESSES = {
    "classification": "always the commonest class of the training examples",
    "multilabel": "the same labels for every example",
    "regression": "always the mean target of the training examples",
    "next-token": "each token as often as in the training examples",
}


def protocol(runs: Sequence[Run]) -> str:
    """The settings that the runs share, their seeds, and how they were tuned."""
    first, differing = runs[0], differing_settings(runs)
    shared = {k: v for k, v in first.config.items() if k not in differing}
    shared |= {k: Path(shared[k]).name for k in ("dataset", "model", "profiles") if k in shared}
    if any(run.tuning for run in runs):
        shared.pop("lr", None)
    if "seconds" in first.config:
        shared.pop("rounds", None)
    parts = [form.format(shared[key]) for key, form in _PROTOCOL.items() if key in shared]
    seeds = _seed_list(sorted({record.seed for run in runs for record in run.records}))
    text = f"Protocol: {', '.join([*parts, seeds])}."
    if first.tuning and all(run.tuning == first.tuning for run in runs):
        return f"{text} {budget(first)}"
    return text + " Some of the runs were tuned." * any(run.tuning for run in runs)


def budget(run: Run) -> str:
    """What each algorithm of a tuned run was given."""
    tuning = run.tuning
    text = (
        f"Each algorithm had {tuning['trials']} trials, scored by {tuning['metric']} on "
        f"{tuning['validation']:,} held-out training examples under {_seed_list(tuning['seeds'])}."
    )
    if untuned := tuning.get("untuned"):
        text += f" Not tuned: {', '.join(map(label_of, untuned))}."
    if rival := tuning.get("rival"):
        text += f" The rival with the best held-out score is {label_of(rival)}."
    return text


def score_note(runs: Sequence[Run], scale: Scale) -> str:
    """What a score is."""
    times = {record.until for run in runs for record in run.records}
    spans = [f"the last {statistics.SCORE_ROUNDS} evaluated rounds"] * (None in times)
    if ends := " or ".join(f"{time:g}" for time in sorted(filter(None, times))):
        spans.append(f"the last tenth of the first {ends} simulated seconds")
    return (
        f"{scale.title().removesuffix(' (%)')}: {scale.examples} {scale.word} over "
        f"{' or '.join(spans)}, mean ± standard deviation over seeds."
    ) + " Lower is better." * scale.lower_is_better


def guessing_note(run: Run) -> str:
    """What guessing is, for the run's task."""
    text = f"guessing: {_GUESSES[run.config.get('task', 'classification')]}"
    return text + ("." if "guessing" in run.summary else ", scored on those.")


def interval_notes(rows: Sequence[Comparison], comparisons: int, scale: Scale) -> list[str]:
    """What the intervals allow for, naming the rows if they differ in that."""
    examples = f"the sampling of the {scale.examples} examples"
    if any(
        "folds" in row.series.run.config and "fold" not in row.series.run.config for row in rows
    ):
        examples += " (with the folds' overlap)"
    meanings = {
        ("seeds", "examples"): f"covers the seeds and {examples}",
        ("seeds",): f"covers the seeds only, as the folder has no {scale.word} for each example",
        ("examples",): f"covers only {examples}, as there is one seed",
    }
    kinds: dict[tuple[str, ...], list[str]] = {}
    for row in rows:
        if row.difference and row.difference.interval:
            kinds.setdefault(row.difference.covers, []).append(row.series.label)
    corrected = f", and is corrected for {comparisons} comparisons (Bonferroni)" * (comparisons > 1)
    return [
        f"95% interval{f' of {names}' * (len(kinds) > 1)}: {meanings[covers]}{corrected}."
        for covers, labels in kinds.items()
        for names in [", ".join(labels)]
    ]


def incidents(row: Comparison) -> list[str]:
    """Whatever makes a row less than it seems."""
    records, scale = row.series.records, scale_of([row.series])
    events = [
        f"seed {record.seed} diverged in round {record.diverged_round} and has no score"
        for record in records
        if record.diverged_round is not None
    ]
    events += [
        f"seed {record.seed} has an infinite {scale.word}"
        for record in records
        if record.diverged_round is None and statistics.has_diverged(record)
    ]
    finite_scores = [scale.number(x) for x in map(statistics.score, records) if x is not None]
    if events and finite_scores:
        events.append(f"no mean is given, and the other seeds score {', '.join(finite_scores)}")
    unfinished: dict[str, list[int]] = {}
    for record in records:
        if done := row.series.run.unfinished(record):
            unfinished.setdefault(done, []).append(record.seed)
    events += [f"{_seed_list(seeds)} did only {done}" for done, seeds in unfinished.items()]
    pairs = row.difference.n if row.difference else 0
    if row.against and row.score and statistics.count_diverged(row.against.records):
        events.append(f"no difference is given, since {row.against.label} diverged")
    elif row.against and row.score and pairs < row.score.n:
        events.append(
            f"{pairs} of {row.score.n} seeds paired, since {row.against.label} "
            "has no score from the same seeds and rounds for the rest"
        )
    if dropped := sum(record.count("dropped") for record in records):
        events.append(f"{_counted(dropped, 'client update')} left out as not finite")
    timed = (record.history for record in records if "seconds" in record.history)
    if empty := sum(int(np.all(history["weights"] == 0, axis=1).sum()) for history in timed):
        events.append(f"{_counted(empty, 'round')} had no reply in time")
    if fallbacks := sum(record.count("fallback") for record in records):
        events.append(f"{_counted(fallbacks, 'round')} used FedAvg's weights after a failed fit")
    return [f"{row.series.label}: {'; '.join(events)}."] if events else []


def unstarted(runs: Sequence[Run]) -> list[str]:
    """A note for each algorithm with seeds that have not begun."""
    notes = []
    for run, name in zip(runs, run_names(runs), strict=True):
        begun = [(record.algorithm, record.seed) for record in run.records]
        for algorithm in run.config.get("algorithm", ()):
            if missing := [s for s in run.config.get("seeds", ()) if (algorithm, s) not in begun]:
                label = label_of(algorithm) + f" ({name})" * (len(runs) > 1)
                notes.append(f"{label}: {_seed_list(missing)} not started.")
    return notes


def _seed_list(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def _counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count > 1)}"
