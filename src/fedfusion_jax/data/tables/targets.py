"""What a table's label columns give for each task."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.checks import MAX_CLASSES, check_size, listed
from fedfusion_jax.data.labels import in_natural_order
from fedfusion_jax.data.study import CLASSIFICATION, MULTILABEL, NEXT_TOKEN, REGRESSION, Study
from fedfusion_jax.data.tables import lists
from fedfusion_jax.data.tables.arrow import is_array, is_image, whole_cells
from fedfusion_jax.data.tables.cells import ABSENT, Table, spelling_key
from fedfusion_jax.data.tables.codes import find_codes
from fedfusion_jax.data.tables.markers import check_label_markers, find_missing_labels
from fedfusion_jax.data.tables.names import read_names
from fedfusion_jax.data.tables.numbers import is_numeric, read_numbers
from fedfusion_jax.errors import InputError

Targets = tuple[np.ndarray, Sequence[str]]  # `y`, and the names of its columns if it has any

_TRUTH = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}


def label_names(label_column: str, task: str) -> list[str]:
    """The columns to predict. Where there can be several, commas separate them."""
    if task in (MULTILABEL, REGRESSION):
        return next(csv.reader([label_column], skipinitialspace=True))
    return [] if task == NEXT_TOKEN else [label_column]


def is_measured(study: Study) -> bool:
    """Whether the labels are numbers, and not names."""
    return study.task == REGRESSION or study.label_threshold is not None


def unlabelled(
    table: Table, column: str, labels: Sequence[str], study: Study, decimal: str | None = None
) -> np.ndarray:
    """The rows that have no label in `column`, which is one of `labels`."""
    values = table.columns[column]
    if is_measured(study) and not is_array(values.type):
        (numbers,), _ = read_numbers(table, [column], decimal, list(table.columns))
        return np.isnan(numbers) | np.isin(numbers, find_codes(column, numbers, table, study))
    if study.task == MULTILABEL and len(labels) == 1 and not is_measured(study):
        if not _are_truths(table, column):
            return np.zeros(len(table), bool)  # a list of labels may be empty
    elif is_array(values.type) or (is_numeric(values.type) and not table.notation.missing_values):
        return np.asarray(values.is_null(nan_is_null=True))
    if study.strict and study.task == CLASSIFICATION and not study.classes:
        check_label_markers(table, column)
    return find_missing_labels(table, column)


def read_targets(
    table: Table, labels: Sequence[str], study: Study, decimal: str | None, notes: list[str]
) -> Targets:
    """The targets of a table in which every row has a label."""
    kind = table.columns[labels[0]].type
    if is_image(kind) or is_array(kind):
        return _of_lists(table, labels[0], study)
    if is_measured(study):
        columns, _ = read_numbers(table, labels, decimal, list(table.columns))
        single = len(labels) == 1 and study.task != MULTILABEL
        return columns[0] if single else np.stack(columns, axis=1), labels
    if study.task == CLASSIFICATION:
        return read_names(table, labels[0], "label", notes), ()
    if len(labels) == 1 and not _are_truths(table, labels[0]):
        return _written_vectors(table, labels[0]) or _tags(table, labels[0], study)
    return np.stack([_truths(table, label) for label in labels], axis=1), labels


def _are_truths(table: Table, column: str) -> bool:
    values = set(map(spelling_key, table.cells(column).values))
    return not is_array(table.columns[column].type) and not values - ABSENT - _TRUTH.keys()


def _truths(table: Table, column: str) -> np.ndarray:
    values = table.cells(column).map(lambda cell: _TRUTH.get(spelling_key(cell), -1), np.int8)
    table.refuse(column, values < 0, "is not 0 or 1, yes or no, true or false. Correct it.")
    return values


def _of_lists(table: Table, column: str, study: Study) -> Targets:
    """Lists that number each row's labels, or that hold a value for every target."""
    rows = whole_cells(table, column)
    regular = all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows)
    ids = study.task == MULTILABEL and all(type(id) is int for row in rows for id in row or ())
    if ids and (not regular or any(max(row, default=0) > 1 for row in rows)):
        return _tags(table, column, study)
    if study.task == CLASSIFICATION or not regular:
        raise InputError(
            f"{table.source}, column {column!r} holds lists or images. A label is one value, or "
            "for --task multilabel or regression a list of the same length in every row."
        )
    return np.array(list(rows), object), ()


def _written_vectors(table: Table, column: str) -> Targets | None:
    """A 0 or 1 for every label in each cell, as in `[0, 1, 0]`, if that is what they hold."""
    texts, codes = table.cells(column)
    items = (re.findall(r"[^][\s|;,]+", text) for text in texts)
    truths = [[_TRUTH.get(spelling_key(item)) for item in row] for row in items]
    if len(set(map(len, truths))) > 1 or any(None in row or not row for row in truths):
        return None
    return np.array(truths)[codes], ()


def _across_files(table: Table, column: str, tagged: list[list[str]]) -> list[list[str]]:
    """`tagged`, with the cells of files that use another separator split at that one."""
    texts, codes = table.cells(column)
    several = np.array([len(tags) > 1 for tags in tagged])[codes]
    settled = np.unique(codes[np.isin(table.file, table.file[several])])
    known = {spelling_key(tag) for at in settled for tag in tagged[at]}
    tagged = list(tagged)
    for at in np.setdiff1d(codes, settled):
        tags = lists.known_tags(texts[at], known)
        tagged[at] = tags if known.issuperset(map(spelling_key, tags)) else tagged[at]
    return tagged


def _tags(table: Table, column: str, study: Study) -> Targets:
    """One column that lists each row's labels."""
    texts, codes = table.cells(column)
    place = f"{table.source}, column {column!r}"
    separator = lists.SEPARATORS if study.format_2 else lists.separator_of(texts)
    tagged = [lists.split(text, separator) for text in texts]
    if not (study.private or study.format_2):
        tagged = _across_files(table, column, tagged)
    stored = study.encoding.classes if study.encoding and study.encoding.task == MULTILABEL else ()
    spellings = {spelling_key(name): name for name in study.classes or stored}
    known = [lists.known_tags(text, spellings) for text in texts] if spellings else []
    if study.classes or (known and all(spelling_key(t) in spellings for row in known for t in row)):
        tagged = known
    elif study.private and separator != lists.SEPARATORS:
        raise InputError(
            f"{place} seems to list tags such as {listed(max(tagged, key=len), 3)}, and under "
            "privacy no row may decide how another is read. Name the tags with --classes."
        )
    elif study.private:
        tagged = [list(map(spelling_key, tags)) for tags in tagged]
    # A cell such as NA alone is a tag if it is declared, or stands beside other tags elsewhere.
    literal = {*table.declared.get(column, ())}
    if study.strict and not study.private:
        literal |= {tag for tags in tagged if len(tags) > 1 for tag in tags}
    tagged = [[text] if text in literal else tags for text, tags in zip(texts, tagged, strict=True)]
    tagged = [[spellings.setdefault(spelling_key(tag), tag) for tag in tags] for tags in tagged]
    names = in_natural_order({*study.classes, *(tag for tags in tagged for tag in tags)})
    if not 1 <= len(names) <= MAX_CLASSES:
        raise InputError(
            f"{place} lists {len(names)} different labels, and there must be from 1 to "
            f"{MAX_CLASSES}. Name the labels' columns with --label-column."
        )
    if {*names} <= {"0", "1"} and any(len(tags) > 2 for tags in tagged):
        raise InputError(
            f"{place} has lists of 0 and 1, of different lengths. Give every row a 0 or 1 for "
            "each label."
        )
    check_size("The labels", 4 * len(names) * len(table))
    position = {tag: at for at, tag in enumerate(names)}
    y = np.zeros((len(texts), len(names)), np.float32)
    for row, tags in zip(y, tagged, strict=True):
        row[[position[tag] for tag in tags]] = 1
    return y[codes], names
