"""What `fedfusion tune` saves, and what it gives up, in the standard setting.

    python -m experiments.tuning FASHION_MNIST [--clients-per-round 50]

It times 32 trials of each of three algorithms, with the test of their winners and the report,
against `fedfusion run` on the same 96 choices. It then compares each winner with the best of a full
grid, on the same held-out examples and seed. Nothing comes from a compilation cache.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import tomli_w

STANDARD = {"partition": "mixture:0.1", "clients": 50, "examples_per_client": 300}
HELD_OUT = {"validation": 4000, "seeds": [1000]}
RATES = [0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16]
GRIDS = {
    "fedavg": {"lr": RATES},
    "fedprox": {"lr": RATES, "mu": [0.001, 0.01, 0.1]},
    "fedadam": {"lr": RATES, "server_lr": [0.002, 0.0045, 0.01, 0.022, 0.05]},
}


def fedfusion(command: str, settings: dict[str, Any], out: Path, *flags: str) -> pd.Series:
    """The seconds that the command took, by the clock and of the CPU."""
    (file := out.with_suffix(".toml")).write_text(tomli_w.dumps(settings))
    words = [sys.executable, "-m", "fedfusion_jax", command, file, "--out", out, "--no-cache"]
    words += flags
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def now() -> pd.Series:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return pd.Series({"clock": time.monotonic(), "CPU": usage.ru_utime + usage.ru_stime})

    began = now()
    status = subprocess.run(words, env=environment, stdout=subprocess.DEVNULL).returncode
    if status not in (0, 3):  # 3 says that some choice diverged
        sys.exit(status)
    return now() - began


def spec(name: str, values: dict[str, Any]) -> str:
    return f"{name}:" + ",".join(f"{option}={value}" for option, value in values.items())


def grid_scores(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Each point's score on the held-out examples. It is not timed, so it resumes."""
    grid = [
        spec(name, dict(zip(axes, values, strict=True)))
        for name, axes in GRIDS.items()
        for values in itertools.product(*axes.values())
    ]
    settings = {**settings, **HELD_OUT, "algorithm": grid, "eval_from": 36}
    fedfusion("run", settings, folder / "grid", "--resume")
    return json.loads((folder / "grid" / "summary.json").read_text())["scores"]


def compare(settings: dict[str, Any], folder: Path) -> None:
    scores = grid_scores(settings, folder)
    study = {**settings, "algorithm": list(GRIDS), "tune": {"trials": 32, **HELD_OUT}}
    tuning = fedfusion("tune", study, folder / "study")
    trials = pd.read_csv(folder / "study" / "trials.csv").to_dict("records")
    same = [
        spec(row["algorithm"], {name: row[name] for name in GRIDS[row["algorithm"]]})
        + f",label=trial {number}"  # two trials may have the same values
        for number, row in enumerate(trials)
    ]
    running = fedfusion("run", {**settings, **HELD_OUT, "algorithm": same}, folder / "same")
    times = pd.DataFrame({"tune": tuning, "run": running, "ratio": tuning / running})
    print(times.round(2).to_string(), flush=True)

    winners = json.loads((folder / "study" / "tuning.json").read_text())["algorithms"]
    for name, won in winners.items():
        score, best = max((x["mean"] or 0, k) for k, x in scores.items() if k.startswith(name))
        print(
            f"{spec(name, won['winner'])} scores {won['score']:.2%}, and the grid's best, {best}, "
            f"{score:.2%}: {100 * (won['score'] - score):+.2f} points"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--clients-per-round", type=int, default=10)
    parser.add_argument("--out", type=Path, help="a folder that keeps the runs")
    given = parser.parse_args()
    settings = {"dataset": str(given.dataset.resolve()), **STANDARD}
    with tempfile.TemporaryDirectory() as scratch:
        (folder := given.out or Path(scratch)).mkdir(parents=True, exist_ok=True)
        compare(settings | {"clients_per_round": given.clients_per_round}, folder)


if __name__ == "__main__":
    main()
