"""Numbers as spreadsheets write them: 1,234.5 and 1.234,5, with signs, currencies and percent."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfusion_jax.data.encoding.stored import Notation
from fedfusion_jax.data.tables.cells import GAPS, Table, clean
from fedfusion_jax.data.tables.units import UNITS, read_unit
from fedfusion_jax.textfiles import key

MARKS = (".", ",")
NOT_NUMBERS = {*GAPS, "inf", "-inf", "infinity"}

_WHOLE = {
    ".": r"\d+|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3}",  # the last is India's
    ",": r"\d+|[1-9]\d{0,2}(\.\d{3})+",
}
_SAMPLE = 200  # the rows of each file that show its decimal mark


def parse(texts: pa.Array | Sequence[str], mark: str) -> np.ndarray:
    """Each text's value if `mark` is the decimal mark, or NaN."""
    texts = texts if isinstance(texts, pa.Array) else pa.array(texts, pa.string())
    group, point = MARKS[mark == "."], re.escape(mark)
    percent = np.asarray(pc.match_substring(texts, "%"))
    if pc.any(pc.match_substring_regex(texts, r"[^\d.,eE+-]|-$")).as_py():
        texts = pc.replace_substring_regex(texts, f" ?[{UNITS}] ?", "", max_replacements=1)
        accountants = (r"^\((.*)\)$|^(.*\d)-$", r"-\1\2")
        for pattern, plain in (("^'", ""), ("[−–]", "-"), ("[ '’]", group), accountants):
            texts = pc.replace_substring_regex(texts, pattern, plain)
    number = rf"^[+-]?(({_WHOLE[mark]})({point}\d*)?|{point}\d+)([eE][+-]?\d+)?$"
    texts = pc.if_else(pc.match_substring_regex(texts, number), texts, None)
    texts = pc.replace_substring(pc.replace_substring(texts, group, ""), mark, ".")
    return np.asarray(pc.cast(texts, pa.float64())) / np.where(percent, 100, 1)


def are_numbers(texts: Sequence[str]) -> np.ndarray:
    """Whether each text is a number, with either decimal mark."""
    found = ~np.isnan(parse(texts, "."))
    return found if found.all() else found | ~np.isnan(parse(texts, ","))


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def read_numbers(
    table: Table,
    columns: Sequence[str],
    decimal: str | None = None,
    shown_by: Sequence[str] = (),
    exact: bool = True,
) -> tuple[list[np.ndarray], Notation]:
    """Columns as float64 with NaN in the gaps, and the decimal mark and units that they showed.

    The mark is `decimal`, or else the one that a column's cells in a file allow. If they allow
    both, as 1,234 and 567 do, the file's other numbers in `shown_by` settle it, or the table's
    notation. Numbers that are about to be standardised need not be `exact`.
    """
    marks = _shown_marks(table, shown_by or columns)
    shown = {*marks.tolist()} - {""}
    trained = {*marks[[not file.test for file in table.files]].tolist()} - {""}
    marks[marks == ""] = table.notation.decimal or (min(shown) if len(shown) == 1 else "")
    semicolons = np.array([file.delimiter == ";" for file in table.files])
    likely = set(np.where((marks == "") & ~semicolons, ".", marks).tolist())
    plain = decimal or (likely.pop() if len(likely) == 1 else "")
    codes = parse(table.notation.missing_values, ".") if table.notation.missing_values else ()
    numbers, units = [], {}
    assumed_marks = dict(table.notation.assumed_marks)
    for column in columns:
        is_plain = False
        if assumed_mark := assumed_marks.get(key(column)):
            values = _parse_with_assumed_mark(table, column, assumed_mark)
        elif (plain_values := plain_numbers(table.columns[column], plain)) is not None:
            values, is_plain = plain_values, True
        else:
            values, assumed_mark = _written(table, column, decimal, marks, exact, shown)
            assumed_marks |= {key(column): assumed_mark} if assumed_mark else {}
        if len(codes):  # a file of float32 has rounded them
            values = np.where(np.isclose(values[:, None], codes, 1e-7, 0).any(1), np.nan, values)
        table.refuse(column, np.abs(values) > 1e100, "is too large for a feature. Correct it.")
        units[key(column)] = read_unit(table, column, values, is_plain)
        numbers.append(values)
    shown = shown if len(shown) == 1 else trained
    return numbers, dataclasses.replace(
        table.notation,
        decimal=decimal or (shown.pop() if len(shown) == 1 else None),
        units=tuple(sorted(units.items())),
        assumed_marks=tuple(sorted(assumed_marks.items())),
    )


def numbers_among(table: Table, column: str, decimal: str | None) -> np.ndarray:
    """The column's numbers, and NaN for every other cell. No cell is read in another's light."""
    semicolons = np.array([file.delimiter == ";" for file in table.files])[table.file]
    plain = plain_numbers(table.columns[column], decimal or ("" if semicolons.any() else "."))
    if plain is not None and not table.notation.missing_values:
        return plain
    texts, codes = table.cells(column)
    if mark := "." if is_numeric(table.columns[column].type) else decimal:
        return parse(texts, mark)[codes]
    point, comma = (parse(texts, mark)[codes] for mark in MARKS)
    doubtful = ~np.isnan(point + comma) & (point != comma)
    if table.notation.decimal is None:
        _refuse_doubtful(
            table, column, doubtful & (semicolons | (abs(point) > abs(comma))), point, comma
        )
    return np.where(np.isnan(point) | doubtful & (table.notation.decimal == ","), comma, point)


def plain_numbers(values: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    """The column's values, if it holds nothing but gaps and numbers as programs write them."""
    if mark and values.type in (pa.string(), pa.large_string()):
        gaps = pc.is_in(values, pa.array(["", "?", "NA", "N/A", "null", "NULL"]))
        values = pc.if_else(gaps, None, values) if pc.any(gaps).as_py() else values
        if mark == ",":  # a point would then stand between thousands
            values = pc.replace_substring(pc.replace_substring(values, ".", "_"), ",", ".")
    elif not is_numeric(values.type):
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        numbers = np.asarray(pc.cast(values, pa.float64(), safe=False))
        return None if np.isinf(numbers).any() else numbers
    return None


def _shown_marks(table: Table, columns: Sequence[str]) -> np.ndarray:
    """For each file, the decimal mark that its first rows agree on, or an empty string."""
    texts = [c for c in columns if table.columns[c].type in (pa.string(), pa.large_string())]
    if table.notation.by_cell or not texts:
        return np.full(len(table.files), "")
    starts = np.searchsorted(table.file, table.file)
    rows = np.flatnonzero(np.arange(len(table)) - starts < _SAMPLE)
    cells = [cell for column in texts for cell in table.columns[column].take(rows).to_pylist()]
    point, comma = (~np.isnan(parse(list(map(clean, cells)), mark)) for mark in MARKS)
    file = np.tile(table.file[rows], len(texts))
    points, commas = (_in_files(table, file, only) for only in (point & ~comma, comma & ~point))
    return np.select([points & ~commas, commas & ~points], MARKS, "")


def _in_files(table: Table, file: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Whether each file has a marked cell."""
    return np.bincount(file[marked], minlength=len(table.files)) > 0


def _written(
    table: Table, column: str, decimal: str | None, marks: np.ndarray, exact: bool, shown: set[str]
) -> tuple[np.ndarray, str | None]:
    """A column of text as numbers. A mark that it has to assume is added to `shown`.

    That mark is also returned if it may be a thousands separator in every cell.
    """
    cells = table.cells(column)
    texts, filled = pa.array(cells.values, pa.string()), ~cells.among(GAPS)
    point, comma = (parse(texts, mark)[cells.codes] for mark in MARKS)
    neither = filled & np.isnan(point) & np.isnan(comma)
    if neither.any():
        table.refuse(
            column, cells.among(NOT_NUMBERS) & neither, "is not a finite number. Correct it."
        )
        fix = "Correct it, or name it in --missing-values, or the column in --categorical-columns."
        table.refuse(column, neither, f"is not a number, as this column's values must be. {fix}")
    if table.notation.by_cell and not decimal:
        return numbers_among(table, column, None), None
    no_point, no_comma = filled & np.isnan(point), filled & np.isnan(comma)
    if decimal:
        problem = "has another decimal mark than --decimal says. Use one mark throughout."
        table.refuse(column, no_point if decimal == "." else no_comma, problem)
        return point if decimal == "." else comma, None
    commas, points = (_in_files(table, table.file, only) for only in (no_point, no_comma))
    if (mixed := (commas & points)[table.file]).any():
        later = max(no_point & mixed, no_comma & mixed, key=lambda rows: rows.argmax())
        table.refuse(column, later, "has another decimal mark than the rows above. Use one mark.")
    mark = np.select([points, commas], MARKS, marks)[table.file]
    doubtful = filled & (mark == "") & (point != comma)
    assumed_mark = None
    if doubtful.any():
        used = set(np.where(abs(point) < abs(comma), ".", ",")[doubtful].tolist())
        # With three digits after the mark in every cell, the two readings standardise alike.
        alike = not exact and len(used) == 1 and (doubtful == filled).all()
        if used != {"."} or any(file.delimiter == ";" for file in table.files):
            if not alike:
                _refuse_doubtful(table, column, doubtful, point, comma)
            assumed_mark = min(used)
        shown |= used
        mark[doubtful] = used.pop()
    return np.where(mark == ",", comma, point), assumed_mark


def _parse_with_assumed_mark(table: Table, column: str, mark: str) -> np.ndarray:
    """Parse a column whose scale the training data left open, if every cell is written alike."""
    cells = table.cells(column)
    values, grouped = (parse(cells.values, m)[cells.codes] for m in (mark, MARKS[mark == "."]))
    table.refuse(
        column,
        ~cells.among(GAPS) & ~(abs(values) < abs(grouped)),
        f"is not written like 1{mark}234, as every training value was, and {mark!r} could be a "
        "decimal mark or a thousands separator there. Train again with --decimal . or --decimal ,",
    )
    return values


def _refuse_doubtful(
    table: Table, column: str, doubtful: np.ndarray, point: np.ndarray, comma: np.ndarray
) -> None:
    row, fix = doubtful.argmax(), "Give the file's decimal mark with --decimal . or --decimal ,"
    table.refuse(column, doubtful, f"could be {point[row]:g} or {comma[row]:g}. {fix}")
