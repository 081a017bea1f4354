"""Columns as model inputs with nothing fitted, not even whether a column holds numbers."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from fedfusion_jax.data.tables.cells import GAPS, Table, spelling_key
from fedfusion_jax.data.tables.dates import DATE, read_dates
from fedfusion_jax.data.tables.numbers import is_numeric, numbers_among
from fedfusion_jax.data.tables.units import read_unit
from fedfusion_jax.data.text import bucket, tokenize
from fedfusion_jax.textfiles import key

_BUCKETS_PER_COLUMN, _MOST_BUCKETS = 64, 1024
_YEAR_2000 = 10_957  # days since 1970


@dataclasses.dataclass(frozen=True)
class Unfitted:
    """Encodes each cell by what it holds: a number or a date, a gap, or anything else.

    A number becomes its inverse hyperbolic sine, and waves over its logarithm. A change of units
    only shifts the waves, so they tell values apart as well in grams as in tonnes. Other text sets
    one of the shared `buckets`, by its hash, or if it has three words or more, one for each word.
    """

    columns: tuple[str, ...]
    categorical: tuple[str, ...]  # those of `columns` whose numbers are only names
    buckets: int
    frequencies: tuple[float, ...] = (0.3, 1.0, 3.0, 9.0, 27.0, 81.0)  # the last resolves 1%

    @classmethod
    def of(cls, columns: list[str], categorical: list[str], with_text: bool) -> "Unfitted":
        """The encoder for these columns, whatever their order and spelling."""
        buckets = _MOST_BUCKETS if with_text else _BUCKETS_PER_COLUMN * len(columns)
        names = (tuple(sorted(map(key, each))) for each in (columns, categorical))
        return cls(next(names), next(names), min(buckets, _MOST_BUCKETS))

    @property
    def names(self) -> tuple[str, ...]:
        """What each input stands for."""
        waves = [f"{wave} {f:g}" for wave in ("sine", "cosine") for f in self.frequencies]
        parts = ("squashed", *waves, "missing")
        own = (f"{c} {part}" for c in self.columns if c not in self.categorical for part in parts)
        return (*own, *(f"hash {at}" for at in range(self.buckets)))

    def encode(self, table: Table, decimal: str | None) -> Iterator[np.ndarray]:
        """The inputs, as blocks of (rows, inputs)."""
        hashed = np.zeros((len(table), self.buckets), bool)
        for name in self.columns:
            column = table.require(name)
            words = np.ones(len(table), bool)
            if name not in self.categorical:
                values = _numbers(table, column, decimal)
                gaps = words = np.isnan(values)
                if gaps.any() and not is_numeric(table.columns[column].type):
                    gaps = table.cells(column).among(GAPS)
                words = words & ~gaps
                yield np.column_stack([self._squashed(np.nan_to_num(values)), gaps])
            if words.any():
                texts, codes = table.cells(column)
                used, rows = np.unique(codes[words], return_inverse=True)
                marks = np.zeros((len(used), self.buckets), bool)
                for row, at in zip(marks, used, strict=True):
                    row[[bucket(f"{name}={item}", self.buckets) for item in _items(texts[at])]] = 1
                hashed[words] |= marks[rows]
        yield hashed

    def _squashed(self, values: np.ndarray) -> np.ndarray:
        sign = np.sign(values)[:, None]
        phase = np.log(np.where(values == 0, 1, np.abs(values)))[:, None] * self.frequencies
        waves = sign * np.hstack([np.sin(phase), np.cos(phase)]) / 2
        return np.column_stack([np.arcsinh(values).clip(-30, 30) / 3, waves])


def _numbers(table: Table, column: str, decimal: str | None) -> np.ndarray:
    """The column's numbers, and its dates in years since 2000."""
    values = numbers_among(table, column, decimal)
    if key(column) in dict(table.notation.units):
        read_unit(table, column, values)
    if is_numeric(table.columns[column].type) or not np.isnan(values).any():
        return values
    if not any(map(DATE.fullmatch, table.cells(column).values)):
        return values
    years = (read_dates(table, column, strict=False)[0] - _YEAR_2000) / 365.25
    return np.where(np.isnan(values), years, values)


def _items(text: str) -> list[str]:
    if text.casefold() in GAPS:
        return [""]
    words = [token for token in tokenize(text) if token.isalnum()]
    return words if len(words) >= 3 or "|" in text else [spelling_key(text)]
