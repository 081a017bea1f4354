"""Deal scikit-learn's handwritten digits to unbalanced groups of clients, as one file each."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EXAMPLES_PER_CLIENT = 96


def write_shards(folder: Path, groups: Sequence[int], seed: int) -> tuple[list[Path], Path]:
    """Give each group its own random classes. Returns the clients' files and the test set's."""
    x, y = load_digits(return_X_y=True)
    x, y = (x / 16).astype(np.float32), y.astype(np.int64)
    train, test = train_test_split(np.arange(len(y)), test_size=0.25, stratify=y, random_state=seed)
    rng = np.random.default_rng(seed)

    def write(name: str, rows: np.ndarray) -> Path:
        np.savez(folder / name, x=x[rows], y=y[rows])
        return folder / name

    shards = []
    class_sets = np.array_split(rng.permutation(10), len(groups))
    for clients, classes in zip(groups, class_sets, strict=True):
        pool = rng.permutation(train[np.isin(y[train], classes)])
        shards += [rows[:EXAMPLES_PER_CLIENT] for rows in np.array_split(pool, clients)]
    files = [write(f"client{number}.npz", rows) for number, rows in enumerate(shards)]
    return files, write("test.npz", test)
