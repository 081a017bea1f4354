"""Write the study's tables and figure: `python -m experiments.study [runs/study]`.

Each TOML file here begins with the command that runs it. The folder that is given holds their run
folders, whose figures replace those in experiments/results/study.csv. Files whose names agree up to
the first hyphen share a setting, and their algorithms are paired by seed.

A table stands between `<!-- study: MEASURE; COLUMNS; ROWS -->` and `<!-- end -->`. COLUMNS are
patterns, such as `standard/* cifar/groups`. ROWS are labels between commas, and by default all.
"""

import argparse
import fnmatch
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from posixpath import commonpath, dirname
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.metrics import adjusted_rand_score

from fedfusion_jax.results import intervals, statistics
from fedfusion_jax.results.reader import read_runs
from fedfusion_jax.results.records import Record
from fedfusion_jax.settings.specs import label

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "experiments" / "results" / "study.csv"
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
METHODS = ("fedfusion-auto", "fedfusion-personal", "FedFusion")
"""The first of these that a column has is the one whose lead is given."""
RIVAL, MISSING = "best rival", "not run"
TITLES = {
    "accuracy": "Whole test set",
    "clients": "Mean over clients",
    "adjusted": "Adjusted mean over clients",
    "trained": "Clients that trained",
    "untrained": "Clients that never trained",
    "calibration": "Calibration error",
    "megabytes": "Megabytes",
    "seconds": "Seconds to FedAvg's final accuracy",
    "lead": "Lead on the whole test set over",
    "clients lead": "Lead in the mean over clients over",
    "rand": "Adjusted Rand index",
    "winner": "Winner",
    "name": "Name",
}

Row = dict[str, Any]


def _figures(record: Record) -> dict[str, float | None]:
    """Per cent over the last five tests; `trained` and `untrained` are from the last alone."""
    own = record.by_client.get("test_accuracy", np.zeros(0))
    trained = np.isin(np.arange(len(own)), record.history["clients"])
    shares = {
        "accuracy": statistics.score(record),
        "clients": statistics.score(record, "client_accuracy_mean"),
        "adjusted": statistics.score(record, "client_adjusted_accuracy_mean"),
        "calibration": statistics.score(record, "test_calibration_error"),
        "trained": np.nanmean(own[trained]) if trained.any() else None,
        "untrained": np.nanmean(own[~trained]) if not trained.all() else None,
    }
    sent = sum(np.sum(record.history.get(name, 0)) for name in ("bytes_up", "bytes_down"))
    return {k: x and 100 * x for k, x in shares.items()} | {"megabytes": sent / 1e6}


def _rand_index(record: Record, sites: Sequence[str]) -> float:
    """The adjusted Rand index against the true domains, of the last ten rounds' components.

    Their numbers hold only between two fits of the VAE, so the last round, with a new one, is out.
    """
    clients = record.history["clients"][-11:-1].ravel()
    components = record.history["allocations"][-11:-1].argmax(2).ravel()
    return adjusted_rand_score(np.array(sites)[clients], components)


def _seconds(record: Record, goals: list[Record]) -> float | None:
    """When it first was as good as the final score of that one of `goals` which has its seed."""
    goal = next((statistics.score(other) for other in goals if other.seed == record.seed), None)
    reached = goal and statistics.rounds_to_target(record, goal)
    return float(record.history["seconds"][reached - 1]) if reached else None


def _spread(values: list[Any], digits: int = 1) -> str:
    found = statistics.estimate([value for value in values if value is not None])
    if found is None:
        return ""
    lost = f" ({found.n} of {len(values)} seeds)" if found.n < len(values) else ""
    spread = f" ± {found.std:.{digits}f}" if found.std is not None else ""
    return f"{found.mean:.{digits}f}{spread}{lost}"


def _lead(found: statistics.Estimate | None) -> str:
    if found is None or found.interval is None:
        return ""
    mean, low, high = 100 * np.array([found.mean, *found.interval])
    return f"{mean:+.1f} ({low:+.1f}, {high:+.1f})".replace("-", "−")


def _entries(folder: Path) -> Iterator[Row]:
    """A row for each point and algorithm of a finished run folder, with its records."""
    for run in read_runs([folder]):
        planned = len(run.config["algorithm"]) * len(run.config["seeds"])
        if len(run.records) < planned or any(map(run.unfinished, run.records)):
            continue
        rotated = run.config["partition"].startswith("rotate")
        tuned = run.tuning or {"algorithms": {}, "rivals": []}
        parts = folder.name.partition("-")[0], run.config["partition"].partition(":")[0]
        column = "/".join(filter(None, [*parts, run.config.get("attack")]))
        for spec in run.algorithms:
            records = [record for record in run.records if record.algorithm == spec]
            won = tuned["algorithms"].get(spec, {})
            held_out = won.get("scores", {}).get(run.folder.name, won.get("score"))
            placed = records if rotated and spec == METHODS[0] else []
            yield {
                "column": column,
                "label": label(spec),
                "name": label(spec),
                "winner": ", ".join(f"{k}={x}" for k, x in won.get("winner", {}).items()),
                "held out": held_out if spec in tuned["rivals"] else None,
                "records": records,
                "rand": _spread([_rand_index(r, run.sites) for r in placed], 2),
            }


def collect(runs: Path) -> pd.DataFrame:
    """The figures of the finished runs. A column's best rival is that on held-out training data."""
    entries = [row for x in sorted(runs.glob("*/config.toml")) for row in _entries(x.parent)]
    rows = []
    for column in dict.fromkeys(entry["column"] for entry in entries):
        own = {entry["label"]: entry for entry in entries if entry["column"] == column}
        rivals = [entry for entry in own.values() if entry["held out"] is not None]
        if rivals[1:]:
            own[RIVAL] = max(rivals, key=lambda entry: entry["held out"]) | {"label": RIVAL}
        method = next((own[name]["records"] for name in METHODS if name in own), [])
        for entry in own.values():
            row, records = dict(entry), entry["records"]
            del row["records"]
            figures = list(map(_figures, records))
            row |= {name: _spread([seed[name] for seed in figures]) for name in figures[0]}
            if diverged_count := sum(record.diverged_round is not None for record in records):
                failure = f"{diverged_count} of {len(records)} seeds diverged"
                row |= dict.fromkeys(figures[0], failure)
            if "FedAvg" in own and "seconds" in records[0].history:
                row["seconds"] = _spread([_seconds(r, own["FedAvg"]["records"]) for r in records])
            if method and method is not records:
                clients = {r.seed: statistics.score(r, "client_accuracy_mean") for r in records}
                pairs = [
                    (statistics.score(r, "client_accuracy_mean"), clients.get(r.seed))
                    for r in method
                ]
                leads = [pair[0] - pair[1] for pair in pairs if None not in pair]
                row["lead"] = _lead(intervals.difference(method, records))
                row["clients lead"] = _lead(statistics.estimate(leads))
            rows.append(row)
    return pd.DataFrame(rows)


def read_results() -> pd.DataFrame:
    if not RESULTS.exists():
        return pd.DataFrame(columns=["column", "label", *TITLES])
    return pd.read_csv(RESULTS, dtype=str, keep_default_na=False)


def table(results: pd.DataFrame, request: str) -> str:
    measure, patterns, labels = (part.strip() for part in f"{request};".split(";")[:3])
    known = list(dict.fromkeys(results["column"]))
    columns = [
        x for pattern in patterns.split() for x in fnmatch.filter(known, pattern) or [pattern]
    ]
    chosen = results[results["column"].isin(columns) & (results[measure] != "")]
    cells = chosen.set_index(["label", "column"])[measure]
    rows = [name.strip() for name in labels.split(",")] if labels else chosen["label"].unique()
    shared = len(Path(commonpath([dirname(column) for column in columns])).parts)
    titles = [f"`{', '.join(column.split('/')[shared:])}`" for column in columns]
    lines = [[TITLES[measure], *titles], ["---", *["--:"] * len(columns)]]
    lines += [[row, *(cells.get((row, column), MISSING) for column in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def filled(text: str, results: pd.DataFrame) -> str:
    pattern = r"(<!-- study: (.+?) -->).*?(<!-- end -->)"
    return re.sub(pattern, lambda m: f"{m[1]}\n{table(results, m[2])}\n{m[3]}", text, flags=re.S)


def figure(results: pd.DataFrame) -> Figure:
    """Both measures in the standard and the CIFAR-10 setting, with the deviation over seeds."""
    shown = results[results["column"].str.match("standard/|cifar/")]
    places = {column: place for place, column in enumerate(shown["column"].unique())}
    styles = {"FedAvg": "#777777", RIVAL: "#0072B2", "control": "#E69F00", METHODS[0]: "#D55E00"}
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, measure in zip(figure.subplots(2, sharex=True), ("accuracy", "clients"), strict=True):
        for number, (name, colour) in enumerate(styles.items()):
            own = shown[shown["label"] == name]
            mean, std = own[measure].str.extract(r"([\d.]+)(?: ± ([\d.]+))?").astype(float).T.values
            x = np.array([places[column] for column in own["column"]]) + 0.15 * (number - 1.5)
            axes.errorbar(x, mean, std, fmt="os^D"[number], color=colour, label=name)
        axes.set_xticks(range(len(places)), [column.replace("/", "\n") for column in places])
        axes.set_ylabel(f"{TITLES[measure]} (% right)")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(styles))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.study", description=__doc__)
    parser.add_argument("runs", nargs="?", type=Path)
    if runs := parser.parse_args().runs:
        if (new := collect(runs)).empty:
            parser.error(f"{runs} holds no finished run folder")
        old = read_results()
        both = pd.concat([new, old[~old["column"].isin(new["column"])]])
        both.to_csv(RESULTS, index=False, float_format="%.4g", lineterminator="\n")
    results = read_results()
    for page in PAGES:
        page.write_text(filled(page.read_text("utf-8"), results), "utf-8")
    figure(results).savefig(ROOT / "docs" / "images" / "study.png", dpi=110)


if __name__ == "__main__":
    main()
