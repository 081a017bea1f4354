"""Rebuild the records' histories and the label counts from a run folder's CSV files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from fedfusion_jax.results import layout
from fedfusion_jax.results.index import Index
from fedfusion_jax.results.records import POOLED_CLIENT
from fedfusion_jax.results.sheets import Sheet, damaged, read_sheet

_COUNTS = {"seed", "dropped", "vae_steps", "fallback", "component", "count", "index"}
_FRACTIONS = {"test_accuracy", "accuracy", "weighted", "mean", "worst", "allocation"}
_ARRAYS = layout.File({"value": ""}, ("name", "index"))

_History = dict[str, np.ndarray]


def read_histories(folder: Path, index: Index) -> list[_History]:
    """The history of each of the index's entries."""
    histories = [_blank(entry, index) if entry.rounds else {} for entry in index.entries]
    for name, file in (layout.FILES | layout.FUSION_FILES | {layout.ARRAYS_FILE: _ARRAYS}).items():
        if not any(name in entry.rows for entry in index.entries):
            continue
        rows = _read_rows(folder / name, file, index)
        if name == "weights.csv":
            rows["place"] = rows.groupby(["record", "round"]).cumcount()
            places = rows.set_index(["record", "round", "client"])["place"]
        elif "client" in file.axes:
            rows = rows.join(places, on=places.index.names)
        table = {column: values.to_numpy() for column, values in rows.items()}
        for at, chosen in rows.groupby("record").indices.items():
            own = {column: values[chosen] for column, values in table.items()}
            try:
                _enter(histories[at], index.entries[at], name, file, own)
            except (IndexError, KeyError):
                raise damaged(folder / name, "a row does not belong to its round") from None
    return histories


def read_label_counts(path: Path, index: Index) -> dict[int, np.ndarray]:
    """Each seed's (clients, classes)."""
    sheet = read_sheet(path, layout.PARTITION_COLUMNS)
    seeds, client, label, count = (_parse(sheet, name, index) for name in layout.PARTITION_COLUMNS)
    label_counts = {}
    for seed, examples in index.examples.items():
        rows = (seeds == seed) & (client != POOLED_CLIENT)
        counts = np.zeros((len(index.clients), len(index.classes)), int)
        np.add.at(counts, (client[rows], label[rows]), count[rows])
        if counts.sum() != examples:
            raise damaged(path, f"seed {seed} has {counts.sum()} examples, not {examples}")
        label_counts[seed] = counts
    return label_counts


def read_by_client(path: Path, index: Index) -> list[_History]:
    """`Record.by_client` of each of the index's entries."""
    names = sorted({name for entry in index.entries for name in entry.by_client})
    if not names:
        return [{} for _ in index.entries]
    sheet = read_sheet(path, ("algorithm", "seed", "client"), names)
    record, client = _records(sheet, index), sheet.positions("client", index.clients)
    columns = {name: sheet.numbers(name) for name in names}
    found = []
    for at, entry in enumerate(index.entries):
        rows = np.flatnonzero(record == at)
        rows = rows[np.argsort(client[rows])]
        if entry.by_client and not np.array_equal(client[rows], np.arange(len(index.clients))):
            raise damaged(path, f"{entry} does not have one row for each client")
        found.append({name: columns[name][rows] for name in entry.by_client})
    return found


def _records(sheet: Sheet, index: Index) -> np.ndarray:
    """Each row's position among the index's entries, or -1."""
    algorithms = _named(sheet, "algorithm", [entry.algorithm for entry in index.entries])
    known = {(entry.algorithm, entry.seed): at for at, entry in enumerate(index.entries)}
    keys = zip(algorithms, sheet.integers("seed"), strict=True)
    return np.array([known.get(key, -1) for key in keys], int)


def _parse(sheet: Sheet, column: str, index: Index) -> np.ndarray:
    """One of the format's own columns, with clients and classes as their positions."""
    if column == "client":
        values = sheet.positions(column, [layout.POOLED_NAME, *index.clients])
        sheet.require(values >= 0, column, "a client of this run")
        return values - 1
    if column == "label":
        values = sheet.positions(column, index.classes)
        sheet.require(values >= 0, column, "a class of this run")
        return values
    if column in _COUNTS:
        return sheet.integers(column)
    values = sheet.numbers(column)
    if column in _FRACTIONS:
        sheet.require(~((values < 0) | (values > 1.001)), column, "a fraction from 0 to 1")
    return values


def _named(sheet: Sheet, column: str, names: Sequence[str]) -> np.ndarray:
    """None stands for a name that has come since index.json was written."""
    return np.array([*names, None])[sheet.positions(column, names)]


def _read_rows(path: Path, file: layout.File, index: Index) -> pd.DataFrame:
    """The rows that the index lists, each with the position of its `record`."""
    entries, columns = index.entries, [*file.axes, *file.columns]
    further = sorted({name for entry in entries for name in entry.further_in(path.name)})
    long = "name" in columns
    sheet = read_sheet(path, [*layout.RECORD_KEY, *columns], () if long else further)
    record = _records(sheet, index)
    table = {"record": record, "round": sheet.integers("round", least=1)}
    for name in columns:
        table[name] = _named(sheet, name, further) if name == "name" else _parse(sheet, name, index)
    if not long:
        table |= {f"further {name}": sheet.numbers(name) for name in further}
    last_rounds = np.array([*(entry.rounds for entry in entries), 0])
    rows = pd.DataFrame(table)[table["round"] <= last_rounds[record]]

    found = np.bincount(rows["record"], minlength=len(entries))
    repeated = set(rows["record"][rows.duplicated(["record", "round", *file.axes])])
    for at, entry in enumerate(entries):
        if found[at] != (expected := entry.rows.get(path.name, found[at])):
            cause = f"{found[at]} of {expected} rows for {entry}; were some cut, added or renamed?"
            raise damaged(path, cause)
        if at in repeated:
            raise damaged(path, f"{entry} has a row twice")
    return rows


def _blank(entry: layout.Entry, index: Index) -> _History:
    """The history of an entry that has no rows."""

    def full(value: float, *shape: int) -> np.ndarray:
        return np.full((entry.rounds, *shape), value)

    history = {name: full(np.nan) for f in layout.FILES.values() for name in f.columns.values()}
    history |= {name: full(np.nan, *shape) for name, shape in entry.further.items()}
    history |= {
        "round": np.arange(1, entry.rounds + 1),
        "evaluated": full(False),
        "dropped": full(0),
        "clients": full(POOLED_CLIENT if entry.pooled else len(index.clients), entry.places),
        "weights": full(0.0, entry.places),
        "class_accuracy": full(np.nan, len(index.classes)),
    }
    if components := entry.rows.get("components.csv", 0) // entry.rounds:
        history |= {
            "elbo": full(np.nan),
            "vae_steps": full(0),
            "fallback": full(False),
            "component_weights": full(np.nan, components),
            "allocations": full(0.0, entry.places, components),
        }
    return history


def _enter(
    history: _History, entry: layout.Entry, name: str, file: layout.File, rows: _History
) -> None:
    """Put an entry's rows of one file into its history."""
    at = rows["round"] - 1
    if name == layout.ARRAYS_FILE:
        for array in entry.further_in(name):
            own = rows["name"] == array
            flat = history[array].reshape(entry.rounds, -1)
            flat[at[own], rows["index"][own]] = rows["value"][own]
        return
    where = (at, *(rows["place" if axis == "client" else axis] for axis in file.axes))
    for column, array in file.columns.items():
        history[array][where] = rows[column]
    for array in entry.further_in(name):
        history[array][at] = rows[f"further {array}"]
    if name == "metrics.csv":
        history["evaluated"][at] = True
    if name == "weights.csv" and not entry.pooled:  # a real client may be called "all" too
        history["clients"][where] = rows["client"]
