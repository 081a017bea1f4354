"""Write a run's result files. `read_run` reads them back."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.files import write_text
from fedfusion_jax.results import layout, statistics
from fedfusion_jax.results.influence import write_influences
from fedfusion_jax.results.records import Record, Run
from fedfusion_jax.results.rows import Columns, partition_rows, rows_of
from fedfusion_jax.results.sheets import write_sheet
from fedfusion_jax.results.summary import summarise


def write_results(
    folder: str | Path,
    records: Sequence[Record],
    label_counts: Mapping[int, np.ndarray],
    class_names: Sequence[object] | None,
    client_names: Sequence[object] | None,
    extra: Mapping[str, Any],
    *,
    sites: Sequence[str] = (),
    unseen_clients: Sequence[str] = (),
    seconds: float | None = None,
) -> None:
    """Write or rewrite the CSV files, summary.json and index.json; equal input gives equal bytes.

    `label_counts[seed]` has shape (clients, classes). Without names, classes and clients are
    numbered from 0. `extra` is merged into summary.json. `sites` has each client's site, and
    `seconds` is the simulated time that ends the run, if one does.

    Each file is replaced atomically, and index.json last. Readers ignore rows that it does not
    list, so a folder stays readable while a run adds rounds, and after a kill between two files.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    counts = {int(seed): np.asarray(table, int) for seed, table in label_counts.items()}
    clients = _names(client_names, max((table.shape[0] for table in counts.values()), default=0))
    classes = _names(class_names, max((table.shape[1] for table in counts.values()), default=0))
    run = Run(folder, {}, {}, list(records), counts, classes, clients, sites, unseen_clients)

    tables = [rows_of(run, record) for record in records]
    for name in dict.fromkeys([*layout.FILES, *(name for table in tables for name in table)]):
        parts = [table[name] for table in tables if name in table]
        file = layout.FILES.get(name)
        write_sheet(
            folder / name, [*layout.RECORD_KEY, *file.axes, *file.columns] if file else [], parts
        )
    write_sheet(folder / "partition.csv", layout.PARTITION_COLUMNS, list(partition_rows(run)))

    if influences := {record.key: record.influence for record in records if record.influence}:
        write_influences(folder / layout.INFLUENCE_FILE, influences)

    summary = summarise(statistics.at_equal_time(records, seconds), extra)
    write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
    index = {
        "format_version": layout.FORMAT_VERSION,
        "records": [_entry(*pair)._asdict() for pair in zip(records, tables, strict=True)],
        "examples": {str(seed): int(table.sum()) for seed, table in counts.items()},
        "classes": classes,
        "clients": clients,
        "sites": list(sites),
        "unseen": list(unseen_clients),
    }
    write_text(folder / "index.json", json.dumps(index, allow_nan=False) + "\n")


def _names(names: Sequence[object] | None, count: int) -> list[str]:
    return [*map(str, range(count) if names is None or not len(names) else names)]


def _entry(record: Record, tables: Mapping[str, Columns]) -> layout.Entry:
    diverged = record.diverged_round
    return layout.Entry(
        algorithm=record.algorithm,
        seed=int(record.seed),
        federated=bool(record.federated),
        pooled=record.pooled,
        diverged_round=None if diverged is None else int(diverged),
        rounds=record.rounds,
        score=statistics.score(record),
        rows={
            name: len(columns["round"]) for name, columns in tables.items() if "round" in columns
        },
        places=np.shape(record.history["clients"])[1] if record.rounds else 0,
        further={name: values.shape[1:] for name, values in record.further.items()},
        scoring=record.scoring._asdict(),
        by_client=list(record.by_client) if layout.CLIENTS_FILE in tables else [],
    )
