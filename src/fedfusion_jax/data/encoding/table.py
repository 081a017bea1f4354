"""A table's rows as model inputs. Columns are found by name, and each row is encoded alone."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.encoding.stored import Notation
from fedfusion_jax.data.encoding.tokenizer import Tokenizer
from fedfusion_jax.data.encoding.unfitted import Unfitted
from fedfusion_jax.data.tables import lists, prompts
from fedfusion_jax.data.tables.cells import ABSENT, Table, spelling_key
from fedfusion_jax.data.tables.dates import read_dates
from fedfusion_jax.data.tables.numbers import read_numbers
from fedfusion_jax.data.text import TextEncoder, tokenize

Numbers = Mapping[str, np.ndarray]  # by column, float64 with NaN in the gaps


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A column of numbers or dates, standardised. A gap becomes the mean of the training rows."""

    column: str
    mean: float = 0.0
    scale: float = 1.0
    flagged: bool = False  # whether a further feature is 1 where the value was missing
    low: float = 0.0  # the range of the training rows
    high: float = 0.0
    codes: tuple[float, ...] = ()  # values that stand for a gap
    dates: str | None = None  # the order in which dates are written, if they are dates

    def fitted(self, values: np.ndarray) -> "Numeric":
        """The same column, with the statistics of these training values."""
        gaps = np.isnan(values)
        known = np.zeros(1) if gaps.all() else values[~gaps]
        low, high = float(known.min()), float(known.max())
        mean, scale = float(known.mean()), float(known.std()) if high > low else 1.0
        return dataclasses.replace(
            self, mean=mean, scale=scale or 1.0, flagged=bool(gaps.any()), low=low, high=high
        )

    def far_outside(self, values: np.ndarray) -> np.ndarray:
        """Which values lie beyond the training range by more than half its width."""
        margin = (self.high - self.low) / 2
        return (values < self.low - margin) | (values > self.high + margin)


@dataclasses.dataclass(frozen=True)
class Indicators:
    """A 0 or 1 for each category of a column, or for each of its common words or tags."""

    column: str
    values: tuple[str, ...] = ()
    of: Literal["categorical", "text", "tags"] = "categorical"

    def items(self, cell: str) -> list[str]:
        """The cell's category, words or tags. Every kind of missing value is one category."""
        if self.of == "categorical":
            return ["" if cell.casefold() in ABSENT else spelling_key(cell)]
        return tokenize(cell) if self.of == "text" else list(map(spelling_key, lists.split(cell)))

    def encode(self, table: Table) -> np.ndarray:
        """(rows, values) bool."""
        texts, codes = table.cells(table.require(self.column))
        position = {value: at for at, value in enumerate(self.values)}
        marks = np.zeros((len(texts), len(self.values)), bool)
        for row, text in zip(marks, texts, strict=True):
            row[[position[item] for item in self.items(text) if item in position]] = True
        return marks[codes]


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """Turns rows into token ids if the only features are text, and otherwise into float32.

    The floats are the `numeric` columns, the `indicators`, the flags for gaps, and `unfitted`.
    """

    numeric: tuple[Numeric, ...] = ()
    indicators: tuple[Indicators, ...] = ()
    unfitted: Unfitted | None = None
    text_columns: tuple[str, ...] = ()
    text: TextEncoder | Tokenizer | None = None
    vectors: tuple[tuple[str, int], ...] = ()  # lists of so many numbers, each of which is a column
    fill: bool = True  # whether a missing number is filled in, and not refused
    notation: Notation = dataclasses.field(default_factory=Notation)
    reject_missing: bool = False  # whether a missing number is an error in prediction too

    def __call__(self, rows: Any) -> np.ndarray:
        from fedfusion_jax.data.encoding.compatibility import check_new_rows
        from fedfusion_jax.data.encoding.rows import as_table  # both import this module

        table = lists.expanded(as_table(rows, self.columns[0], self.notation), self.vectors)
        numbers, _ = self.read_columns(table)
        check_new_rows(self, table, numbers)
        return self.encode(table, numbers)

    @property
    def columns(self) -> list[str]:
        """The columns that a table needs."""
        places = {f"{name}[{at}]" for name, width in self.vectors for at in range(width)}
        names = [feature.column for feature in self.numeric]
        names += [feature.column for feature in self.indicators]
        names += [*self.text_columns, *(self.unfitted.columns if self.unfitted else ())]
        return [name for name in names if name not in places] + [name for name, _ in self.vectors]

    @property
    def names(self) -> tuple[str, ...]:
        """What each input stands for."""
        if self.text is not None:
            return self.text.names
        return (
            *(feature.column for feature in self.numeric),
            *(f"{each.column}={value}" for each in self.indicators for value in each.values),
            *(f"{feature.column} is missing" for feature in self.numeric if feature.flagged),
            *(self.unfitted.names if self.unfitted else ()),
        )

    def read_columns(
        self, table: Table, decimal: str | None = None, lenient: bool = False
    ) -> tuple[dict[str, np.ndarray], "TableEncoder"]:
        """Read the `numeric` columns.

        Args:
            table: a table whose vectors have been expanded.
            decimal: the decimal mark that the user gave, if any.
            lenient: see `read_dates`.

        Returns:
            The values by column, and this encoder with the decimal mark, the order of dates and
            the missing-value codes of `table`, for a model that goes on to train on it.

        Raises:
            InputError: if a cell cannot be read as the training data's were.
        """
        plain = [table.require(each.column) for each in self.numeric if not each.dates]
        columns, shown = read_numbers(table, plain, decimal)
        plain_values, numbers, numeric = iter(columns), {}, []
        for each in self.numeric:
            if each.dates:
                column = table.require(each.column)
                values, order = read_dates(table, column, each.dates, lenient=lenient)
            else:
                values, order = next(plain_values), None
            numbers[each.column] = without_codes(values, each.codes)
            numeric.append(dataclasses.replace(each, dates=order))
        notation = dataclasses.replace(
            self.notation,
            header=shown.header or self.notation.header,
            missing_values=shown.missing_values,
            decimal=shown.decimal or self.notation.decimal,
        )
        return numbers, dataclasses.replace(self, numeric=tuple(numeric), notation=notation)

    def encode(self, table: Table, numbers: Numbers, decimal: str | None = None) -> np.ndarray:
        """The table's rows, given its `numbers`."""
        if self.text is not None:
            return self.text(sentences(table, self.text_columns, isinstance(self.text, Tokenizer)))
        width = len(self.names)
        check_size(f"The {width} features of {table.source}", 4 * width * len(table))
        x, start = np.empty((len(table), width), np.float32), 0
        for block in self._blocks(table, numbers, decimal):
            x[:, start : start + block.shape[1]] = block
            start += block.shape[1]
        return x

    def _blocks(self, table: Table, numbers: Numbers, decimal: str | None) -> Iterator[np.ndarray]:
        standardised = np.empty((len(self.numeric), len(table)), np.float32)
        for row, each in zip(standardised, self.numeric, strict=True):
            column, gaps = table.require(each.column), np.isnan(numbers[each.column])
            if not self.fill:
                problem = "is not a finite number. Correct it, or use --missing fill or drop."
                table.refuse(column, gaps, problem)
            scaled = np.where(gaps, 0, (numbers[each.column] - each.mean) / each.scale)
            huge = np.abs(scaled) > np.finfo(np.float32).max
            table.refuse(column, huge, "is too large for a feature. Correct it.")
            row[:] = scaled
        yield standardised.T
        yield from (each.encode(table) for each in self.indicators)
        yield from (
            np.isnan(numbers[each.column])[:, None] for each in self.numeric if each.flagged
        )
        if self.unfitted:
            yield from self.unfitted.encode(table, decimal)


def without_codes(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """`values` with NaN in place of the `codes`."""
    return np.where(np.isin(values, codes), np.nan, values) if codes else values


def sentences(table: Table, columns: Sequence[str], as_written: bool) -> np.ndarray:
    """Each row's text in these columns, with a space between them.

    A pretrained model's tokeniser needs it `as_written`, with its own line breaks and punctuation.
    It gets several columns as a dictionary for each row, and encodes two as a pair.
    """

    def read(column: str) -> np.ndarray:
        plain = table.cells(column).map(str)
        if not as_written:
            return plain
        written = prompts.as_written(table, column, ())
        return np.where(plain == "", plain, written)  # a code for a missing value is no text

    first, *others = map(read, map(table.require, columns))
    if as_written and others:
        rows = zip(first, *others, strict=True)
        return np.fromiter((dict(zip(columns, row, strict=True)) for row in rows), object)
    return sum((" " + texts for texts in others), first)
