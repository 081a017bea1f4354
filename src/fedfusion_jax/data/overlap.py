"""Test examples that are copies of training examples."""

import math

import numpy as np

from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.splits import row_hashes
from fedfusion_jax.errors import warn

_TOLERATED = 0.01  # published data sets hold a few copies
_TOLERATED_AMONG_REPEATS = 0.1


def check_overlap(data: Dataset) -> Dataset:
    """Warn of more copies than chance explains, and return `data`.

    Where few different rows are possible, a fresh row equals a training row about as often as one
    training row equals another. Only what exceeds that rate counts.
    """
    hashes = row_hashes([data.x])
    distinct, first, counts = np.unique(hashes, return_index=True, return_counts=True)
    copied = np.isin(row_hashes([data.x_test]), distinct)
    copies, tested = int(copied.sum()), len(copied)
    chance = counts[counts > 1].sum() / len(data.x)
    expected = chance * tested + 3 * math.sqrt(chance * (1 - chance) * tested)
    varied = _are_varied(data.x[first[:200]])
    if not varied:  # a small sample understates the rate
        expected += 2 + 3 * tested / len(data.x)
    found = f"{copies} of {tested} test examples are exact copies of training examples"
    if copies > expected + _TOLERATED * tested:
        warn(
            f"{found}, the first at index {copied.argmax()}, so test scores will be too good. "
            "Remove them from one of the two sets."
        )
    elif copies > _TOLERATED_AMONG_REPEATS * tested and varied:
        warn(
            f"{found}, because the data repeats its examples, so test scores will be too good. "
            "Remove the duplicates, and oversample only the training set."
        )
    return data


def _are_varied(rows: np.ndarray) -> bool:
    """Whether these different rows hold measurements, which do not repeat by chance."""
    if rows.dtype == np.int32 or len(rows) < 30:  # sentences repeat
        return False
    columns = np.sort(rows.reshape(len(rows), -1), axis=0)
    values = 1 + (columns[1:] != columns[:-1]).sum(0)
    return bool((values > max(20, len(rows) / 3)).sum() >= 3)
