"""Take the accelerator configurations through one round on a few random images of their shape.

This shows that they run and stay finite, and nothing about their accuracy. Any flags are passed to
`fedfusion run`, as in `python -m experiments.check_configs --algorithm fedfusion`.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from fedfusion_jax.cli import main as fedfusion
from fedfusion_jax.results.reader import read_runs

CONFIGS = Path(__file__).parent / "configs"
SHAPES = {"mnist": (28, 28, 1), "fashion-mnist": (28, 28, 1), "cifar10": (32, 32, 3)}
TINY = (
    "--partition iid --clients 2 --examples-per-client 4 --rounds 1 --local-epochs 1 "
    "--batch-size 4 --devices 1"
)


def check(name: str, flags: list[str]) -> None:
    x = np.random.default_rng(0).integers(256, size=(12, *SHAPES[name]), dtype=np.uint8)
    y = np.arange(12) % 2
    with tempfile.TemporaryDirectory() as folder:
        data, out = f"{folder}/tiny.npz", f"{folder}/run"
        np.savez(data, x=x[:8], y=y[:8], x_test=x[8:], y_test=y[8:])
        config = str(CONFIGS / f"authors-{name}.toml")
        if status := fedfusion(
            ["run", config, "--dataset", data, "--out", out, *TINY.split(), *flags]
        ):
            sys.exit(status)
        for run in read_runs(out):
            for record in run.records:
                case = f"{name}, {run.config['model']}, {record.algorithm}"
                if record.diverged_round or record.count("dropped") or record.count("fallback"):
                    sys.exit(f"{case}: not finite")
                print(f"{case}: finite", flush=True)


if __name__ == "__main__":
    for config_name in SHAPES:
        check(config_name, sys.argv[1:])
