"""Cells such as `-` and `NA`, which are missing values in one file and names in another."""

import numpy as np

from fedfusion_jax.data.tables.cells import DASHES, NO_LABEL, Table
from fedfusion_jax.data.tables.numbers import are_numbers

_POSSIBLE_CLASSES = {"?", "na", "n/a", "null", *DASHES}


def find_missing_labels(table: Table, column: str) -> np.ndarray:
    """Return a mask of the rows that hold a missing-value marker that is no declared class."""
    return table.cells(column).among(NO_LABEL) & ~table.find_declared(column)


def check_label_markers(table: Table, column: str) -> None:
    """Reject a missing-value marker that could be a class.

    Among numbered classes only a dash could, as in the grades `-`, `1` and `2`.

    Raises:
        InputError: with the first such cell and the flags that settle it.
    """
    cells = table.cells(column)
    others = [text for text in cells.values if text.casefold() not in NO_LABEL]
    numbered = len(others) > 1 and are_numbers(others).all()
    table.refuse(
        column,
        cells.among(DASHES if numbered else _POSSIBLE_CLASSES) & ~table.find_declared(column),
        "could be a class or a missing label. Name the classes with --classes, or name this "
        "value in --missing-values.",
    )


def find_possible_categories(table: Table, column: str, markers: set[str]) -> np.ndarray:
    """Return a mask of the rows that hold one of `markers` in a column of words."""
    cells = table.cells(column)
    others = [text for text in cells.values if text.casefold() not in markers | NO_LABEL]
    return cells.among(markers) & (2 * are_numbers(others).sum() < len(others))
