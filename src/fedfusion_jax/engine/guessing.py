"""Noticing a run that has learned nothing."""

import math
from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data import Dataset
from fedfusion_jax.results.records import Record

MARK = "ends hardly better than guessing"
_MARGIN = 0.05  # of the way from guessing to a perfect score


def _guessing(record: Record, dataset: Dataset) -> tuple[str, float, float, float]:
    """A metric, its final value, that of a model that ignores its input, and the least lead."""
    last = {name: values[-1] for name, values in record.history.items()}
    if dataset.task == "regression":
        return "r2", last["test_r2"], 0, _MARGIN / 5
    if dataset.task == "multilabel":
        return "auc", last["test_auc"], 0.5, _MARGIN / 2
    if dataset.task == "next-token":
        counts = np.unique(dataset.y_test[dataset.y_test > 0], return_counts=True)[1]
        shares = counts / counts.sum()
        unigram = math.exp(-shares @ np.log(shares))
        return "perplexity", last["test_perplexity"], unigram, -_MARGIN * (unigram - 1)
    recalls = last["class_accuracy"][np.isfinite(last["class_accuracy"])]
    chance = 1 / max(len(recalls), 1)
    error = math.sqrt(chance * (1 - chance) / len(dataset.y_test))
    return "accuracy", recalls.sum() * chance, chance, min(3 * error, _MARGIN * (1 - chance))


def warning(records: Sequence[Record], dataset: Dataset) -> str | None:
    """For one algorithm's finished records, if any ended at chance."""
    found = {}
    for record in (record for record in records if record.diverged_round is None):
        name, value, chance, lead = _guessing(record, dataset)
        values = np.array([value])
        if record.scoring.models == "both":  # the clients' own models may have learned
            own = record.by_client.get(f"test_{name}", values)
            values = np.append(values, np.nanmean(own) if np.isfinite(own).any() else value)
        if lead and ((values - chance) / lead <= 1).all():
            found[record.seed] = value
    if not found:
        return None
    seeds = "seed" + "s" * (len(found) > 1) + " " + ", ".join(map(str, list(found)[:10]))
    name = "mean accuracy over the classes" if name == "accuracy" else name
    noise = ", less noise" if "epsilon" in records[0].history else ""
    return (
        f"{records[0].algorithm} {MARK} under {seeds}{', ...' * (len(found) > 10)}: its {name} is "
        f"{np.mean(list(found.values())):.3g}, and guessing gives {chance:.3g}. Try more --rounds"
        f"{noise} or another --lr, and check that the labels belong to the examples."
    )
