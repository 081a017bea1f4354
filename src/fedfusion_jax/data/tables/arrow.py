"""Parquet files, data frames and saved Hugging Face data sets, as tables."""

import dataclasses
import io
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fedfusion_jax.data.checks import MEMORY_PER_ROW, check_size, listed
from fedfusion_jax.data.folders import TEST_NAMES, TRAIN_NAMES
from fedfusion_jax.data.tables.cells import File, Table, clean
from fedfusion_jax.data.token_ids import IGNORED
from fedfusion_jax.errors import InputError

TOKENS_COLUMN = "input_ids"  # as Hugging Face's tokenisers name it
_MEMORY_PER_VALUE = 16


class EmbeddedImage(io.BytesIO):
    """An image file that is stored in a table."""

    def __init__(self, content: bytes | None, place: str):
        super().__init__(content or b"")
        self.place = place

    def __str__(self) -> str:
        return self.place


def is_image(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and "bytes" in kind.names


def is_array(kind: pa.DataType) -> bool:
    """Whether each cell is a list of numbers, or a list of such lists."""
    inner = getattr(kind, "value_type", None)
    return inner is not None and (is_array(inner) or pa.types.is_primitive(inner))


def whole_cells(table: Table, column: str) -> np.ndarray:
    """The column's images, lists or texts, as an object for each row."""
    values = table.columns[column]
    if not is_image(values.type) and not is_array(values.type):
        return table.cells(column).map(str)
    cells = values.to_pylist()
    if is_image(values.type):
        cells = [
            EmbeddedImage(cell and cell["bytes"], f"in {table.files[file].name}, row {row}")
            for cell, file, row in zip(cells, table.file, table.line, strict=True)
        ]
    return np.fromiter(cells, object, len(cells))


def token_labels(table: Table, ignored: Collection[str] = ()) -> np.ndarray | None:
    """The labels that stand beside Hugging Face's `input_ids`, or that its mask implies."""
    lists = {name for name, cells in table.columns.items() if is_array(cells.type)} - {*ignored}
    if "labels" in lists:
        return whole_cells(table, "labels")
    if "attention_mask" not in lists:
        return None
    pairs = zip(*(whole_cells(table, c) for c in (TOKENS_COLUMN, "attention_mask")), strict=True)
    masked = ([t if kept else IGNORED for t, kept in zip(*pair, strict=False)] for pair in pairs)
    return np.fromiter(masked, object, len(table))


def read_parquet(path: Path) -> Table:
    try:
        with path.open("rb") as stream, pq.ParquetFile(stream) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            chunks = [group.column(at) for group in groups for at in range(group.num_columns)]
            size = sum(c.total_uncompressed_size + _MEMORY_PER_VALUE * c.num_values for c in chunks)
            check_size(f"Reading {path}", size + MEMORY_PER_ROW * file.metadata.num_rows)
            return _table(str(path), file.read())
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(f"{path} is truncated or not Parquet ({error}). Save it again.") from None


def read_frame(frame: Any) -> Table:
    """A data frame as a table. An index that has a name is a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame, columns = frame.reset_index(named) if named else frame, []
    for _, values in frame.items():
        try:
            columns.append(pa.array(values, from_pandas=True))
        except (pa.ArrowException, OverflowError):  # such as numbers among text
            columns.append(pa.array(list(map(clean, values)), pa.string()))
    return _table("The table", pa.table(columns, list(map(str, frame.columns))))


def read_saved_dataset(folder: Path, label: str) -> list[Table]:
    """The training table of what `save_to_disk` wrote, and its labelled test table if any."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{folder} is a Hugging Face data set. Install the extra fedfusion-jax[huggingface]."
        ) from None
    check_size(f"Reading {folder}", 4 * sum(p.stat().st_size for p in folder.rglob("*.arrow")))
    try:
        saved = datasets.load_from_disk(str(folder))
    except (pa.ArrowException, ValueError, KeyError, IndexError, TypeError) as error:
        raise InputError(f"{folder} is truncated or damaged ({error!r}). Save it again.") from None

    def read(name: str, split: Any) -> Table:
        rows = split.with_format("arrow")[:]
        return _table(name, rows.replace_schema_metadata(split.features.arrow_schema.metadata))

    if not isinstance(saved, dict):
        return [read(str(folder), saved)]
    if not (train := next((name for name in TRAIN_NAMES if name in saved), None)):
        raise InputError(
            f"{folder} has no train split, only {listed([*saved])}. Give the folder of one split."
        )
    tables = [read(str(folder / train), saved[train])]
    for test in (read(str(folder / name), saved[name]) for name in TEST_NAMES if name in saved):
        if not (column := test.find(label)) or test.cells(column).values != [""]:
            return [*tables, dataclasses.replace(test, files=(test.files[0]._replace(test=True),))]
    return tables


def _table(source: str, rows: pa.Table) -> Table:
    if not rows.num_rows:
        raise InputError(f"{source} has no rows. Add some, or remove it.")
    about = json.loads((rows.schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {})
    columns, notes, nested = {}, [], []
    for title, column in zip(rows.column_names, rows.columns, strict=True):
        name, kind = clean(title), column.type
        if name in columns:
            raise InputError(f"{source}: {name!r} names two columns. Rename one.")
        if pa.types.is_dictionary(kind) or pa.types.is_float16(kind):
            column = pc.cast(column, getattr(kind, "value_type", pa.float32()))
        if names := _class_names(features.get(title)):
            column = pa.chunked_array([[_named(cell, names) for cell in column.to_pylist()]])
        if pa.types.is_nested(getattr(kind, "value_type", kind)) and not (
            is_image(kind) or is_array(kind)
        ):
            notes.append(f"Column {name!r} of {source} holds nested records and is not used.")
            nested.append(name)
        elif not title.startswith("__index_level_"):  # pandas's row numbers
            columns[name] = column
    file = File(source, nested=tuple(nested))
    return Table.of(file, columns, np.arange(1, rows.num_rows + 1), notes)


def _class_names(feature: Any) -> dict[int, str]:
    """The names of a ClassLabel, or of a list of them."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return {-1: "", **dict(enumerate(feature["names"]))}  # -1 hides a label
    return _class_names(feature.get("feature"))


def _named(cell: Any, names: dict[int, str]) -> str:
    return clean([names.get(item, item) for item in (cell if isinstance(cell, list) else [cell])])
