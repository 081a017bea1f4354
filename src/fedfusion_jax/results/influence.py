"""How much each test example moves a score, from which the score's sampling error follows."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedfusion_jax.files import atomic_write
from fedfusion_jax.results.sheets import damaged


class Influence(NamedTuple):
    """Arrays over the test examples, but for those of unseen clients, in the latest test."""

    overall: np.ndarray  # on the score
    own: np.ndarray  # on the score of the example's client
    client: np.ndarray  # the number of clients if nobody holds it
    group: np.ndarray  # examples with one value are not independent
    fold: np.ndarray
    metric: str


def influence(metric: str, values: np.ndarray, y: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Each example's influence on the score of its set: the first-order change that it makes.

    `metric` is a task's main one, and `values` are what its `measure` gave for the targets `y`.
    The influences of a set sum to 0, and the sum of their squares is its score's variance.
    """
    values = np.asarray(values, float).reshape(len(y), -1)
    weights = (y != 0).sum(1, keepdims=True) if metric == "perplexity" else np.ones((len(y), 1))

    def total(x: np.ndarray) -> np.ndarray:
        return np.column_stack([np.bincount(sets, column) for column in x.T])[sets]

    with np.errstate(all="ignore"):
        if metric == "auc":  # DeLong's: the share of the other side that an example outranks
            positive = y > 0
            ranks = pd.DataFrame(values).groupby(sets).rank().to_numpy()
            for side in (positive, ~positive):
                within = pd.DataFrame(np.where(side, values, np.nan)).groupby(sets).rank()
                ranks = ranks - within.fillna(0).to_numpy()
            positives, negatives = total(positive), total(~positive)
            placed = np.where(positive, ranks / negatives, 1 - ranks / positives)
            auc = total(positive * placed) / positives
            each = np.nan_to_num((placed - auc) / np.where(positive, positives, negatives))
            return np.nan_to_num(each.sum(1) / (positives * negatives > 0).sum(1))
        mean = total(weights * values) / total(weights)
        slope = {"rmse": 0.5 / np.sqrt(mean), "perplexity": np.exp(mean)}.get(metric, 1)
        return np.nan_to_num(slope * weights * (values - mean) / total(weights)).mean(1)


def write_influences(path: Path, found: Mapping[str, Influence]) -> None:
    """Write the influences of a run's records, by a key for each."""
    columns = zip(Influence._fields, zip(*found.values(), strict=True), strict=True)
    arrays = {"key": np.array(list(found))} | {name: np.array(x) for name, x in columns}
    with atomic_write(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read_influences(path: Path) -> dict[str, Influence]:
    """What `write_influences` wrote, or nothing if there is no such file."""
    if not path.exists():
        return {}
    try:
        with path.open("rb") as raw, np.load(raw, allow_pickle=False) as file:
            *columns, metrics = (file[name] for name in Influence._fields)
            rows = zip(*columns, metrics.tolist(), strict=True)
            return dict(zip(file["key"].tolist(), map(Influence._make, rows), strict=True))
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error):
        raise damaged(path, "it is not the archive that the run wrote") from None
