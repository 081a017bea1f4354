"""The folds of a cross-validation as one run, in which every example was tested once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedfusion_jax.results import layout, statistics
from fedfusion_jax.results.influence import Influence
from fedfusion_jax.results.records import Record, Run


def join_folds(runs: Sequence[Run]) -> list[Run]:
    """`runs`, with those in one folder that differ only in their `fold` joined."""
    alike: dict[Any, list[Run]] = {}
    for run in runs:
        settings = {key: value for key, value in run.config.items() if key != "fold"}
        key = (run.folder.resolve().parent, repr(settings)) if "fold" in run.config else run
        alike.setdefault(key, []).append(run)
    return [_joined(own, len(alike) == 1) if own[1:] else own[0] for own in alike.values()]


def _joined(folds: Sequence[Run], alone: bool) -> Run:
    folds = sorted(folds, key=lambda run: run.config["fold"])
    first, by_key = folds[0], [{(r.algorithm, r.seed): r for r in run.records} for run in folds]
    seen = ~np.isin(first.client_names, first.unseen_clients)
    sizes = np.array([run.summary.get("test_examples", 1) for run in folds])
    shares = sizes / sizes.sum()
    records = [
        _record([own[key] for own in by_key], shares, seen)
        for key in by_key[0]
        if all(key in own and own[key].rounds for own in by_key)
    ]
    summaries = [run.summary for run in folds]
    summary = first.summary | {
        kind: list(dict.fromkeys(text for own in summaries for text in own.get(kind, ())))
        for kind in ("notes", "warnings")
    }
    summary["privacy"] = [entry for own in summaries for entry in own.get("privacy", ())]
    summary["guessing"] = {
        name: shares @ np.array([own["guessing"].get(name) for own in summaries], float)
        for name in first.summary.get("guessing", ())
    }
    if len(folds) < first.config["folds"]:
        summary["warnings"].append(f"Only {len(folds)} of {first.config['folds']} folds are here.")
    config = {key: value for key, value in first.config.items() if key != "fold"}
    folder = first.folder.parent if alone else first.folder
    return replace(first, folder=folder, config=config, summary=summary, records=records)


def _record(folds: Sequence[Record], shares: np.ndarray, seen: np.ndarray) -> Record:
    """The folds' mean scores, weighted by their test examples. The rest is the first fold's."""
    if lost := next((record for record in folds if record.diverged_round), None):
        return lost
    rounds = min(record.rounds for record in folds)
    history = {name: values[:rounds] for name, values in folds[0].history.items()}
    for name in history:
        if layout.is_metric(name) or name in ("train_loss", "class_accuracy"):
            stacked = np.stack([record.history[name][:rounds] for record in folds])
            history[name] = _mean(stacked, shares.reshape(-1, *[1] * (stacked.ndim - 1)))
    history["evaluated"] = np.all([record.history["evaluated"][:rounds] for record in folds], 0)
    sizes = np.array([record.by_client["test_examples"] for record in folds])
    by_client = {
        name: _mean(np.array([record.by_client[name] for record in folds]), sizes)
        for name in folds[0].by_client
        if all(name in record.by_client for record in folds)
    }
    by_client["test_examples"] = np.where(seen, sizes.sum(0), sizes[0])
    whole = replace(folds[0], history=history, by_client=by_client, influence=None)
    if any(record.rounds > rounds for record in folds):
        return whole
    return replace(whole, influence=_influence(whole, folds, shares))


def _influence(whole: Record, folds: Sequence[Record], shares: np.ndarray) -> Influence | None:
    """Each example's influence within its fold, plus its part of that fold's gap from the mean."""
    parts, groups = [], 0
    for number, (record, share) in enumerate(zip(folds, shares, strict=True)):
        own, score, mean = record.influence, statistics.score(record), statistics.score(whole)
        if own is None or score is None or mean is None:
            return None
        size, total, gap = (
            np.append(x, 1)[own.client]  # the last is for the examples that nobody holds
            for x in (
                record.by_client["test_examples"],
                whole.by_client["test_examples"],
                np.nan_to_num(record.by_client[record.metric] - whole.by_client[record.metric]),
            )
        )
        overall = share * (own.overall + (score - mean) / len(own.overall))
        fold = np.full(len(overall), number)
        parts.append(
            (overall, (size * own.own + gap) / total, own.client, own.group + groups, fold)
        )
        groups += own.group.max() + 1
    return Influence._make([*map(np.concatenate, zip(*parts, strict=True)), whole.scoring.main])


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The weighted mean over the first axis, of the values that are not NaN."""
    weights = np.where(np.isnan(values), 0, weights)
    with np.errstate(invalid="ignore"):
        return np.nansum(values * weights, 0) / weights.sum(0)
