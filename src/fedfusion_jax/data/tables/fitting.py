"""A table's features: read once, and then fitted on the training rows alone."""

import collections
import dataclasses
from typing import NamedTuple

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding.table import (
    Indicators,
    Numeric,
    TableEncoder,
    sentences,
    without_codes,
)
from fedfusion_jax.data.encoding.tokenizer import Tokenizer, tokenizer_of
from fedfusion_jax.data.encoding.unfitted import Unfitted
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.study import FILL, REFUSE, Study
from fedfusion_jax.data.tables import lists
from fedfusion_jax.data.tables.cells import ABSENT, GAPS, Table, spelling_key
from fedfusion_jax.data.tables.codes import find_codes
from fedfusion_jax.data.tables.dates import read_dates
from fedfusion_jax.data.tables.kinds import MAX_CATEGORIES, Kind
from fedfusion_jax.data.tables.numbers import numbers_among, read_numbers
from fedfusion_jax.data.tables.units import read_unit
from fedfusion_jax.data.text import text_encoder
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key

MAX_WORDS = 1000
_TITLES: dict[Kind, str] = {
    "numeric": "Numeric columns, standardised",
    "date": "Dates, as standardised days",
    "vector": "Lists of numbers, as a column for each place",
    "categorical": "Categorical columns, one-hot",
    "tags": "Lists, as a 0 or 1 for each common item",
    "text": "Text columns",
    "unfitted": "Squashed or hashed cell by cell, for privacy",
    "identifier": "Not used, as every row has its own value",
    "group": "Not used, as they are ids",
    "empty": "Not used, as they are empty",
    "unknown": "Not used, as the first model or the public data lacks them",
}


class Features(NamedTuple):
    """A table's features, before their statistics are known unless the encoder is `ready`."""

    table: Table  # with its vectors expanded
    encoder: TableEncoder
    numbers: dict[str, np.ndarray]
    ready: bool

    def take(self, rows: np.ndarray) -> "Features":
        numbers = {column: values[rows] for column, values in self.numbers.items()}
        return self._replace(table=self.table.take(rows), numbers=numbers)

    def named(self) -> list[str]:
        """The columns that are not read as numbers."""
        names = [each.column for each in self.encoder.indicators]
        names += self.encoder.unfitted.columns if self.encoder.unfitted else ()
        return list(map(self.table.require, [*names, *self.encoder.text_columns]))

    def gaps(self) -> dict[str, np.ndarray]:
        """By column, the rows that have no value."""
        gaps = {column: np.isnan(values) for column, values in self.numbers.items()}
        kinds = {each.column: each.of for each in self.encoder.indicators}
        for column in (column for column in self.named() if kinds.get(column) != "tags"):
            marks = ABSENT | {"na"} if kinds.get(column) == "categorical" else ABSENT
            gaps[column] = self.table.cells(column).among(GAPS if self.encoder.unfitted else marks)
        return gaps

    def content(self) -> list[np.ndarray]:
        """Columns that are equal in two rows if their features are."""
        columns = list(self.numbers.values())
        categories = {e.column for e in self.encoder.indicators if e.of != "text"}
        for column in self.named():
            if self.encoder.unfitted:  # a column's type must not decide which rows are equal
                columns.append(self.table.cells(column).map(spelling_key))
                continue
            cells = self.table.cells(column)
            texts = [text.casefold() for text in cells.values]
            values = np.unique(texts, return_inverse=True)[1] if column in categories else None
            columns.append((np.array(texts, object) if values is None else values)[cells.codes])
        return columns


def read_features(
    table: Table, kinds: dict[str, Kind], options: TableOptions, study: Study
) -> Features:
    """The features of the stored encoder, or else those of the columns with these kinds."""
    fill, reject_missing = options.missing == FILL, options.missing == REFUSE
    if stored := study.stored(TableEncoder):
        table = lists.expanded(table, stored.vectors)
        numbers, encoder = stored.read_columns(table, options.decimal, lenient=not study.strict)
        numeric = list(encoder.numeric)
        for at, each in enumerate(numeric):
            if not each.dates and each.far_outside(values := numbers[each.column]).any():
                codes = find_codes(each.column, values, table, study)
                numbers[each.column] = without_codes(values, codes)
                numeric[at] = dataclasses.replace(each, codes=each.codes + codes)
        encoder = dataclasses.replace(
            encoder, numeric=tuple(numeric), fill=fill, reject_missing=reject_missing
        )
        return Features(table, encoder, numbers, ready=True)

    def of(*wanted: Kind) -> list[str]:
        return [table.require(column) for column, kind in kinds.items() if kind in wanted]

    vectors = tuple((c, lists.common_length(lists.vectors(table, c))) for c in of("vector"))
    for column in (column for column, width in vectors if not width):
        raise InputError(f"The lists in {column!r} differ in length. Name it in --ignore-columns.")
    if study.private:  # the first file's order and spelling are one client's
        vectors = tuple(sorted((key(column), width) for column, width in vectors))
    table = lists.expanded(table, vectors)
    places = [f"{column}[{at}]" for column, width in vectors for at in range(width)]
    encoder = TableEncoder(
        vectors=vectors, fill=fill, notation=table.notation, reject_missing=reject_missing
    )
    if not of("numeric", "date", "vector", "categorical", "tags", "unfitted"):
        columns = tuple(sorted(map(key, of("text"))) if study.private else of("text"))
        return Features(table, dataclasses.replace(encoder, text_columns=columns), {}, False)
    if study.private:
        units: dict[str, str] = {}
        for column in of("unfitted"):
            values = numbers_among(table, column, options.decimal)
            find_codes(column, values, table, study)
            units |= {key(column): read_unit(table, column, values)} if study.strict else {}
        notation = dataclasses.replace(table.notation, units=tuple(sorted(units.items())))
        names = [*of("unfitted", "categorical", "text"), *places]
        unfitted = Unfitted.of(names, of("categorical", "text"), bool(of("text")))
        encoder = dataclasses.replace(encoder, unfitted=unfitted, notation=notation)
        return Features(table, encoder, {}, True)

    plain = [*of("numeric"), *places]
    columns_read, notation = read_numbers(table, plain, options.decimal, exact=False)
    if notation.assumed_marks and study.strict:  # an assumed mark says nothing of other columns
        notation = dataclasses.replace(notation, decimal=None)
    numbers, numeric = dict(zip(plain, columns_read, strict=True)), []
    for column in [*of("numeric", "date"), *places]:
        if column in numbers:
            codes = find_codes(column, numbers[column], table, study)
            numbers[column] = without_codes(numbers[column], codes)
            numeric.append(Numeric(column, codes=codes))
        else:
            numbers[column], order = read_dates(table, column, lenient=not study.strict)
            numeric.append(Numeric(column, dates=order))
    encoder = dataclasses.replace(
        encoder,
        numeric=tuple(numeric),
        indicators=(
            *(Indicators(column) for column in of("categorical")),
            *(Indicators(column, of="tags") for column in of("tags")),
            *(Indicators(column, of="text") for column in of("text")),
        ),
        notation=notation,
    )
    return Features(table, encoder, numbers, ready=False)


def fit(features: Features, rows: np.ndarray, study: Study) -> TableEncoder:
    """The encoder with the statistics, categories and words of the training `rows`."""
    table, encoder, numbers, ready = features
    if ready and not isinstance(encoder.text, Tokenizer):  # whose length may be changed
        return encoder
    if encoder.text_columns:
        texts = sentences(table, encoder.text_columns, tokenizer_of(study) is not None)
        return dataclasses.replace(encoder, text=text_encoder(study, texts[rows]))
    return dataclasses.replace(
        encoder,
        numeric=tuple(each.fitted(numbers[each.column][rows]) for each in encoder.numeric),
        indicators=tuple(_with_values(each, table, rows) for each in encoder.indicators),
    )


def _with_values(feature: Indicators, table: Table, rows: np.ndarray) -> Indicators:
    counts: collections.Counter[str] = collections.Counter()
    for cell, count in table.cells(feature.column).counts(rows).items():
        for item in feature.items(cell):
            counts[item] += count
    if feature.of != "categorical":
        commonest = sorted(counts, key=lambda item: (-counts[item], item))[:MAX_WORDS]
        return dataclasses.replace(feature, values=tuple(commonest))
    if len(counts) > MAX_CATEGORIES:
        raise InputError(
            f"Column {feature.column!r} has {len(counts)} categories, and the limit is "
            f"{MAX_CATEGORIES}. Merge some, or name it in --ignore-columns or --group-column."
        )
    return dataclasses.replace(feature, values=tuple(sorted(counts)))


def describe(features: Features, kinds: dict[str, Kind], encoder: TableEncoder) -> str:
    """What was made of each column, for the user."""
    if encoder.unfitted:
        kinds = {c: "unfitted" if k in ("categorical", "text") else k for c, k in kinds.items()}
    parts = [
        f"{title}: {listed(columns, 8)}."
        for kind, title in _TITLES.items()
        if (columns := [column for column in kinds if kinds[column] == kind])
    ]
    if gaps := [feature.column for feature in encoder.indicators if "" in feature.values]:
        parts.append(f"Missing values are a category of their own in {listed(gaps)}.")
    if gaps := [column for column, values in features.numbers.items() if np.isnan(values).any()]:
        parts.append(
            f"Gaps in {listed(gaps)} are filled with the training rows' mean, and flagged where "
            "those rows have any; --missing drop leaves such rows out."
        )
    return " ".join([*parts, encoder.text.describe()] if encoder.text else parts)
