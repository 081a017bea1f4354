"""scikit-learn's 1,797 handwritten digits."""

from importlib.metadata import distribution

import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.study import Study


def load_digits(study: Study) -> Dataset:
    """8×8 images with values from 0 to 1."""
    # Importing scikit-learn takes a second or more; reading its file takes milliseconds.
    file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    table = np.loadtxt(str(file), delimiter=",")
    return build(study, table[:, :-1].reshape(-1, 8, 8, 1) / 16, table[:, -1])
