"""Read a run folder back, or say which file is damaged."""

import re
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations import results_3
from fedfusion_jax.results import layout, statistics
from fedfusion_jax.results.folds import join_folds
from fedfusion_jax.results.histories import read_by_client, read_histories, read_label_counts
from fedfusion_jax.results.index import read_document, read_index
from fedfusion_jax.results.influence import read_influences
from fedfusion_jax.results.records import Record, Run, Scoring
from fedfusion_jax.results.sheets import damaged
from fedfusion_jax.results.simulated import as_run, is_history
from fedfusion_jax.toml_limits import parse_toml

RunLike = Run | str | Path | Any  # the last is a `History`, or a dictionary of them by name
Runs = RunLike | Iterable[RunLike]


def read_run(folder: str | Path) -> Run:
    """Read a run folder, finished or not. Raises `InputError` if it is damaged or too new."""
    folder = Path(folder)
    if not (folder / "config.toml").is_file():
        cause = "it has no config.toml" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a run folder: {cause}.")
    config = read_document(folder / "config.toml", parse_toml)
    if _sweep_points(folder):
        if "folds" in config and len(runs := read_runs(folder)) == 1:
            return runs[0]
        raise InputError(f"{folder} holds a sweep. Name one of the run folders inside it.")
    if not (folder / "index.json").exists():
        raise InputError(f"{folder} has no results yet: index.json is missing.")
    index = read_index(folder / "index.json")
    summary = read_document(folder / "summary.json")
    records, influences = [], read_influences(folder / layout.INFLUENCE_FILE)
    histories = read_histories(folder, index)
    by_client = read_by_client(folder / layout.CLIENTS_FILE, index)
    for entry, history, own in zip(index.entries, histories, by_client, strict=True):
        outcome = entry.federated, entry.diverged_round, Scoring(**entry.scoring)
        record = Record(entry.algorithm, entry.seed, history, *outcome, own)
        score = statistics.score(record)
        if entry.score is not None and (
            score is None or not np.isclose(score, entry.score, 1e-7, 1e-6)
        ):
            cause = f"{entry} no longer scores {entry.score:.7g}; were numbers rounded or changed?"
            raise damaged(folder / "metrics.csv", cause)
        records.append(replace(record, influence=influences.get(record.key)))
    records = statistics.at_equal_time(records, config.get("seconds"))
    if warnings := results_3.find_scoring_warnings(config, records):
        summary["warnings"] = [*summary.get("warnings", []), *warnings]
    label_counts = read_label_counts(folder / "partition.csv", index)
    names = index.classes, index.clients, index.sites, index.unseen
    return Run(folder, config, summary, records, label_counts, *names, _tuning(folder))


def _tuning(folder: Path) -> dict[str, Any]:
    """tuning.json, of the folder or of the sweep that it is a point of; or nothing."""
    for home in (folder, folder.resolve().parent):
        if (path := home / "tuning.json").exists() and (home == folder or _sweep_points(home)):
            tuning = read_document(path)
            if not tuning.keys() >= {"trials", "metric", "validation", "seeds", "algorithms"}:
                raise damaged(path, "an entry is missing")
            return tuning | {"trials_file": home.resolve() / "trials.csv"}
    return {}


def read_runs(sources: Runs) -> list[Run]:
    """Runs from any mix of `Run`s, run folders and sweep folders. Folds are joined into one."""
    return join_folds(read_each(sources))


def read_each(sources: Runs) -> list[Run]:
    """Every run of `sources` once, and each fold of a cross-validation as a run of its own."""
    if is_history(sources):
        return [as_run(sources)]
    runs: dict[Path, Run] = {}
    for source in [sources] if isinstance(sources, Run | str | Path) else sources:
        if isinstance(source, Run):
            found = [source]
        elif not isinstance(source, str | PathLike):
            raise InputError("Give run folders, or histories by name, as in {'fedavg': history}.")
        else:
            found = [read_run(folder) for folder in _sweep_points(Path(source)) or [Path(source)]]
        for run in found:
            runs.setdefault(run.folder.resolve(), run)
    if not runs:
        raise InputError("Name at least one run folder.")
    return list(runs.values())


def _sweep_points(folder: Path) -> list[Path]:
    """The subfolders with results, if `folder` is a sweep's."""
    if (folder / "index.json").exists() or not (folder / "config.toml").exists():
        return []
    points = [path.parent for path in folder.glob("*/config.toml")]
    return sorted((point for point in points if (point / "index.json").exists()), key=_by_number)


def _by_number(folder: Path) -> list[str | float]:
    """A key that sorts lr=2 before lr=10."""
    parts = re.split(r"(\d+(?:\.\d+)?(?:e-?\d+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]
