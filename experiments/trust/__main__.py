"""Run the trials of some tables that have no result yet, and print the tables."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock
from tabulate import tabulate

from experiments.trust import adult
from experiments.trust.plan import NOT_PRIVATE, TABLES, Trial
from fedfusion_jax.engine.cache import use_compilation_cache
from fedfusion_jax.engine.runner import Execution, run
from fedfusion_jax.results.reader import read_run

RESULTS = Path(__file__).parent.parent / "results" / "trust.csv"
KEY = ["table", "algorithm", "condition"]
FIGURES = ["accuracy", "bytes_up", "epsilon", "noise", "attackers_weight"]
SCORED = 5


def read_results() -> pd.DataFrame:
    if not RESULTS.exists():
        return pd.DataFrame(columns=[*KEY, "seed", *FIGURES])
    return pd.read_csv(RESULTS).fillna({"condition": ""})


def settings_of(trial: Trial, arguments: argparse.Namespace) -> dict[str, Any]:
    """The trial's settings. One that names an `encoding` is on Adult."""
    settings = {"algorithm": [trial.algorithm], **trial.common, **trial.varied}
    if (encoding := settings.pop("encoding", None)) is None:
        return settings | {"dataset": arguments.dataset}
    if arguments.adult is None:
        raise SystemExit("Give --adult, the folder of adult.data and adult.test.")
    settings |= adult.write_tables(arguments.adult, arguments.runs / "adult-data")
    if encoding != "public":
        del settings["public_data"]
    if encoding == "fitted":  # capital_gain is top-coded
        settings["missing_values"] = ["99999"]
    if (trial.algorithm, encoding) == (NOT_PRIVATE, "unfitted"):
        settings["algorithm"].append("dp-fedavg")  # beside which it gets the private encoding
    return settings


def carry_out(table: str, trial: Trial, settings: dict[str, Any], runs: Path) -> pd.DataFrame:
    """A row for each seed. A seed that diverged has no accuracy. A stopped trial goes on."""
    out = runs / table / re.sub(r"\W+", "-", f"{trial.algorithm} {trial.condition}".strip())
    run(settings, Execution(out, resume=(out / "config.toml").exists()))
    rows = []
    for record in (r for r in read_run(out).records if r.algorithm == trial.algorithm):
        found = {name: np.asarray(record.history.get(name, [np.nan]), float) for name in FIGURES}
        accuracy = 100 * record.evaluations()[1][-SCORED:].mean()
        figures = (
            np.nan if record.diverged_round else accuracy,
            found["bytes_up"].sum(),
            found["epsilon"][-1],
            found["noise"][-1],
            found["attackers_weight"].mean(),
        )
        rows.append((table, trial.algorithm, trial.condition, record.seed, *figures))
    return pd.DataFrame(rows, columns=[*KEY, "seed", *FIGURES])


def rendered(rows: pd.DataFrame) -> str:
    """Means over the seeds, and the standard deviation of the accuracy."""
    groups = rows.groupby(["condition", "algorithm"], sort=False)
    table = groups[FIGURES].mean().dropna(axis=1, how="all")
    table.insert(1, "±", groups["accuracy"].std())
    table["diverged"] = groups.size() - groups["accuracy"].count()
    return tabulate(table.reset_index(), "keys", "pipe", floatfmt=".4g", showindex=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.trust", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--dataset", default="fashion_mnist", help="or a folder of its IDX files")
    parser.add_argument("--adult", type=Path, help="the folder of adult.data and adult.test")
    parser.add_argument("--only", default="", help="a pattern for 'ALGORITHM CONDITION'")
    parser.add_argument("--runs", type=Path, default=Path("runs/trust"), help="for the run folders")
    arguments = parser.parse_args()
    use_compilation_cache()
    for table in arguments.tables:
        for trial in TABLES[table]:
            done = (read_results()[KEY] == [table, trial.algorithm, trial.condition]).all(axis=1)
            if done.any() or not re.search(arguments.only, f"{trial.algorithm} {trial.condition}"):
                continue
            rows = carry_out(table, trial, settings_of(trial, arguments), arguments.runs)
            with FileLock(RESULTS.with_suffix(".lock")):
                first = not RESULTS.exists()
                rows.to_csv(RESULTS, mode="a", header=first, index=False, float_format="%.6g")
        if len(rows := read_results().query("table == @table")):
            print(f"{table}\n\n{rendered(rows)}\n")


if __name__ == "__main__":
    main()
