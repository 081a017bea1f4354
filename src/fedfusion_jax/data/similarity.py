"""Detect examples that two data sets share, regardless of order, splits and rounding."""

import numpy as np
import scipy

from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.splits import row_hashes

_PROJECTION_WIDTH = 16
_CHUNK_VALUE_COUNT = 2**22
_MAX_QUERY_COUNT = 2000
_DISTANCE_RATIOS = 0.3, 0.1, 0.01, 0.001
_SIGNIFICANCE_LEVEL = 1e-6


def _hash_features(dataset: Dataset) -> np.ndarray:
    return np.concatenate([row_hashes([x]) for x in (dataset.x, dataset.x_test)])


def _project_features(dataset: Dataset) -> np.ndarray:
    """Return the distinct rows under a fixed random projection, which roughly keeps distances."""
    width = dataset.x[0].size
    matrix = np.random.default_rng(0).standard_normal((width, min(width, _PROJECTION_WIDTH)))
    chunk_size = max(1, _CHUNK_VALUE_COUNT // width)
    chunks = [
        x[start : start + chunk_size].reshape(-1, width) @ matrix
        for x in (dataset.x, dataset.x_test)
        for start in range(0, len(x), chunk_size)
    ]
    return np.unique(np.concatenate(chunks).astype(np.float32), axis=0)


def _has_near_copies(queries: np.ndarray, references: np.ndarray) -> bool:
    """Return whether more `queries` lie next to one of `references` than chance explains.

    For an independent row, the distance to its nearest reference is below `ratio` times the
    distance to the second nearest with a probability of about `ratio ** dimension`. The dimension
    is estimated from the same ratios among `references`, and halved as a margin.
    """
    if len(references) < 3:
        return False
    tree, rng = scipy.spatial.KDTree(references), np.random.default_rng(0)

    def compute_ratios(rows: np.ndarray, ranks: list[int]) -> np.ndarray:
        distances = tree.query(rng.permutation(rows)[:_MAX_QUERY_COUNT], ranks)[0]
        return distances[:, 0] / distances[:, 1]

    mean_log_ratio = np.log(compute_ratios(references, [2, 3])).mean()  # rank 1 is the row itself
    dimension = np.clip(-0.5 / min(mean_log_ratio, -1e-9), 1, _PROJECTION_WIDTH / 2)
    ratios = compute_ratios(queries, [1, 2])
    return any(
        scipy.stats.binom.sf((ratios < ratio).sum() - 1, len(ratios), ratio**dimension)
        < _SIGNIFICANCE_LEVEL
        for ratio in _DISTANCE_RATIOS
    )


def has_shared_examples(first: Dataset, second: Dataset) -> bool:
    """Compare the training and test features of two data sets that have the same encoding.

    Labels are ignored, since the same examples may be labelled for another task.

    Args:
      first: one data set.
      second: another, whose features have the same shape and dtype.

    Returns:
      Whether any row occurs in both, or one holds perturbed copies of the other's rows, as after
      rounding or lossy compression.
    """
    if np.isin(_hash_features(first), _hash_features(second)).any():
        return True
    return _has_near_copies(*sorted(map(_project_features, (first, second)), key=len))
