"""FLamby's Fed-Heart-Disease baselines, from the four raw files of UCI Heart Disease.

python -m experiments.hospitals heart/
"""

import argparse
import sys
import tempfile

import jax
import pandas as pd
from flax import linen as nn

from fedfusion_jax.cli import main as fedfusion

RECIPE = (
    "--columns age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal target "
    "--label-column target --label-threshold 0 --ignore-columns slope ca thal --missing drop "
    "--categorical-columns cp restecg --test-fraction 0.34 --batch-size 4 "
    "--lr 0.001 --seeds 0 1 2 3 4"
)
RUNS = (
    "--algorithm local centralized --optimizer adam --rounds 1 --local-epochs 50",
    # FLamby takes 100 steps a round, and 3 epochs are 93 for a site of the mean size.
    "--algorithm fedavg fedfusion-personal --momentum 0 --rounds 15 --local-epochs 3",
)


def logistic() -> nn.Module:
    """FLamby's model: one logit, whose weights start as those of PyTorch's `Linear`."""
    return nn.Dense(1, kernel_init=jax.nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"))


def scores(folder: str, model: str, flags: str) -> pd.DataFrame:
    """A row for each algorithm, seed and hospital."""
    with tempfile.TemporaryDirectory() as out:
        arguments = ["run", "--dataset", folder, "--model", model, "--out", f"{out}/run"]
        if status := fedfusion([*arguments, *RECIPE.split(), *flags.split()]):
            sys.exit(status)
        return pd.read_csv(f"{out}/run/clients.csv")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--model", default=f"{__file__}:logistic")
    given = parser.parse_args()
    rows = pd.concat(scores(given.folder, given.model, flags) for flags in RUNS)
    by_hospital = rows.pivot_table(["test_accuracy", "test_auc"], "client", "algorithm")
    print(by_hospital.round(3).to_string())
    means = rows.groupby(["algorithm", "seed"])["test_accuracy"].mean()
    print(means.groupby("algorithm").agg(["mean", "std"]).round(4).to_string())


if __name__ == "__main__":
    main()
