"""A table's files as columns, however they were saved."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from fedfusion_jax.data.checks import listed, read_text
from fedfusion_jax.data.folders import DataFile
from fedfusion_jax.data.tables.arrow import read_parquet
from fedfusion_jax.data.tables.cells import File, Table, clean
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import Row, iterate_rows, key

_MEMORY_PER_BYTE = 6
_CELLS_AT_ONCE = 20_000
_FILLER = "-–— \t\xa0"  # a row of nothing else is blank, a rule, or says that there are no units
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average):?", re.IGNORECASE)

Columns = tuple[list[pa.ChunkedArray], np.ndarray]  # of text, and the line of each row


class MissingColumnError(InputError):
    """A file's header lacks the column by which it is found."""


def read_file(
    file: DataFile, keys: dict[str, str], anchor: str, advice: str, columns: Sequence[str]
) -> Table:
    """A Parquet file, or a delimited one whose header names the column `anchor`.

    With `columns`, the file needs no header, as these are its names. `keys` are further columns,
    with one value each.
    """
    if file.path.suffix.lower() != ".parquet":
        names = [] if columns or key(anchor) in map(key, keys) else [anchor]
        table = _read_delimited(file.path, names, advice, columns)
    elif columns:
        raise InputError(f"{file.path} names its own columns. Leave out --columns.")
    else:
        table = read_parquet(file.path)
    keys = {name: value for name, value in keys.items() if not table.find(name)}
    table = table.with_columns(
        {name: pa.chunked_array([pa.repeat(value, len(table))]) for name, value in keys.items()}
    )
    return dataclasses.replace(
        table, files=(table.files[0]._replace(site=file.site, test=file.test),)
    )


def _read_delimited(path: Path, names: list[str], advice: str, columns: Sequence[str]) -> Table:
    notes: list[str] = []
    text = read_text(path, notes, _MEMORY_PER_BYTE)
    rows, delimiter = iterate_rows(path, text, names, len(columns), padded=True)
    terminated = text.endswith(("\n", "\r", '"'))
    top = (row for row in rows if "".join(row[1]).strip(_FILLER))
    first_line, first = next(top, (1, []))
    while len(columns) > 2 and not any(first[1:]) and any(map(str.isalpha, "".join(first))):
        first_line, first = next(top, (1, []))  # a spreadsheet pads a title with empty cells
    header = list(map(clean, first[1:] if delimiter == " " and first[:1] == ["#"] else first))
    named_by, above = f"the header on line {first_line}", first_line
    if columns and sorted(map(key, filter(None, header))) != sorted(map(key, columns)):
        if first_line > 1:
            notes.append(f"What is above line {first_line} of {path.name} is taken for a title.")
        header, named_by, above = list(map(clean, columns)), "--columns", first_line - 1
        rows = chain([(first_line, first)], rows)
        if not all(header):
            raise InputError("--columns holds an empty name. Name every column.")
    elif not any(header) or (names and key(names[0]) not in map(key, header)):
        raise MissingColumnError(
            f"{path} has no column {listed(names)}: line {first_line} has {listed(header)}. The "
            "file needs a header row, with commas, semicolons, tabs, bars or spaces between the "
            f"names. {advice}".strip()
        )
    unterminated = None if terminated else header[-1] or None
    while not header[-1]:
        header.pop()
    examples = _examples(path, rows, header, named_by, delimiter)
    cells, lines = _regular(text, above, header, delimiter) or _columns(examples, len(header))
    if not len(lines):
        raise InputError(f"{path} has no rows below its header. Add some.")
    column, title = next((c, title) for c in cells if (title := c[-1].as_py()))
    if _TOTAL.fullmatch(title) and pc.index(column, title).as_py() == len(lines) - 1:
        raise InputError(f"{path}, line {lines[-1]}: {title!r} begins a summary row. Remove it.")
    by_name = {}
    for number, (name, values) in enumerate(zip(header, cells, strict=True), 1):
        if name in by_name:
            raise InputError(f"{path}, line {first_line}: {name!r} names two columns. Rename one.")
        if name:
            by_name[name] = values
        elif pc.max(values).as_py():
            notes.append(f"Column {number} of {path.name} has no name and is not used.")
    return Table.of(File(str(path), "line", delimiter, unterminated), by_name, lines, notes)


def _regular(text: str, above: int, header: list[str], delimiter: str) -> Columns | None:
    """The columns, if each line after those `above` is one example. Arrow then reads them several
    times faster than `_columns`, but it can neither skip other lines nor say which one is wrong."""
    quotes = text.count('"')
    if quotes and (quotes % 2 or delimiter == "\t" or ' "' in text):
        return None
    names = list(map(str, range(len(header))))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text.encode()),
            pyarrow.csv.ReadOptions(skip_rows=above, column_names=names, block_size=2**24),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    if delimiter == " " or len(table) != text.count("\n", 0, -1) + 1 - above:
        return None
    columns = [pc.ascii_trim_whitespace(column) for column in table.columns]
    others = np.arange(len(table))  # the rows that may be blank, or may repeat the header
    for name, column in zip(header, columns, strict=True):
        cells = pc.utf8_lower(pc.utf8_trim(column.take(others), _FILLER + "\ufeff"))
        others = others[np.asarray(pc.is_in(cells, pa.array(["", name.lower()])))]
    return None if len(others) else (columns, above + 1 + np.arange(len(table)))


def _examples(
    path: Path, rows: Iterable[Row], header: list[str], named_by: str, delimiter: str
) -> Iterator[Row]:
    """The rows that hold examples, each as wide as the header."""
    width, names = len(header), list(map(key, header))
    for line, cells in rows:
        start = cells[0].strip(_FILLER + "\ufeff") if cells else ""
        if len(cells) == width and start and start.casefold() != header[0].casefold():
            yield line, cells
            continue
        comment = len(cells) < width and start.startswith("#")
        if comment or not clean("".join(cells)).strip(_FILLER):
            continue
        if len(cells) < width or clean("".join(cells[width:])):
            fix = (
                "Complete or remove the row; if it is the last, the file may be truncated."
                if len(cells) < width
                else f"Name every column, and put quotes around values that contain {delimiter!r}."
            )
            raise InputError(
                f"{path}, line {line}: the row has {len(cells)} cells, but {named_by} "
                f"names {width} columns. {fix}"
            )
        if any(key(cell) != name for cell, name in zip(cells, names, strict=False)):
            yield line, cells[:width]  # and not the header, which joined files repeat


def _columns(rows: Iterator[Row], width: int) -> Columns:
    """The rows as columns."""
    columns: list[list[pa.Array]] = [[] for _ in range(width)]
    lines: list[int] = []

    def block() -> pa.Array:
        some = list(islice(rows, 1 + _CELLS_AT_ONCE // width))
        lines.extend(line for line, _ in some)
        return pa.array([cells for _, cells in some], pa.list_(pa.string())).values

    # Small blocks keep few Python objects alive, and large chunks keep Arrow's calls few.
    while len(cells := pa.concat_arrays([block() for _ in range(50)])):
        for at, column in enumerate(columns):
            column.append(pc.ascii_trim_whitespace(cells.take(np.arange(at, len(cells), width))))
    return [pa.chunked_array(column, pa.string()) for column in columns], np.array(lines)
