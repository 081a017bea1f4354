"""New examples, in any form that the training data could have, as `Rows`."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.data import folders
from fedfusion_jax.data.checks import read_text
from fedfusion_jax.data.encoding.arrays import as_array
from fedfusion_jax.data.encoding.compatibility import check_new_rows
from fedfusion_jax.data.encoding.images import ImageEncoder
from fedfusion_jax.data.encoding.stored import Encoding, Layout, Notation, Rows
from fedfusion_jax.data.encoding.table import TableEncoder
from fedfusion_jax.data.encoding.tokenizer import RESPONSE, Tokenizer
from fedfusion_jax.data.image_folders import images_under
from fedfusion_jax.data.labels import Column, numbers
from fedfusion_jax.data.npz import read_arrays
from fedfusion_jax.data.outputs import aligned
from fedfusion_jax.data.plain_text import normalise_characters
from fedfusion_jax.data.sequences import new_sequences
from fedfusion_jax.data.study import CLASSIFICATION, MULTILABEL, NEXT_TOKEN, Study
from fedfusion_jax.data.tables import lists, prompts
from fedfusion_jax.data.tables.arrow import (
    TOKENS_COLUMN,
    is_image,
    read_frame,
    token_labels,
    whole_cells,
)
from fedfusion_jax.data.tables.cells import Table, joined, spelling_key
from fedfusion_jax.data.tables.kinds import UNUSED, kind_by_name
from fedfusion_jax.data.tables.reading import read_file
from fedfusion_jax.data.tables.targets import is_measured, read_targets, unlabelled
from fedfusion_jax.data.text import TextEncoder
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key, split_lines


def read_rows(encoding: Encoding, raw: Any) -> Rows:
    """What `Encoding.read` returns."""
    path = Path(raw).expanduser() if isinstance(raw, str | os.PathLike) else None
    if path and not os.path.lexists(path):
        raise InputError(f"{str(raw)[:200]} does not exist. Give a path, or examples in a list.")
    inputs = encoding.inputs
    text = inputs.text if isinstance(inputs, TableEncoder) else inputs
    try:
        if path and path.suffix.lower() == ".npz":
            arrays, _ = read_arrays(path, ("x",))
            return _of_examples(encoding, text or inputs, arrays["x"], arrays.get("y"))
        if path and isinstance(inputs, ImageEncoder) and (files := list(images_under(path, []))):
            return _of_images(encoding, files, path)
        if path and isinstance(text, TextEncoder | Tokenizer) and _is_prose(path, encoding):
            lines = [line for line in split_lines(read_text(path, [])) if line.strip()]
            if encoding.task == NEXT_TOKEN and encoding.layout is None:
                lines = list(map(normalise_characters, lines))
            return _of_examples(encoding, text, lines)
        if path or _is_table(raw, encoding) or (isinstance(inputs, TableEncoder) and not text):
            return _of_table(encoding, raw)
        if isinstance(inputs, ImageEncoder):
            return _of_images(encoding, list(map(Path, raw)), None)
        return _of_examples(encoding, text, raw)
    except OSError as error:
        raise InputError(f"Cannot read {raw}: {error}. Check the path.") from None


def as_table(raw: Any, anchor: str, notation: Notation, labels: Sequence[str] = ()) -> Table:
    """A file, a folder, a data frame or a list of dictionaries that has the column `anchor`."""
    if isinstance(raw, str | os.PathLike):
        path = Path(raw).expanduser()
        files = [folders.DataFile(path)]
        if path.is_dir():
            files, _ = folders.data_files(path, set(folders.TABLE_SUFFIXES) - {".txt"}, [".txt"])
            folders.check_unreadable_files(path, files)
        if not files or not os.path.lexists(path):
            raise InputError(f"{path} is no table, and holds none. Give a CSV or Parquet file.")
        parts = [_read(path, file, anchor, notation.header, labels) for file in files]
        return joined(str(path), parts, notation)
    if not hasattr(raw, "columns"):
        if not isinstance(raw, Sequence) or not all(isinstance(row, Mapping) for row in raw):
            raise InputError("Give a table's path, a data frame, or a dictionary for each row.")
        import pandas as pd

        raw = pd.DataFrame(list(raw))
    return joined("", [read_frame(raw)], notation)


def _read(
    source: Path, file: folders.DataFile, anchor: str, header: Sequence[str], labels: Sequence[str]
) -> Table:
    """A file with a header, or else with the training files' columns, with or without labels."""
    keys, errors = folders.partition_keys(source, file.path), []
    unlabelled_header = tuple(name for name in header if key(name) not in map(key, labels))
    for columns in dict.fromkeys([(), tuple(header), unlabelled_header]):
        try:
            return read_file(file._replace(test=False), keys, anchor, "", columns)
        except InputError as error:
            errors.append(error)
    raise errors[bool(header) and "no column" in str(errors[0])]


def _is_table(raw: Any, encoding: Encoding) -> bool:
    if isinstance(raw, Sequence):
        return bool(raw) and isinstance(raw[0], Mapping)
    return hasattr(raw, "columns") and (encoding.layout is not None or "text" in raw.columns)


def _is_prose(path: Path, encoding: Encoding) -> bool:
    """Whether the file has a sentence on each line, and is no table."""
    if path.is_dir() or folders.suffix_of(path) != ".txt":
        return False
    if encoding.layout is None:
        return True
    first = next(filter(str.strip, split_lines(read_text(path, []))), "")
    column = encoding.layout.example or encoding.inputs.columns[0]
    return "\t" not in first and key(column) not in map(key, re.split('[,;|"]', first))


def _of_table(encoding: Encoding, raw: Any) -> Rows:
    inputs = encoding.inputs
    layout = encoding.layout or Layout(("label",), "id", "client", "text")
    if encoding.layout is None and not isinstance(inputs, TextEncoder | Tokenizer):
        raise InputError("The model was not trained on a table. Give images, or an .npz with x.")
    anchor = layout.example or inputs.columns[0]
    table = as_table(raw, anchor, layout.notation, layout.labels)
    outside, unknown, filled = {}, {}, {}
    if layout.example:
        column = table.require(layout.example)
        if isinstance(inputs, Tokenizer) and encoding.task == NEXT_TOKEN:
            cells = prompts.as_written(
                table, column, encoding.layout.labels if encoding.layout else ()
            )
        else:
            cells = whole_cells(table, column)
        x = _inputs(inputs, cells if is_image(table.columns[column].type) else list(cells))
    else:
        table = lists.expanded(table, inputs.vectors)
        values, _ = inputs.read_columns(table)
        check_new_rows(inputs, table, values)
        x = dataclasses.replace(inputs, fill=not inputs.reject_missing).encode(table, values)
        outside = {each.column: each.far_outside(values[each.column]) for each in inputs.numeric}
        complete = (each.column for each in inputs.numeric if not each.flagged)
        filled = {column: np.isnan(values[column]) for column in complete}
        categories = (each for each in inputs.indicators if each.of == "categorical")
        unknown = {each.column: ~each.encode(table).any(1) for each in categories}
    id, client = _id_column(encoding, layout, table), layout.client and table.find(layout.client)
    sites = np.array([file.site for file in table.files], object)[table.file]
    rows = Rows(
        x,
        table.cells(id, coded=False).map(str) if id else np.arange(1, len(table) + 1),
        (layout.id if id and not encoding.private and key(id) == key(layout.id or "") else id)
        or "row",
        *_table_labels(encoding, table, layout.labels),
        {column: rows for column, rows in outside.items() if rows.any()},
        {column: rows for column, rows in unknown.items() if rows.any()},
        table.cells(client, coded=False).map(str) if client else sites if all(sites) else None,
        filled={column: rows for column, rows in filled.items() if rows.any()},
    )
    if encoding.task != NEXT_TOKEN:
        return rows
    labels = token_labels(table) if layout.example == TOKENS_COLUMN else None
    return _with_sequences(rows, inputs, list(cells), labels)


def _id_column(encoding: Encoding, layout: Layout, table: Table) -> str | None:
    """The training data's id column, or else one that is named like an id and has no other part."""
    features = getattr(encoding.inputs, "columns", ())
    taken = set(map(key, [*features, *layout.labels, layout.client or ""]))
    named = (c for c in table.columns if key(c) not in taken and kind_by_name(table, c) in UNUSED)
    return (layout.id and table.find(layout.id)) or next(named, None)


def _with_sequences(rows: Rows, encoder: Any, examples: Any, labels: Any = None) -> Rows:
    x, y, endings = new_sequences(encoder, examples, labels)
    return dataclasses.replace(rows, x=x, y=y, labelled=y.any(1), endings=endings)


def _table_labels(
    encoding: Encoding, table: Table, names: Sequence[str]
) -> tuple[np.ndarray | None, np.ndarray]:
    labels = [column for name in names if (column := table.find(name))]
    if not names or len(labels) < len(names) or encoding.task == NEXT_TOKEN:
        return None, np.zeros(len(table), bool)
    tagged = encoding.task == MULTILABEL and len(encoding.classes) > 1
    classes = encoding.classes if tagged and encoding.label_threshold is None else ()
    # These labels only affect the printed scores, and prediction has no flag to settle a marker.
    study = Study(
        encoding.task, label_threshold=encoding.label_threshold, classes=classes, lenient=True
    )
    if not is_measured(study):
        table = table.with_classes(labels[0], encoding.classes)
    given = ~np.any([unlabelled(table, label, labels, study) for label in labels], axis=0)
    if not given.any():
        return None, given
    values, found = read_targets(table.take(np.flatnonzero(given)), labels, study, None, [])
    if found and list(found) != labels:
        values = aligned(values, found, encoding.classes)
    some, known = _labels(encoding, values)
    y, labelled = np.zeros((len(table), *some.shape[1:]), some.dtype), given.copy()
    y[given], labelled[given] = some, known
    return y, labelled


def _labels(encoding: Encoding, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`y`, and which of its rows hold a label that the model knows."""
    if encoding.task != CLASSIFICATION or encoding.label_threshold is not None:
        values = numbers("y", values, Study(encoding.task, None, (), encoding.label_threshold))
    if encoding.task != CLASSIFICATION:
        return values, np.ones(len(values), bool)
    column = Column("y", values.reshape(len(values)))
    exact = column.matches(encoding.classes)
    column.names = list(map(spelling_key, column.names))
    loose = column.matches([spelling_key(n) if len(n) > 1 else "" for n in encoding.classes])
    y = np.where(exact < 0, loose, exact)
    return np.maximum(y, 0), y >= 0


def _of_images(encoding: Encoding, files: list[Path], root: Path | None) -> Rows:
    """An image's label is the nearest folder above it that is named after a class."""
    classes = {name.casefold() for name in encoding.classes if encoding.task == CLASSIFICATION}
    above = [file.relative_to(root.parent).parent.parts if root else () for file in files]
    labels = [next((n for n in names[::-1] if n.casefold() in classes), "\0") for names in above]
    rows = _of_examples(encoding, encoding.inputs, files, labels if {*labels} != {"\0"} else None)
    ids = [str(file.relative_to(root) if root and file != root else file) for file in files]
    return dataclasses.replace(rows, ids=np.array(ids, object), id_name="file")


def _of_examples(encoding: Encoding, inputs: Any, examples: Any, labels: Any = None) -> Rows:
    if isinstance(inputs, TableEncoder):
        raise InputError("The model was trained on a table. Give a table with the same columns.")
    x = _inputs(inputs, examples)
    if encoding.task == NEXT_TOKEN and encoding.layout and encoding.layout.labels:
        examples = [prompt + RESPONSE for prompt in examples]
    y, known = None, np.zeros(len(x), bool)
    if labels is not None and encoding.task != NEXT_TOKEN:
        if len(labels) != len(x):
            raise InputError(
                f"There are {len(x)} examples but {len(labels)} labels. Mend the file."
            )
        y, known = _labels(encoding, as_array("y", labels))
    rows = Rows(x, np.arange(1, len(x) + 1), "row", y, known, {}, {})
    return _with_sequences(rows, inputs, examples, labels) if encoding.task == NEXT_TOKEN else rows


def _inputs(encoder: Any, examples: Any) -> np.ndarray:
    if not len(examples):
        raise InputError("There are no examples. Give at least one.")
    return encoder(examples)
