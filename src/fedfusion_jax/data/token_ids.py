"""Rows of a tokeniser's ids, however they are padded and labelled, in the form that models take.

There 0 is padding and nothing else. A file's padding becomes 0, and if its 0 is a real token, that
takes the id after the largest. Until `next_token` parts inputs from targets, a token that is no
target is negative.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.errors import InputError, warn

MAX_TOKEN_ID = 999_999
IGNORED = -100  # PyTorch's mark for a target that does not count; it also fills short rows


@dataclasses.dataclass(frozen=True)
class TokenIds:
    """Gives rows of a file's ids as a model's inputs, at least `length` wide."""

    length: int
    size: int  # the file's ids are below this
    padding: int | None = 0  # the id that fills the file's rows at either end
    zero_is_token: bool = False

    def __call__(self, rows: Any) -> np.ndarray:
        ids = id_rows("x", rows)
        if ids.ndim != 2:
            raise InputError(f"x has shape {ids.shape}. Give a row of token ids for each example.")
        return widened(self.renumbered(ids, _present(ids, self.padding)), self.length, 0)

    @property
    def names(self) -> tuple[str, ...]:
        """The file's id for each of the model's."""
        names = tuple(map(str, range(self.size)))
        return ("<padding>", *names[1:], "0") if self.zero_is_token else names

    def renumbered(self, ids: np.ndarray, present: np.ndarray) -> np.ndarray:
        """The model's ids, with 0 wherever no token is `present`."""
        if (largest := ids.max(initial=0, where=present)) >= self.size:
            raise InputError(
                f"The data has the token id {largest}, but the model's ids end at {self.size - 1}. "
                f"Use the tokeniser, and the range of ids, that the model is for."
            )
        return np.where(present, np.where(ids == 0, self.size * self.zero_is_token, ids), 0)

    def describe(self) -> list[str]:
        notes = [f"The token id {self.padding} is read as padding."] if self.padding else []
        zero = f"The id 0 is a token here, so the model knows it as {self.size}."
        return notes + [zero] * self.zero_is_token


def id_sequences(
    given: Mapping[str, tuple[np.ndarray, np.ndarray | None]],
    stored: TokenIds | None = None,
    fixed: bool = False,
    padded: bool = True,
) -> tuple[dict[str, np.ndarray], TokenIds]:
    """Each array's whole sequences, from its `id_rows` of inputs and targets, and their encoder.

    If `fixed`, the padding is not looked for, so that no row affects how another is read. Rows
    that were cut from one long row are not `padded`.
    """
    width = max(x.shape[1] for x, _ in given.values())
    everything = np.concatenate([widened(x, width, IGNORED) for x, _ in given.values()])
    padding = stored.padding if stored else 0
    if not fixed:
        padding = _padding(everything, padding) if padded else None
    joined = {name: _joined(name, x, y, padding) for name, (x, y) in given.items()}
    # Labels of -100 say where the padding is, so an end token that also pads is kept once.
    labelled = not fixed and any(
        (ignored[:, -1] | (ignored[:, 0] & (ids[:, 0] == padding))).any()
        for ids, ignored in joined.values()
    )
    present = {
        name: _labelled(ids, ignored, padding) if labelled else _present(ids, padding)
        for name, (ids, ignored) in joined.items()
    }
    width = max(ids.shape[1] for ids, _ in joined.values())
    tokens = np.concatenate([ids[present[name]] for name, (ids, _) in joined.items()])
    zero = bool((tokens == 0).any())
    size = int(tokens.max(initial=0)) + 1
    encoder = stored or TokenIds(width - 1, size, padding, zero and not fixed)
    if zero and not encoder.zero_is_token:
        warn(
            "The token id 0 stands inside a sequence, but this model's ids were fixed with 0 as "
            "padding, so it is never predicted. If it is a token, give it another id."
        )
    arrays = {
        name: widened(np.where(ignored, -1, 1) * encoder.renumbered(ids, present[name]), width, 0)
        for name, (ids, ignored) in joined.items()
    }
    return arrays, encoder


def id_rows(name: str, values: Any) -> np.ndarray:
    """Token ids as int32. Rows of different lengths are filled at the end with -100."""
    try:
        lists = getattr(values, "dtype", "O") == "O"
        if lists and all(np.ndim(row) == 1 for row in values) and len(set(map(len, values))) > 1:
            longest = max(map(len, values))
            check_size(f"{name}, padded to {longest} tokens a row,", 8 * len(values) * longest)
            values = [[*row, *[IGNORED] * (longest - len(row))] for row in values]
        ids = np.asarray(list(values) if lists else values)
        ids = ids if ids.dtype.kind in "iu" else ids.astype(float)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is neither token ids nor all sentences ({error}).") from None
    check_size(name, 8 * ids.size)
    valid = (ids >= 0) & (ids <= MAX_TOKEN_ID) & (ids == ids.round())
    if (wrong := ~valid & (ids != IGNORED)).any():
        where = np.argwhere(wrong)[0]
        raise InputError(
            f"{name}{where.tolist()} is {ids[*where]:g}, but token ids are whole numbers from 0 to "
            f"{MAX_TOKEN_ID:,}. Pad with 0, or mark targets that do not count with -100."
        )
    if not ids.size:
        raise InputError(f"{name} has no token to predict. Give longer sequences.")
    return ids.astype(np.int32)


def _padding(ids: np.ndarray, usual: int | None) -> int | None:
    """The id that stands in runs at the rows' ends, and hardly ever twice in a row elsewhere."""
    edges = np.concatenate([ids[:, :3], ids[:, -3:]])
    runs = edges[(edges == edges[:, :1]).all(1) & (edges[:, 0] >= 0), 0]
    if len(runs) >= 2:
        token = int(np.bincount(runs).argmax())
        inside = _present(ids, token) & (ids == token)
        if 100 * (inside[:, 1:] & inside[:, :-1]).sum() < (runs == token).sum() > 1:
            return token
    return None if usual == 0 and (_present(ids, 0) & (ids == 0)).any() else usual


def _joined(
    name: str, x: np.ndarray, y: np.ndarray | None, padding: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Each row of `x` up to its last target, and where its labels are -100."""
    if y is None:
        return x, np.zeros(x.shape, bool)
    present = _present(x, padding)
    if y.shape == x.shape[:1]:  # the one token that follows each row
        ids = widened(x, x.shape[1] + 1, IGNORED)
        ids[np.arange(len(x)), x.shape[1] - present[:, ::-1].argmax(1)] = y
        return ids, np.zeros(ids.shape, bool)
    if y.shape == x.shape:
        if ((y == x) | (y < 0) | ((y == 0) & ~present)).all():  # as Hugging Face's models take them
            return x, y < 0
        labels = np.concatenate([np.where(y[:, :1] < 0, IGNORED, x[:, :1]), y], axis=1)
        ids = np.where(labels < 0, widened(x, x.shape[1] + 1, IGNORED), labels)
        if ((ids[:, :-1] == x) | ~present).all():
            return ids, labels < 0
    y_name = name.replace("x", "y")
    raise InputError(
        f"{y_name} is not {name} shifted by one token, so that {y_name}[:, :-1] is {name}[:, 1:]. "
        f"Give None for {y_name}, and it follows from {name}."
    )


def _run(mask: np.ndarray) -> np.ndarray:
    """The unbroken start of each row of `mask`."""
    return np.logical_and.accumulate(mask, axis=1)


def _present(ids: np.ndarray, padding: int | None) -> np.ndarray:
    """Where a token stands, and not the padding at either end of its row."""
    filler = (ids < 0) | (ids == padding)
    return ~_run(filler) & ~_run(filler[:, ::-1])[:, ::-1] & (ids >= 0)


def _labelled(ids: np.ndarray, ignored: np.ndarray, padding: int | None) -> np.ndarray:
    """Where a token stands, up to the row's last target. A prompt is ignored, but is no padding."""
    before = _run((ids < 0) | (ignored & (ids == padding)))
    return ~before & ~_run(ignored[:, ::-1])[:, ::-1] & (ids >= 0)


def widened(ids: np.ndarray, width: int, filler: int) -> np.ndarray:
    """`ids`, filled at the end to at least `width` columns."""
    more = ((0, 0), (0, max(0, width - ids.shape[1])))
    return np.pad(ids.astype(np.int32), more, constant_values=filler)
