"""A data set from arrays in memory."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.encoding.arrays import ArrayEncoder, as_array, as_features
from fedfusion_jax.data.examples import Arrays, labelled
from fedfusion_jax.data.overlap import check_overlap
from fedfusion_jax.data.pixels import PixelForm, check_scale
from fedfusion_jax.data.sequences import next_token, whole_sequences
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, Study
from fedfusion_jax.data.text import text_encoder
from fedfusion_jax.errors import InputError


def from_arrays(
    x: ArrayLike,
    y: ArrayLike | None,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    client: ArrayLike | None = None,
    client_test: ArrayLike | None = None,
    *,
    task: str = CLASSIFICATION,
    test_fraction: float | None = None,
    holdout_clients: Sequence[str] = (),
    label_threshold: float | None = None,
    sequence_length: int | None = None,
    group: ArrayLike | None = None,
    classes: Sequence[str] = (),
    private: bool = False,
    encoding: Encoding | None = None,
    preprocessor: Any = None,
) -> Dataset:
    """A data set from features of any rank, or sentences, and what is to be predicted.

    Without `x_test`, a stratified fifth of the examples is held out. The keywords are those of
    `load`. For next-token, `y` may be None, as it follows from `x`. Examples with the same
    `group`, such as a patient's, stay on one side of every split.

    >>> from_arrays(np.zeros((10, 3)), ["cat", "dog"] * 5)
    Dataset(8 training and 2 test examples, float32[3], 2 classes)
    >>> from_arrays([[5, 6, 7], [8, 9]], None, [[5, 9, 7]], task="next-token").y.tolist()
    [[6, 7], [9, 0]]
    """
    study = Study(
        task,
        test_fraction,
        holdout_clients,
        label_threshold,
        sequence_length,
        classes,
        private,
        encoding,
        preprocessor=preprocessor,
    )
    return check_overlap(build(study, x, y, x_test, y_test, client, client_test, group=group))


def build(
    study: Study,
    x: Any,
    y: Any = None,
    x_test: Any = None,
    y_test: Any = None,
    client: Any = None,
    client_test: Any = None,
    target_names: Sequence[str] = (),
    group: Any = None,
    time: Any = None,
    group_test: Any = None,
) -> Dataset:
    """What `from_arrays` gives, before its test set is checked for copies."""
    sequences = study.task == NEXT_TOKEN
    if y is None and not sequences:
        raise InputError(f"The task {study.task} needs y. Give the labels of the examples.")
    if (x_test is None) != (y_test is None) and (x_test is None or not sequences):
        raise InputError("Only one of x_test and y_test was given. Give both, or neither.")
    if client_test is not None and (client is None or x_test is None):
        raise InputError("client_test needs client, x_test and y_test. Add them, or leave it out.")
    given = {"": (x, y, client)}
    if x_test is not None:
        given["_test"] = (x_test, y_test, client_test)
    if sequences:
        arrays, ids = whole_sequences({f"x{s}": xy[:2] for s, xy in given.items()}, study)
    else:
        arrays, encoder = _examples(x, x_test, study)
    for suffix, (_, targets, owners) in given.items():
        name, rows = f"x{suffix}", len(arrays[f"x{suffix}"])
        targets = np.zeros(rows, np.int32) if sequences else targets
        arrays[f"y{suffix}"] = _column(f"y{suffix}", targets, name, rows, study.task)
        if owners is not None:
            arrays[f"client{suffix}"] = _column(f"client{suffix}", owners, name, rows)
    for name, values in (("group", group), ("time", time)):
        if values is not None:
            arrays[name] = _column(name, values, "x", len(arrays["x"]))
    if group_test is not None:
        arrays["group_test"] = _column("group_test", group_test, "x_test", len(arrays["x_test"]))

    data = labelled(arrays, study, target_names)
    if sequences:
        return next_token(data, study, characters=y is not None, ids=ids)
    if data.x.dtype != object:
        check_scale(data.x, data.x_test)
        return dataclasses.replace(data, encoder=encoder)
    text = text_encoder(study, data.x)
    x, x_test, size = text(data.x), text(data.x_test), len(text.names)
    return data.with_features(x, x_test, [text.describe()], encoder=text, vocabulary_size=size)


def _examples(x: Any, x_test: Any, study: Study) -> tuple[Arrays, ArrayEncoder]:
    x, x_test = as_array("x", x), None if x_test is None else as_array("x_test", x_test)
    stored = study.stored(ArrayEncoder)
    if stored and stored.pixels.white:
        pixels = stored.pixels
    else:
        pixels = PixelForm.fit(x, x_test, study.private)
    train = as_features("x", pixels(x))
    encoder = ArrayEncoder(train.shape[1:], train.dtype, pixels)
    test = {} if x_test is None else {"x_test": encoder(x_test, "x_test")}
    return {"x": train, **test}, encoder


def _column(
    name: str, values: Any, features: str, examples: int, task: str = CLASSIFICATION
) -> np.ndarray:
    array = as_array(name, values)
    if len(array) != examples:
        raise InputError(
            f"{features} has {examples} examples but {name} has {len(array)}. "
            "Give one value for each example, along the first axis."
        )
    if task != CLASSIFICATION:
        return array
    if array.size != examples:
        raise InputError(
            f"{name} has shape {array.shape}, but needs one value an example. "
            f"If it is one-hot, give {name}.argmax(axis=1); for several labels an example, "
            "use the task multilabel."
        )
    return array.reshape(examples)
