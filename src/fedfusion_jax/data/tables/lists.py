"""Cells that hold several things: vectors of numbers, and tags."""

import contextlib
import re
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfusion_jax.data.tables.arrow import is_array
from fedfusion_jax.data.tables.cells import NO_LABEL, Table, spelling_key

SEPARATORS = r"[|;,]|(?<=['\"]) (?=['\"])"  # the last is NumPy's ['a' 'b']
_OTHER_SEPARATORS = ("/", r"\+", "&", ":", r"\\", " - ", " and ", " ")  # also found in tags


def vectors(table: Table, column: str) -> pa.ChunkedArray | None:
    """The column as lists of numbers, if it holds those, or writes them in brackets."""
    values = table.columns[column]
    if is_array(values.type):
        return None if is_array(values.type.value_type) else values
    with contextlib.suppress(pa.ArrowException):
        inside = pc.ascii_trim(values, "[] \n")
        inside = pc.if_else(pc.equal(inside, ""), None, inside)
        return pc.cast(pc.split_pattern_regex(inside, r"[,\s]+"), pa.list_(pa.float64()))
    return None


def common_length(lists: pa.ChunkedArray | None) -> int:
    """The length that all the lists have, or 0."""
    lengths = [] if lists is None else pc.unique(pc.list_value_length(lists).drop_null())
    return lengths[0].as_py() if len(lengths) == 1 else 0


def expanded(table: Table, widths: Iterable[tuple[str, int]]) -> Table:
    """`table` with a column NAME[0], NAME[1], ... for each place in these columns' lists."""
    columns = {}
    for name, width in widths:
        lists = vectors(table, column := table.require(name))
        lengths = np.zeros(1) if lists is None else np.asarray(pc.list_value_length(lists))
        table.refuse(
            column, abs(lengths - width) > 0, f"is not a list of {width} numbers. Mend it."
        )
        for at in range(width):
            columns[f"{name}[{at}]"] = pc.cast(pc.list_element(lists, at), pa.float64(), safe=False)
    return table.with_columns(columns)


def split(cell: str, separator: str = SEPARATORS) -> list[str]:
    """The tags in a cell such as `fever|cough` or `['fever', 'cough']`."""
    tags = (tag.strip(" '\"[]{}") for tag in re.split(separator, cell))
    return [] if cell.casefold() in NO_LABEL else list(filter(None, tags))


def separator_of(cells: Collection[str]) -> str:
    """What stands between the tags in these distinct cells, as a pattern.

    A space or a slash does only if the cells are then combinations of fewer tags, or of numbers,
    or if one cell is another with a further tag.
    """
    if not any(re.search(SEPARATORS, cell) for cell in cells):
        for separator in _OTHER_SEPARATORS:
            sets = {frozenset(map(spelling_key, split(cell, separator))) for cell in cells}
            sets -= {frozenset()}
            tags = frozenset().union(*sets)
            extended = any(each - {tag} in sets for each in sets for tag in each)
            numbered = all(map(str.isdigit, tags)) and any(len(each) > 1 for each in sets)
            if len(tags) < len(sets) or extended or numbered:
                return separator
    return SEPARATORS


def known_tags(cell: str, known: Collection[str]) -> list[str]:
    """The cell's tags, with whichever separator gives the most of the `known` spelling keys."""
    readings = (split(cell, separator) for separator in (SEPARATORS, *_OTHER_SEPARATORS))
    if all(spelling_key(tag) in known for tag in split(cell)):
        return split(cell)
    return max(readings, key=lambda tags: sum(spelling_key(tag) in known for tag in tags))
