"""What a model's outputs stand for: the classes, labels or targets, and each example's."""

from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.labels import Column, classes_of, ignored_labels, numbers, positions
from fedfusion_jax.data.sampling import NOBODY
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, REGRESSION, Study
from fedfusion_jax.errors import InputError

Arrays = dict[str, np.ndarray]  # by the names of the arguments of `from_arrays`
_TARGETS = ("y", "y_test")


def with_targets(
    arrays: Arrays, study: Study, names: tuple[str, ...], notes: list[str]
) -> tuple[Arrays, tuple[str, ...]]:
    """The examples that have a label, with `y` as `Dataset` holds it, and the outputs' names."""
    if study.task == NEXT_TOKEN:
        return arrays, ()
    if study.task != CLASSIFICATION or study.label_threshold is not None:
        arrays = arrays | {y: numbers(y, arrays[y], study) for y in _TARGETS if y in arrays}
    if study.task == CLASSIFICATION:
        return _with_classes(arrays, study, notes)
    shape = arrays["y"].shape[1:]
    if "y_test" in arrays and arrays["y_test"].shape[1:] != shape:
        raise InputError(
            f"y has shape {arrays['y'].shape} but y_test has {arrays['y_test'].shape}. "
            "Give both the same columns."
        )
    names = names or (tuple(map(str, range(*shape))) if shape else ("y",))
    known = study.classes or _stored(study, names)
    if not known or (study.task == REGRESSION and len(known) != len(names)):
        return arrays, names
    if shape:
        arrays = arrays | {y: aligned(arrays[y], names, known) for y in _TARGETS if y in arrays}
    return arrays, known


def aligned(y: np.ndarray, names: Sequence[str], known: Sequence[str]) -> np.ndarray:
    """`y`, whose columns are `names`, with the columns `known`. One that it lacks is all 0."""
    return np.pad(y, ((0, 0), (0, 1)))[:, positions(known, names)]


def require_shared(names: Sequence[str], label: np.ndarray, holder: np.ndarray) -> None:
    """Refuse a list of classes that would be shorter without one of the holders."""
    pairs = np.unique(np.column_stack([label, holder]), axis=0)
    if lone := [names[at] for at in np.flatnonzero(np.bincount(pairs[:, 0]) == 1).tolist()]:
        raise InputError(
            f"One client alone has the label {listed(lone)}, and a private model must not reveal "
            "that. Name the classes, which are then public, with --classes or --public-data."
        )


def _with_classes(arrays: Arrays, study: Study, notes: list[str]) -> tuple[Arrays, tuple[str, ...]]:
    known = study.classes
    if study.private and study.label_threshold is not None:
        known = ("0", "1")
    if study.private and not known:
        known = _stored_classes(study, arrays)
        arrays = arrays if known else _shared_classes(arrays)
    if study.strict and not known:  # a first model's class, such as -1, is no missing label
        known = _stored_classes(study, arrays)
    if not known:
        arrays = _without(arrays, ignored_labels(arrays, study))
        known = _stored_classes(study, arrays)
    if not known:
        targets, names = classes_of(arrays, study, notes)
        return arrays | targets, names
    targets = {y: Column(y, arrays[y]).matches(known) for y in _TARGETS if y in arrays}
    if (targets["y"] == NOBODY).all():
        raise InputError(f"No example has one of the classes {listed(known)}. Check their names.")
    if others := sum(int((y == NOBODY).sum()) for y in targets.values()):
        notes.append(f"{others} examples are of none of the given classes, and are not used.")
    return _without(arrays | targets, {y[1:]: v == NOBODY for y, v in targets.items()}), known


def _shared_classes(arrays: Arrays) -> Arrays:
    """`arrays` with labels whose spelling, and whose list, no one client decides."""
    spelt, holders = {}, []
    for y in (y for y in _TARGETS if y in arrays):
        column = Column(y, arrays[y])
        lower = [name.casefold() if len(name) > 1 else name for name in column.names]
        spelt[y] = np.array(lower, object)[column.rows]
        own = np.array([f"{y}[{row}]" for row in range(len(column.rows))], object)
        holders.append(arrays.get(f"client{y[1:]}", own).astype(object))
    labels = Column("y", np.concatenate(list(spelt.values())))
    require_shared(labels.names, labels.rows, Column("client", np.concatenate(holders)).rows)
    return arrays | spelt


def _stored_classes(study: Study, arrays: Arrays) -> tuple[str, ...]:
    columns = (Column(y, arrays[y]) for y in _TARGETS if y in arrays and study.encoding)
    return _stored(study, [name for column in columns for name in column.names])


def _stored(study: Study, names: Sequence[str]) -> tuple[str, ...]:
    """The outputs of the stored encoding, if all of `names` are among them."""
    stored = study.encoding
    fits = stored and stored.task == study.task and NOBODY not in positions(names, stored.classes)
    return stored.classes if stored and fits else ()


def _without(arrays: Arrays, masks: dict[str, np.ndarray]) -> Arrays:
    """`arrays` without the marked examples. The masks are by "" and "_test"."""
    arrays = dict(arrays)
    for name, values in arrays.items():
        mask = masks.get("_test" if name.endswith("_test") else "")
        if mask is not None and mask.any():
            arrays[name] = values[~mask]
    if "y_test" in arrays and not len(arrays["y_test"]):
        return {name: values for name, values in arrays.items() if not name.endswith("_test")}
    return arrays
