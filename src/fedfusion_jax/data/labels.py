"""Labels and client ids: from the user's integers, strings or numbers to what a task takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedfusion_jax.data.checks import MAX_CLASSES, listed
from fedfusion_jax.data.sampling import NOBODY
from fedfusion_jax.data.study import CLASSIFICATION, MULTILABEL, Study
from fedfusion_jax.errors import InputError, warn

_NO_LABEL = {"-1", "-100", "255"}  # in scikit-learn and TFDS, in PyTorch, and in uint8 files
_CODE = re.compile(r"-9+|99+|65535|(?i:unlabell?ed|no[-_ ]label|ignored?)")
_UNAMBIGUOUS_CODE = re.compile(r"-100|(?i:unlabell?ed|no[-_ ]label)")
_MAX_UNTRAINED_SHARE = 0.01  # of the test examples; a data set with many classes has a few


def classes_of(
    arrays: Mapping[str, np.ndarray], study: Study, notes: list[str]
) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """`y` and `y_test` as positions among the names of the classes, and those names."""
    columns = {name: Column(name, arrays[name]) for name in ("y", "y_test") if name in arrays}
    names = in_natural_order({name for column in columns.values() for name in column.names})
    _check_classes(columns["y"], len(names))
    if unseen := sorted(set(names) - set(columns["y"].names)):
        untrained = columns["y_test"].indices(tuple(unseen)) != NOBODY
        if study.strict and untrained.mean() > _MAX_UNTRAINED_SHARE:
            raise InputError(
                f"{untrained.sum()} of {len(untrained)} test examples have the label "
                f"{listed(unseen)}, which no training example has. The training labels are "
                f"{listed(in_natural_order({*columns['y'].names}))}. Write each class alike in "
                "both sets, or name the classes to keep with --classes."
            )
        notes.append(f"These classes occur only in the test set: {listed(unseen)}.")
    targets = {name: column.indices(names) for name, column in columns.items()}
    if lone := [names[label] for label in np.flatnonzero(np.bincount(targets["y"]) == 1)]:
        notes.append(f"These labels occur only once, so check their spelling: {listed(lone)}.")
    return targets, names


def _codes(names: set[str]) -> list[str]:
    """Labels such as `unlabeled`, and codes such as -9 or 999 far from the other classes."""
    marks = list(filter(_CODE.fullmatch, names))
    counted = {*names} - {*marks} <= {*map(str, range(min(50, len(names) + 1)))}
    return [mark for mark in marks if counted or mark[0].isalpha()]


def ignored_labels(arrays: Mapping[str, np.ndarray], study: Study) -> dict[str, np.ndarray]:
    """Masks of the examples whose label stands for "no label", by "" and "_test".

    Raises:
        InputError: if such a label could also be a class.
    """
    columns = {s: Column(f"y{s}", arrays[f"y{s}"]) for s in ("", "_test") if f"y{s}" in arrays}
    names = {name for column in columns.values() for name in column.names}
    ids = sorted(int(name) for name in names - _NO_LABEL if re.fullmatch("[0-9]{1,9}", name))
    marks = names & (_NO_LABEL - {"255"} if not ids or ids[-1] > 200 else _NO_LABEL)
    codes = set() if study.format_2 else set(_codes(names - marks))
    ids = [id for id in ids if str(id) not in codes]
    marks |= codes
    others = names - marks
    negative = any(re.fullmatch("-[0-9]+", name) for name in others)  # a scale, such as -2 to 2
    if not marks or len(others) < 2 or negative:
        return {}
    masks = {s: column.indices(tuple(marks)) != NOBODY for s, column in columns.items()}
    count, mark = sum(int(mask.sum()) for mask in masks.values()), " or ".join(sorted(marks))
    counted = len(ids) == len(others) and ids[0] <= 1 and ids[-1] < 2 * len(ids)
    three_way = names == {"-1", "0", "1"} and "-1" in columns[""].names
    if three_way or not (counted or marks <= {"-100", *codes}):
        warn(
            f"{count} examples have the label {mark}, which often stands for no label, and it is "
            "read as a class. If it is none, name the true classes with --classes."
        )
        return {}
    conventional = set() if study.from_table else _NO_LABEL
    ambiguous = [m for m in marks - conventional if not _UNAMBIGUOUS_CODE.fullmatch(m)]
    hidden_test_labels = not masks[""].any() and masks["_test"].all()
    if study.strict and ambiguous and not hidden_test_labels:
        raise InputError(
            f"{count} examples have the label {mark}, which could be a class or stand for no "
            "label. Name the classes with --classes; examples of any other are left out."
        )
    warn(
        f"{count} examples have the label {mark}, which stands for no label, so they are not used. "
        "If it is a class, name all the classes with --classes."
    )
    return masks


def numbers(name: str, y: np.ndarray, study: Study) -> np.ndarray:
    """Targets as float32, or under a threshold as whether they exceed it."""
    try:
        values: np.ndarray = y.astype(np.complex128 if y.dtype.kind == "c" else np.float64)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} is not all numbers ({error}). Give numbers, or predict classes."
        ) from None
    if y.ndim > 2 or (study.task == MULTILABEL and y.ndim != 2) or y.dtype.kind == "c":
        raise InputError(
            f"{name} holds {y.dtype}{list(y.shape)}, but {study.task} needs real numbers, with a "
            "row for each example and a column for each target."
        )
    wrong, wanted = ~(np.abs(values) <= np.finfo(np.float32).max), "a finite float32 number"
    if study.task == MULTILABEL and study.label_threshold is None:
        wrong, wanted = ~np.isin(values, (0, 1)), "0 or 1"
    if wrong.any():
        where = np.argwhere(wrong)[0]
        raise InputError(
            f"{name}{where.tolist()} is {y[*where]}, not {wanted}. "
            "Correct it, or remove that example."
        )
    if study.label_threshold is not None:
        values = values > study.label_threshold
    return values.astype(np.int32 if study.task == CLASSIFICATION else np.float32)


def in_natural_order(names: set[str]) -> tuple[str, ...]:
    """Sorted as people count: -1, 2, 10; site2 before site10; capitals among the small letters."""

    def key(name: str) -> tuple:
        if re.fullmatch(r"[+-]?[0-9]{1,100}", name):
            return (0, int(name), name)
        parts = re.split(r"([0-9]{1,100})", name.casefold())
        return (1, [int(part) if i % 2 else part for i, part in enumerate(parts)], name)

    return tuple(sorted(names, key=key))


def positions(names: Sequence[str], known: Sequence[str]) -> list[int]:
    """Each name's position among `known`, in another letter case if need be, or else `NOBODY`."""
    place = {name.casefold(): at for at, name in enumerate(known) if len(name) > 1}
    place |= {name: at for at, name in enumerate(known)}
    return [place.get(n, place.get(n.casefold(), NOBODY) if len(n) > 1 else NOBODY) for n in names]


class Column:
    """One value an example, held as the distinct names and each row's position among them."""

    def __init__(self, title: str, values: np.ndarray):
        if values.dtype == object:  # mixed types cannot be sorted
            seen: dict[str, int] = {}
            names = (
                value if type(value) is str and value.strip() else _name(title, value, row)
                for row, value in enumerate(values.tolist())
            )
            self.rows = np.array([seen.setdefault(name, len(seen)) for name in names], int)
            self.names = list(seen)
        else:
            distinct, first, self.rows = np.unique(values, return_index=True, return_inverse=True)
            self.names = [
                _name(title, *pair) for pair in zip(distinct, first.tolist(), strict=True)
            ]

    def matches(self, known: Sequence[str]) -> np.ndarray:
        """Each row's position among names that came from elsewhere."""
        return np.array(positions(self.names, known), np.int32)[self.rows]

    def indices(self, names: tuple[str, ...]) -> np.ndarray:
        position = {name: index for index, name in enumerate(names)}
        return np.array([position.get(name, NOBODY) for name in self.names], np.int32)[self.rows]


def _name(title: str, value: Any, row: int) -> str:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    blank = isinstance(value, str) and not value.strip()
    if blank or value is None or (isinstance(value, float) and np.isnan(value)):
        raise InputError(f"{title}[{row}] is missing. Fill it in, or remove that example.")
    if not isinstance(value, int | str):
        raise InputError(
            f"{title}[{row}] is {value!r}, but labels and client ids must be integers or strings. "
            "To predict a quantity, use the task regression."
        )
    return str(value)


def _check_classes(train: Column, classes: int) -> None:
    if len(set(train.names)) < 2:
        raise InputError(
            f"Every training example has the label {listed(train.names)}. "
            "Give examples of at least 2 classes."
        )
    if classes > MAX_CLASSES:
        raise InputError(
            f"There are {classes} different labels, and the limit is {MAX_CLASSES}. "
            "Check that the labels are classes, not ids or measurements."
        )
