"""Next-token prediction: `y` is `x` one step on, and 0 is padding."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.tokenizer import Tokenizer
from fedfusion_jax.data.study import SEQUENCE_LENGTH, Study
from fedfusion_jax.data.text import PRIVATE_TOKEN_IDS, TextEncoder, text_encoder, tokenize
from fedfusion_jax.data.token_ids import IGNORED, TokenIds, id_rows, id_sequences, widened
from fedfusion_jax.data.windows import check_given_test_set
from fedfusion_jax.errors import InputError


def whole_sequences(
    given: Mapping[str, tuple[Any, Any]], study: Study
) -> tuple[dict[str, np.ndarray], TokenIds | None]:
    """For each named `(x, y)`, every example up to its last target: a string, or a row of ids.

    Token ids come with their encoder.
    """
    for name, (x, _) in given.items():
        if (
            isinstance(x, str)
            or getattr(x, "ndim", 1) == 0
            or not hasattr(x, "__len__")
            or not len(x)
        ):
            raise InputError(f"{name} holds no examples. Give rows of token ids, or sentences.")
    are_text = {all(isinstance(row, str) for row in x) for x, _ in given.values()}
    if len(are_text) > 1:
        raise InputError("One of x and x_test is text, and one token ids. Give both alike.")
    if are_text.pop():
        arrays, encoder = {name: _texts(name, x, y) for name, (x, y) in given.items()}, None
    else:
        arrays, encoder = _of_ids(given, study)
    if "x_test" in arrays:
        check_given_test_set(arrays["x"], arrays["x_test"])
    return arrays, encoder


def _of_ids(
    given: Mapping[str, tuple[Any, Any]], study: Study
) -> tuple[dict[str, np.ndarray], TokenIds]:
    rows = {name: _ids(name, x, y, study) for name, (x, y) in given.items()}
    stored = study.stored(TokenIds)
    if study.private and not stored:  # the largest id is one client's
        stored = TokenIds(rows["x"][0].shape[1] - 1, PRIVATE_TOKEN_IDS)
    streams = any(np.ndim(next(iter(x))) == 0 for x, _ in given.values())
    fixed = study.private or study.format_2
    return id_sequences(rows, stored, fixed, padded=not streams)


def _texts(name: str, x: Any, y: Any) -> np.ndarray:
    if y is None:
        return np.array(list(map(str, x)), object)
    if np.shape(y) != (len(x),) or not all(isinstance(c, str) and len(c) == 1 for c in y):
        raise InputError(
            f"For next-token on the text in {name}, the targets follow from the text. Give "
            "None for them, or the one character that follows each example."
        )
    return np.array([row + last for row, last in zip(x, y, strict=True)], object)


def _ids(name: str, x: Any, y: Any, study: Study) -> tuple[np.ndarray, np.ndarray | None]:
    ids, length = id_rows(name, x), study.sequence_length
    if ids.ndim == 1 and y is None:
        return id_rows(name, windows(ids, length or SEQUENCE_LENGTH)), None
    if ids.ndim != 2:
        raise InputError(
            f"{name} has shape {ids.shape}. Give a row of token ids for each example, or one long "
            "row without targets."
        )
    targets = None if y is None else id_rows(name.replace("x", "y"), y)
    if study.private and getattr(x, "ndim", 1) != 2:  # the longest row is one client's
        length = length or SEQUENCE_LENGTH
    if not length:
        return ids, targets
    if targets is None or targets.ndim == 2:
        return _cut(ids, length + 1), None if targets is None else _cut(targets, length + 1)
    return np.concatenate([_cut(row[None, row >= 0][:, -length:], length) for row in ids]), targets


def _cut(ids: np.ndarray, width: int) -> np.ndarray:
    return widened(ids, width, IGNORED)[:, :width]


def windows(sequence: Any, length: int) -> list[Any]:
    """Pieces of `length` inputs and one more token, so that every token is a target once."""
    return [sequence[start : start + length + 1] for start in range(0, len(sequence) - 1, length)]


def next_token(
    data: Dataset, study: Study, characters: bool = False, ids: TokenIds | None = None
) -> Dataset:
    """Inputs and targets from a data set whose `x` and `x_test` are whole sequences."""
    encoder: TokenIds | TextEncoder | Tokenizer
    if ids:
        encoder, train, test, notes = ids, data.x, data.x_test, ids.describe()
    elif isinstance(fitted := text_encoder(study, data.x, characters), Tokenizer):
        encoder, notes = fitted, [fitted.describe()]
        train, test = fitted.whole(data.x), fitted.whole(data.x_test)
    else:
        usual = fitted.length if fitted is study.stored(TextEncoder) else max(1, fitted.length - 1)
        encoder = dataclasses.replace(fitted, length=study.sequence_length or usual)
        whole = dataclasses.replace(encoder, length=encoder.length + 1)
        train, test, notes = whole(data.x), whole(data.x_test), [whole.describe()]
    (x, y), (x_test, y_test) = (_parted(rows, study.format_2) for rows in (train, test))
    if not y.any():
        raise InputError("No example has a second token to predict. Give longer sequences.")
    return data.with_features(
        x,
        x_test,
        notes,
        y=y,
        y_test=y_test,
        class_names=encoder.names,
        vocabulary_size=len(encoder.names),
        encoder=encoder,
    )


def new_sequences(
    encoder: TokenIds | TextEncoder | Tokenizer, examples: Any, labels: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """New examples' inputs and targets as a test has them, and the inputs that end each example."""
    if isinstance(encoder, Tokenizer):
        return *_parted(encoder.whole(examples)), encoder.endings(examples)
    x = encoder(examples)
    if isinstance(encoder, TokenIds):
        given = id_rows("x", examples), None if labels is None else id_rows("y", labels)
        whole = id_sequences({"x": given}, encoder)[0]["x"]
        return x, _parted(widened(whole, x.shape[1] + 1, 0))[1], x
    whole = dataclasses.replace(encoder, length=encoder.length + 1)(examples)
    last = slice(-encoder.length, None)
    ends = [
        text[last] if encoder.characters else " ".join(tokenize(text)[last]) for text in examples
    ]
    return x, _parted(whole)[1], encoder(ends)


def _parted(whole: np.ndarray, format_2: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Inputs and targets. A row's first token is no target, even after padding."""
    x, y = np.abs(whole[:, :-1]), np.maximum(whole[:, 1:], 0)
    return x, y if format_2 else np.where(x == 0, 0, y)
