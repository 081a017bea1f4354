"""Checks that rows outside the training data can be read as the training rows were."""

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding.table import Indicators, Numbers, Numeric, TableEncoder
from fedfusion_jax.data.tables.cells import ABSENT, GAPS, Table
from fedfusion_jax.data.tables.units import PERCENT, find_row_units
from fedfusion_jax.errors import warn
from fedfusion_jax.textfiles import key

_MIN_ROW_COUNT = 5  # fewer rows may all lack a value by chance


def check_new_rows(
    encoder: TableEncoder, table: Table, numbers: Numbers, rows: np.ndarray | None = None
) -> None:
    """Compare each file of `table` with the data on which `encoder` was fitted.

    Args:
        encoder: the fitted encoder.
        table: the new rows, with their vectors expanded.
        numbers: the values of the encoder's numeric columns.
        rows: a mask of the rows to check. By default, all.

    Raises:
        InputError: if a file lacks most values of a column that was never missing in training.
    """
    rows = np.ones(len(table), bool) if rows is None else rows
    if not rows.any():
        return
    for numeric in encoder.numeric:
        column, values = table.require(numeric.column), numbers[numeric.column]
        _check_missing(table, column, np.isnan(values), rows, complete=not numeric.flagged)
        if not numeric.dates and key(column) not in dict(encoder.notation.units):
            _check_unrecorded_percent(table, column, numeric, values)
    for feature in (feature for feature in encoder.indicators if feature.of != "tags"):
        column = table.require(feature.column)
        complete = feature.of == "categorical" and "" not in feature.values
        markers = ABSENT | GAPS - {*feature.values} if complete else ABSENT
        _check_missing(table, column, table.cells(column).among(markers), rows, complete)
        if feature.of == "categorical":
            _check_categories(table, column, feature, rows)
    for column in map(table.require, encoder.unfitted.columns if encoder.unfitted else ()):
        _check_missing(table, column, table.cells(column).among(GAPS), rows, complete=False)
    if encoder.text_columns:
        columns = list(map(table.require, encoder.text_columns))
        missing = np.all([table.cells(column).among(ABSENT) for column in columns], axis=0)
        problem = "is missing, as is all text in this file. Fill it in."
        table.refuse(columns[0], rows & (_count_by_file(table, rows & ~missing) == 0), problem)


def _count_by_file(table: Table, rows: np.ndarray) -> np.ndarray:
    """Return, for each row, how many rows of its file the mask `rows` selects."""
    return np.bincount(table.file[rows], minlength=len(table.files))[table.file]


def _check_missing(
    table: Table, column: str, missing: np.ndarray, rows: np.ndarray, complete: bool
) -> None:
    """`complete` says that no training row lacked a value in `column`."""
    if not (missing := missing & rows).any():
        return
    missing_count, row_count = _count_by_file(table, missing), _count_by_file(table, rows)
    empty, many = missing_count == row_count, missing_count >= _MIN_ROW_COUNT
    if complete:
        table.refuse(
            column,
            missing & (empty | many & (2 * missing_count > row_count)),
            "is missing, as are most or all values of this column in the file. No training row "
            "lacked it, so the model depends on it. Fill it in, or train with --ignore-columns.",
        )
    elif (unusable := missing & empty & many).any():
        warn(
            f"Column {column!r} has no value in {table.files[table.file[unusable.argmax()]].name}. "
            "Its rows are encoded as missing; check that the column was exported."
        )


def _check_categories(table: Table, column: str, feature: Indicators, rows: np.ndarray) -> None:
    """Warn of a file that shares no category with training, as if it coded them differently."""
    known = table.cells(column).map(lambda cell: feature.items(cell)[0] in feature.values, bool)
    unknown = rows & (_count_by_file(table, rows & known) == 0)
    if (unknown := unknown & (_count_by_file(table, rows) >= _MIN_ROW_COUNT)).any():
        warn(
            f"No category of {column!r} in {table.files[table.file[unknown.argmax()]].name} is "
            f"among the training data's {listed(feature.values, 5)}, so the column is all zeros."
        )


def _check_unrecorded_percent(
    table: Table, column: str, numeric: Numeric, values: np.ndarray
) -> None:
    """An encoding from an earlier release has no units, so compare with its training range."""
    if not (values < numeric.low).any():
        return
    percent = find_row_units(table, column, values) == PERCENT
    if percent.any() and (median := np.median(values[percent])) < numeric.low <= 100 * median:
        problem = "is within the training range only without its percent sign. Remove the signs."
        table.refuse(column, percent, problem)
