"""What kind of feature each column is, and which rows belong together."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa

from fedfusion_jax.data.splits import linked
from fedfusion_jax.data.tables import lists
from fedfusion_jax.data.tables.cells import ABSENT, Table, spelling_key
from fedfusion_jax.data.tables.dates import DATE
from fedfusion_jax.data.tables.numbers import NOT_NUMBERS, are_numbers
from fedfusion_jax.data.text import tokenize
from fedfusion_jax.textfiles import key

Kind = Literal[
    "numeric", "date", "vector", "categorical", "tags", "text", "unfitted",
    "identifier", "group", "empty", "unknown",
]  # fmt: skip
UNUSED = ("identifier", "group", "empty")
MAX_CATEGORIES = 1000

_TEXT_NAMES = {"text", "sentence", "review", "tweet"}
_ID_NAME = re.compile(r"(?i:(.*[\s_-])?id|index|unnamed: 0)|.*[a-z]I[dD]")
_PERSON = "patient|subject|participant|person|user|customer|student|speaker|animal"
_HOLDER = f"{_PERSON}|pat|pt|u?subj|respondent|member|household|hh|donor|employee"
_OTHER_ID_NAME = re.compile(
    rf"({_HOLDER}|case|record|study|account)(id|no\.?|nr|nbr|num|number|code|key|#)"
    rf"|({_PERSON})(name)?|id({_PERSON}).*|.*(uuid|guid|identifier|\.id)|mrn|seqn|[puer]id"
)
_ROW_NUMBER = ("id", "index", "unnamed:0")
_ID_VALUE = re.compile(r"(\D+)\d{3,}|[\da-f]{8}[\da-f-]{8,}")  # P0042, or a hash
_FRACTION = re.compile(r"\.\d*[1-9]")
_LEAST_GROUPS = 5
_SAMPLE = 1000  # rows


def kinds_of(table: Table, columns: Sequence[str], format_2: bool) -> dict[str, Kind]:
    """Each column's kind, by its name and its cells."""
    sample = table.take(np.arange(0, len(table), 1 + len(table) // _SAMPLE))
    return {column: _kind(table, sample, column, format_2) for column in columns}


def kind_by_name(table: Table, column: str) -> Kind:
    """The column's kind under privacy, where its cells must have no say."""
    if _ID_NAME.fullmatch(column) or _OTHER_ID_NAME.fullmatch(key(column)):
        return "identifier" if key(column) in ("index", "unnamed:0") else "group"
    if lists.is_array(table.columns[column].type):
        return "vector"
    return "text" if key(column) in _TEXT_NAMES else "unfitted"


def by_likelihood(column: str) -> tuple[bool, bool, str]:
    """A key that sorts ids by name: a person's first, and a bare `id` last."""
    return not is_person(column), key(column) == "id", key(column)


def is_person(column: str) -> bool:
    """Whether an id's name says that it stands for a patient or the like."""
    return bool(re.search(f"{_PERSON}|^(({_HOLDER})(id|no|nr|num)|mrn|seqn|pid)", key(column)))


def is_subject_id(column: str, texts: Sequence[str]) -> bool:
    """Return whether `column` identifies a subject, unlike `patient_type_id` or `animal`."""
    name = key(column)
    if re.fullmatch(_PERSON, name):
        return any(map(str.isdigit, "".join(texts)))
    suffixes = r"id|no\.?|nr|nbr|num|number|code|key|#|name|uuid|guid|identifier|\.id"
    subject = rf"(.*({_PERSON})|{_HOLDER}|case|account)({suffixes})|id({_PERSON})|mrn|seqn|[pu]?id"
    return bool(re.fullmatch(subject, name))


def group_names(table: Table, column: str) -> np.ndarray:
    """Each row's group, by its cell in `column`. A row with a gap there is a group of its own."""
    cells = table.cells(column, coded=False)
    names = cells.map(spelling_key)
    for row in np.flatnonzero(cells.among(ABSENT | {"na"}) | (names == "")):
        names[row] = f"\n{row}"  # no cell holds a line break
    return names


def groups_of(table: Table, columns: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Groups that keep the ids in `columns` together, and the columns for which that could be done.

    A person's ids come first, and then the finest. Others join them while enough groups are left.
    """
    first, *others = sorted(
        columns, key=lambda column: (not is_person(column), -len(table.cells(column, False).values))
    )
    group, used = group_names(table, first), [first]
    for column in others:
        if (coarser := linked(group, group_names(table, column))) is not None:
            group, used = coarser, [*used, column]
    return group, used


def _kind(table: Table, sample: Table, column: str, format_2: bool) -> Kind:
    filled = _filled(sample, column) or _filled(table, column)
    if not filled:
        return "empty"
    texts, counts = list(filled), np.array(list(filled.values()))
    if not format_2 and (
        pa.types.is_nested(table.columns[column].type)
        or all(text[0] + text[-1] == "[]" and not text.isalpha() for text in texts)
    ):
        vectors = lists.vectors(table, column)
        measured = vectors is not None and any(map(_FRACTION.search, texts))
        return "vector" if measured or lists.common_length(vectors) else "tags"
    named = _ID_NAME.fullmatch(column) or (not format_2 and _OTHER_ID_NAME.fullmatch(key(column)))
    if named and (kind := _id_kind(table, column, texts, format_2)):
        return kind
    if 2 * counts[are_numbers(texts)].sum() >= counts.sum():
        return "numeric"
    if not format_2 and 2 * counts[[*map(bool, map(DATE.fullmatch, texts))]].sum() >= counts.sum():
        return "date"
    filled = _filled(table, column)
    rows = sum(filled.values())
    varied = 2 * len(filled) > rows or len(filled) > MAX_CATEGORIES
    words = np.mean([sum(map(str.isalpha, tokenize(text))) for text in list(filled)[:1000]])
    if key(column) in _TEXT_NAMES or (varied and words >= 3):
        return "text"
    if len(filled) == rows >= 20:
        return "identifier"
    prefixes = {match and (match[1] or "") for match in map(_ID_VALUE.fullmatch, texts)}
    coded = len(prefixes) == 1 and None not in prefixes and len(filled) >= 30
    return "group" if coded and not format_2 else "categorical"


def _id_kind(table: Table, column: str, texts: list[str], format_2: bool) -> Kind | None:
    """The kind of a column that is named like an id, unless its cells say that it is none."""
    cells = table.cells(column)
    pairs = table.file.astype(np.int64) * len(cells.values) + cells.codes
    unique = len(np.unique(pairs[~cells.among(NOT_NUMBERS)])) == len(table)
    numbered = all(spelling_key(text).isdigit() for text in texts)
    row_numbers = numbered and key(column) in _ROW_NUMBER  # which start again in each file
    if unique and (format_2 or row_numbers or len(cells.values) == len(table)):
        return "identifier"
    measured = not numbered and are_numbers(texts).all()
    school_subject = key(column) == "subject" and not any(map(str.isdigit, "".join(texts)))
    if format_2 or measured or school_subject or len(cells.values) < _LEAST_GROUPS:
        return None
    return "group"


def _filled(table: Table, column: str) -> dict[str, int]:
    counts = table.cells(column).counts()
    return {cell: count for cell, count in counts.items() if cell.casefold() not in NOT_NUMBERS}
