"""CSV files that are safe to open in a spreadsheet, and still readable once it has saved them."""

import codecs
import csv
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedfusion_jax import textfiles
from fedfusion_jax.errors import InputError
from fedfusion_jax.files import atomic_write, write_text
from fedfusion_jax.results.layout import format_number

_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")


def escape(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    Text that starts with an apostrophe gets one too, so that no two texts share a cell.
    """
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(tuple("=+-@'"))
    return f"'{text}" if risky and not _NEGATIVE_NUMBER.fullmatch(text) else text


def write_sheet(path: Path, columns: Sequence[str], parts: Sequence[Mapping[str, Any]]) -> None:
    """Write each part's rows. Its columns are arrays or single values, and those it lacks `nan`."""
    frames = [pd.DataFrame({name: _cells(x) for name, x in part.items()}) for part in parts]
    frame = pd.concat([pd.DataFrame(columns=columns), *frames]).rename(columns=escape)
    write_text(path, frame.to_csv(index=False, na_rep="nan", lineterminator="\n"))


def stream_sheet(path: Path, chunks: Iterable[Mapping[str, np.ndarray]]) -> None:
    """Write chunks of rows that all have the same columns, holding one chunk's text at a time."""
    with atomic_write(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file), lineterminator="\n")
        for index, chunk in enumerate(chunks):
            if not index:
                writer.writerow(map(escape, chunk))
            writer.writerows(zip(*map(_cells, chunk.values()), strict=True))


def _cells(values: Any) -> Any:
    kind = np.asarray(values).dtype.kind
    text = format_number if kind == "f" else escape if kind in "OU" else "{:d}".format
    return np.array([*map(text, values.tolist())], object) if np.ndim(values) else text(values)


def damaged(path: Path, cause: str) -> InputError:
    """The error for a result file that is not as the run left it."""
    return InputError(f"{path} is damaged or was edited ({cause}). Restore the original file.")


@dataclass(frozen=True)
class Sheet:
    """Some columns of a CSV file as text, indexed by line."""

    path: Path
    cells: pd.DataFrame

    def numbers(self, column: str) -> np.ndarray:
        """A column of floats. Spreadsheets add no thousands separators, so a comma is decimal."""
        text = self.cells[column].str.normalize("NFKC").str.strip().str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce")
        self.require(values.notna() | (text.str.lower() == "nan"), column, "a number")
        return values.to_numpy(float)

    def integers(self, column: str, least: int = 0) -> np.ndarray:
        """A column of whole numbers."""
        values = self.numbers(column)
        self.require((abs(values) < 2**53) & (values == values.round()), column, "a whole number")
        self.require(values >= least, column, f"{least} or more")
        return values.astype(np.int64)

    def positions(self, column: str, names: Sequence[str]) -> np.ndarray:
        """The position in `names` of each cell's text, or -1 where it is none of them."""
        exact = {escape(name): at for at, name in enumerate(names)}
        loose = {_loosely(name): at for at, name in enumerate(names)}
        codes, cells = self.cells[column].factorize()
        return np.array([exact.get(c, loose.get(_loosely(c), -1)) for c in cells], int)[codes]

    def require(self, valid: Any, column: str, expected: str) -> None:
        """Refuse the first row that is not `valid`."""
        for line, cell in self.cells[column][~valid].items():
            raise damaged(self.path, f"line {line}: {column} is {cell!r}, not {expected}")


def read_sheet(path: Path, columns: Sequence[str], further: Sequence[str] = ()) -> Sheet:
    """Read `columns`, by which the header is found, and `further` ones that users named."""
    try:
        text, _ = textfiles.decode(path, path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    every_row, _ = textfiles.iterate_rows(path, text, columns)
    (_, header), *rows = [(line, row) for line, row in every_row if "".join(row).strip()]
    places = {}
    for name in (*columns, *further):
        exact = [at for at, cell in enumerate(header) if cell == escape(name)]
        found = exact or np.flatnonzero([textfiles.key(c) == textfiles.key(name) for c in header])
        if len(found) != 1:
            raise damaged(path, f"no header row names {name} once")
        places[name] = found[0]
    least, most = max(places.values()) + 1, np.flatnonzero([c.strip() for c in header])[-1] + 1
    for line, row in rows:
        if len(row) < least or "".join(row[most:]).strip():
            raise damaged(path, f"line {line} has {len(row)} cells, not {most}")
    cells = {name: [row[at] for _, row in rows] for name, at in places.items()}
    return Sheet(path, pd.DataFrame(cells, [line for line, _ in rows], dtype=str))


def _loosely(name: str) -> str:
    """A name without what saving it again may change: padding and the form of its accents."""
    return unicodedata.normalize("NFC", name.strip())
