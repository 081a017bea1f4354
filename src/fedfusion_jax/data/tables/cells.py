"""A table as Arrow columns, which knows the file and the line of each row."""

import dataclasses
import functools
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding.stored import Notation
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key

_ERRORS = {"#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
ABSENT = {"", "nan", "null", "n/a", "<na>", "\\n", "?", *_ERRORS}
DASHES = {"-", "--", "–", "—"}
NO_LABEL = ABSENT | DASHES | {"na"}  # but as a client or a category, NA is a region
GAPS = NO_LABEL | {"n.a.", "none", "nat", "."}  # in a column of numbers

# Integers as pandas, spreadsheets and numpy.savetxt write them. 1.000 could be a thousand.
_WHOLE = re.compile(r"[+-]?\d{1,15}([.,](0{1,2}|0{4,})|([.,]\d+)?[eE]\+0\d)")
_PLAIN = {  # invisible characters go, and full-width ones become ASCII
    **dict.fromkeys(map(ord, "\u200b\u2060\ufeff")),
    **{code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)},
}


def clean(value: Any) -> str:
    """A cell as text, without what cannot be seen. A list has bars between its items."""
    if isinstance(value, list):
        return "|".join(map(clean, value))
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    cell = "" if value is None else str(value)
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell.translate(_PLAIN))
    return " ".join(cell.split())


def shortest(cell: str) -> str:
    """The cell, or if it is a whole number, that number's usual spelling."""
    if _WHOLE.fullmatch(cell) and (value := float(cell.replace(",", "."))).is_integer():
        return str(int(value))
    return cell


def spelling_key(cell: str) -> str:
    """What the spellings of one name have in common: 1 and 1.0; Cat, cat and `cat.`"""
    return shortest(cell).casefold().removesuffix(".")


class Cells(NamedTuple):
    """A column as its distinct texts, and each row's position among them."""

    values: list[str]
    codes: np.ndarray

    def map(self, function: Callable[[str], Any], dtype: Any = object) -> np.ndarray:
        """`function` of each row's text. It is called once for each distinct one."""
        return np.fromiter(map(function, self.values), dtype, len(self.values))[self.codes]

    def among(self, texts: set[str]) -> np.ndarray:
        return self.map(lambda cell: cell.casefold() in texts, bool)

    def counts(self, rows: Any = slice(None)) -> dict[str, int]:
        """How many of `rows` hold each text, for those that occur."""
        counts = np.bincount(self.codes[rows], minlength=len(self.values)).tolist()
        return {cell: count for cell, count in zip(self.values, counts, strict=True) if count}


class File(NamedTuple):
    """Where some of a table's rows came from."""

    name: str
    unit: str = "row"  # what `Table.line` counts
    delimiter: str = ","
    unterminated: str | None = None  # the last column, if no line break follows its last cell
    site: str | None = None
    test: bool = False
    lacks: frozenset[str] = frozenset()  # columns that only other files have
    nested: tuple[str, ...] = ()  # columns of nested records, which are not read


@dataclasses.dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, pa.ChunkedArray]
    files: tuple[File, ...]
    file: np.ndarray  # each row's position in `files`
    line: np.ndarray
    notes: tuple[str, ...] = ()
    notation: Notation = dataclasses.field(default_factory=Notation)
    # By label column, the classes that the user or a first model names. They are never missing.
    declared: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    _cells: dict[tuple[str, bool], Cells] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of(
        cls, file: File, columns: dict[str, Any], line: np.ndarray, notes: Sequence[str]
    ) -> "Table":
        return cls(file.name, columns, (file,), np.zeros(len(line), np.int32), line, tuple(notes))

    def __len__(self) -> int:
        return len(self.line)

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for column in self.columns:
            spellings.setdefault(key(column), []).append(column)
        return spellings

    @property
    def test(self) -> np.ndarray:
        """Which rows come from a file of the test set."""
        return np.array([file.test for file in self.files])[self.file]

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name."""
        matches = [name] if name in self.columns else self._spellings.get(key(name), [])
        if len(matches) > 1:
            raise InputError(f"{self.source} has the columns {listed(matches)}. Rename one.")
        return matches[0] if matches else None

    def describe_columns(self) -> str:
        """Return the names of the columns for a message, with those that cannot be read."""
        if not (nested := sorted({name for file in self.files for name in file.nested})):
            return listed([*self.columns])
        unread = (
            f"{listed(nested)} (nested records such as chat messages: write them as plain text)"
        )
        return f"{listed([*self.columns])} and {unread}" if self.columns else unread

    def require(self, name: str, tested: bool = True) -> str:
        """Like `find`, for a column that every file, or every training file, has to have."""
        if (column := self.find(name)) is None:
            raise InputError(
                f"{self.source} has no column {name!r}. Its columns are {self.describe_columns()}."
            )
        for file in self.files:
            if column in file.lacks and (tested or not file.test):
                raise InputError(
                    f"{file.name} has no column {column!r}, and another file has. Give every "
                    "table the same columns, or name this one in --ignore-columns."
                )
        return column

    def cells(self, column: str, coded: bool = True) -> Cells:
        """The column as text. If it is `coded`, the codes for a missing value become empty."""
        if (column, coded) not in self._cells:
            values = self.columns[column]
            if pa.types.is_nested(values.type) or pa.types.is_null(values.type):
                raw, rows = values.to_pylist(), np.arange(len(self))
            else:
                found = pc.dictionary_encode(values, "encode").combine_chunks()
                raw, rows = found.dictionary.to_pylist(), found.indices.to_numpy()
            texts = list(map(clean, raw))
            if coded and (missing := set(map(spelling_key, self.notation.missing_values))):
                missing -= set(map(spelling_key, self.declared.get(column, ())))
                texts = ["" if spelling_key(text) in missing else text for text in texts]
            places: dict[str, int] = {}
            codes = np.array([places.setdefault(text, len(places)) for text in texts], np.int32)
            self._cells[column, coded] = Cells(list(places), codes[rows])
        return self._cells[column, coded]

    def with_classes(self, column: str, classes: Sequence[str]) -> "Table":
        """Return the table with `classes` declared for the label `column`."""
        return dataclasses.replace(self, declared={column: tuple(classes)}) if classes else self

    def find_declared(self, column: str) -> np.ndarray:
        """Return a mask of the rows whose cell in `column` is a declared class."""
        classes = {name.casefold() for name in self.declared.get(column, ())}
        return self.cells(column).among(classes - {""})

    def take(self, rows: np.ndarray) -> "Table":
        columns = {name: values.take(rows) for name, values in self.columns.items()}
        return dataclasses.replace(
            self, columns=columns, file=self.file[rows], line=self.line[rows]
        )

    def with_columns(self, columns: dict[str, pa.ChunkedArray]) -> "Table":
        return dataclasses.replace(self, columns=self.columns | columns) if columns else self

    def refuse(self, column: str, wrong: np.ndarray, problem: str) -> None:
        """Raise an error at the first row that is `wrong`, if any is."""
        if wrong.any():
            row = int(wrong.argmax())
            file, text = self.files[self.file[row]], clean(self.columns[column][row].as_py())
            place = f"{file.name}, {file.unit} {self.line[row]}, column {column!r}"
            raise InputError(f"{place}: {repr(text[:60]) if text else 'an empty cell'} {problem}")


def joined(source: str, parts: Sequence[Table], notation: Notation) -> Table:
    """The rows of all `parts`, each of one file, in the columns of those that are for training."""
    if len(parts) == 1:
        return dataclasses.replace(parts[0], notation=notation)
    names = {key(name): name for part in parts[::-1] for name in part.columns}
    trained = [name for part in parts if not part.files[0].test for name in part.columns]
    order = dict.fromkeys(
        name if name in parts[0].columns else names[key(name)] for name in trained
    )
    own = [{name: part.find(name) for name in order} for part in parts]
    columns = {}
    for name in order:
        pieces = [
            part.columns[found] if (found := spelt[name]) else pa.nulls(len(part))
            for part, spelt in zip(parts, own, strict=True)
        ]
        try:
            tables = [pa.table({name: piece}) for piece in pieces]
            columns[name] = pa.concat_tables(tables, promote_options="permissive")[name]
        except pa.ArrowException:  # such as numbers in one file and text in another
            texts = [list(map(clean, piece.to_pylist())) for piece in pieces]
            columns[name] = pa.chunked_array(texts, pa.string())
    files = [
        part.files[0]._replace(lacks=frozenset(name for name in order if not spelt[name]))
        for part, spelt in zip(parts, own, strict=True)
    ]
    file = np.repeat(np.arange(len(parts), dtype=np.int32), list(map(len, parts)))
    line = np.concatenate([part.line for part in parts])
    notes = tuple(note for part in parts for note in part.notes)
    return Table(source, columns, tuple(files), file, line, notes, notation)
