"""The rows that records have in each CSV file, as arrays by column."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fedfusion_jax.results import layout
from fedfusion_jax.results.records import Record, Run

Columns = dict[str, Any]


def rows_of(run: Run, record: Record) -> dict[str, Columns]:
    """One record's columns in each file. `algorithm` and `seed` are single values."""
    if not record.rounds:
        return {}
    clients, classes = (np.array(names, object) for names in (run.client_names, run.class_names))
    files = dict(_by_round(record, clients, classes))
    if record.seed in run.label_counts:
        files[layout.CLIENTS_FILE] = {
            "client": clients,
            "site": np.array(run.sites or [""] * len(clients), object),
            "rounds_trained": record.rounds_trained(run.label_counts[record.seed]),
            **record.by_client,
            "unseen": np.isin(clients, run.unseen_clients),
        }
    key: Columns = {"algorithm": record.algorithm, "seed": record.seed}
    return {name: key | columns for name, columns in files.items()}


def partition_rows(run: Run) -> Iterator[Columns]:
    """Each seed's columns in partition.csv."""
    clients, classes = (np.array(names, object) for names in (run.client_names, run.class_names))
    for seed, table in run.label_counts.items():
        client, label = held = np.nonzero(table)
        columns = (seed, clients[client], classes[label], table[held])
        yield dict(zip(layout.PARTITION_COLUMNS, columns, strict=True))


def _by_round(
    record: Record, clients: np.ndarray, classes: np.ndarray
) -> Iterator[tuple[str, Columns]]:
    history = {name: np.asarray(values) for name, values in record.history.items()}
    blank = np.full(record.rounds, np.nan)
    for name in ("vae_steps", "fallback"):  # 0 for a rule that allocates clients without a VAE
        history[name] = np.nan_to_num(history.get(name, blank)).astype(int)
    rounds, ids, further = history["round"].astype(int), history["clients"], record.further
    homes = {name: layout.home(name, values.shape[1:]) for name, values in further.items()}

    for name, file in (layout.FILES | (layout.FUSION_FILES if record.fused else {})).items():
        arrays = {column: history.get(array, blank) for column, array in file.columns.items()}
        first = next(iter(arrays.values()))
        if first.ndim <= len(file.axes):  # a task without classes has no accuracy by class
            continue
        arrays |= {column: values for column, values in further.items() if homes[column] == name}
        kept = np.ones(first.shape, bool)
        if file.tested:
            kept[~history["evaluated"].astype(bool)] = False
        if "client" in file.axes:
            kept[ids == len(clients)] = False
        if name == "allocations.csv":
            kept &= first >= layout.SMALLEST_ALLOCATION
            arrays["allocation"] = first.astype(float).round(4)
        row, *entry = np.nonzero(kept)
        keys = dict(zip(file.axes, entry, strict=True))
        if "client" in keys:  # the pooled client's id, -1, picks the last name
            keys["client"] = np.append(clients, layout.POOLED_NAME)[ids[row, keys["client"]]]
        if "label" in keys:
            keys["label"] = classes[keys["label"]]
        yield name, {"round": rounds[row], **keys, **{k: v[kept] for k, v in arrays.items()}}

    if flat := {name: x.reshape(len(x), -1) for name, x in further.items() if x.ndim > 1}:
        names = np.repeat(np.array(list(flat), object), [x.shape[1] for x in flat.values()])
        index = np.concatenate([np.arange(x.shape[1]) for x in flat.values()])
        grids = np.broadcast_arrays(rounds[:, None], names, index, np.hstack(list(flat.values())))
        columns = zip(("round", *layout.ARRAYS_COLUMNS), grids, strict=True)
        yield layout.ARRAYS_FILE, {column: grid.ravel() for column, grid in columns}
