"""Percent and currency signs, which must agree within a column and with the training data."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfusion_jax.data.tables.cells import Table
from fedfusion_jax.textfiles import key

PERCENT = "%"
UNITS = "%$€£¥₹"


def find_row_units(table: Table, column: str, values: np.ndarray) -> np.ndarray:
    """Return each row's unit sign, or "" where it has none or its entry in `values` is NaN."""
    if table.columns[column].type not in (pa.string(), pa.large_string()):
        return np.full(len(table), "")
    texts, codes = table.cells(column)
    matches = pc.extract_regex(pa.array(texts, pa.string()), f"(?P<unit>[{UNITS}])")
    units = np.array([match["unit"] if match else "" for match in matches.to_pylist()], "U1")
    return np.where(np.isnan(values), "", units[codes])


def read_unit(table: Table, column: str, values: np.ndarray, plain: bool = False) -> str:
    """Return the unit sign of a numeric column, or "" if it has none.

    A percent sign divides by 100, so every nonzero number has one or none has. A currency sign
    may be omitted, but not changed.

    Args:
        table: its notation holds the units of the training data, if they are known.
        column: the name of the column.
        values: the parsed numbers, with NaN for other cells.
        plain: whether the column is already known to hold no sign.

    Raises:
        InputError: if a cell's unit differs from another cell's or from the training data's.
    """
    expected = dict(table.notation.units).get(key(column))
    if plain and expected != PERCENT:
        return ""
    units = np.full(len(table), "") if plain else find_row_units(table, column, values)
    checked = (units != "") | (np.abs(values) > 0) & (expected == PERCENT or PERCENT in units)
    if not checked.any():
        return ""
    first_row = int(checked.argmax())
    unit = str(units[first_row])
    if expected is not None and (expected or PERCENT in units):
        example = f"with {expected!r}" if expected else "without a unit"
        table.refuse(
            column,
            checked & (units != expected),
            f"has another unit than the training data, which wrote this column {example}. "
            "Write it as the training data did.",
        )
    cells = table.cells(column)
    problem = f"has another unit than {cells.values[cells.codes[first_row]]!r}. Use one unit."
    table.refuse(column, checked & (units != unit), problem)
    return unit
