"""Arrays of features, in the types and shapes that models take."""

import dataclasses
import re
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.pixels import PixelForm
from fedfusion_jax.errors import InputError

_NUMBER = re.compile(r"[\d\s.,eE+-]+")


@dataclasses.dataclass(frozen=True)
class ArrayEncoder:
    """Checks and converts new examples as the training examples were."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pixels: PixelForm

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", np.dtype(self.dtype))  # JSON holds its name

    def __call__(self, x: ArrayLike, name: str = "examples") -> np.ndarray:
        features = as_features(name, self.pixels(as_array(name, x)))
        return _like(name, features, self.shape, self.dtype)


def as_array(name: str, values: Any) -> np.ndarray:
    # NumPy would pad every string of a list to the longest, and turn a NaN among them into "nan".
    strings = isinstance(values, list | tuple) and any(isinstance(v, str) for v in values)
    try:
        array = np.asarray(values, dtype=object if strings else None)
    except (ValueError, TypeError) as error:
        raise InputError(
            f"{name} is not an array ({error}). Give every example the same shape."
        ) from None
    if array.ndim == 0 or array.size == 0:
        raise InputError(
            f"{name} holds no examples (shape {array.shape}). Give a dense array with a row each."
        )
    if np.ma.is_masked(values):
        raise InputError(f"{name} has masked values. Fill them in, or remove those examples.")
    return array


def as_features(name: str, x: np.ndarray) -> np.ndarray:
    """Pixels, integers or floats in the dtypes of `Dataset`, or sentences as objects."""
    if x.dtype.kind in "OSUT" and x.size == len(x):
        sentences = [s.decode(errors="replace") if isinstance(s, bytes) else s for s in x.ravel()]
        is_text = [isinstance(sentence, str) for sentence in sentences]
        if all(is_text):
            return np.array(sentences, object)
        if any(is_text):
            raise InputError(
                f"{name}[{is_text.index(False)}] is not text like the other examples. "
                "Fill it in, or remove that example."
            )
    if x.dtype.kind == "U" and x.size > len(x):
        where = next(
            (at for at, cell in np.ndenumerate(x) if not _NUMBER.fullmatch(cell)), (0,) * x.ndim
        )
        raise InputError(
            f"{name}{list(where)} is the text {str(x[where])!r:.60}. Give real numbers or one "
            "sentence an example, or save a table with categories as CSV."
        )
    if x.dtype.kind in "SUTcMm" or x.dtype.names:
        raise InputError(
            f"{name} has type {x.dtype} and shape {x.shape}. Give real numbers or one sentence "
            "an example, or save a table with categories as CSV."
        )
    check_size(name, x.size * (1 if x.dtype == np.uint8 else 4))
    if x.dtype == np.uint8:
        x = x[..., None] if x.ndim == 3 else x
    elif x.dtype.kind in "iu":
        if x.min() < -(2**31) or x.max() >= 2**31:
            raise InputError(f"{name} has integers beyond 32 bits. Scale them, as floats.")
        x = x.astype(np.int32, copy=False)
    else:
        x = _finite_floats(name, x)
    return np.ascontiguousarray(x[:, None] if x.ndim == 1 else x)


def _finite_floats(name: str, x: np.ndarray) -> np.ndarray:
    try:
        with np.errstate(over="ignore"):
            floats = x.astype(np.float32, copy=False)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{name} is not all numbers ({error}). Give numbers, in the same shape for every "
            "example, or save a table with categories as CSV."
        ) from None
    if not (finite := np.isfinite(floats)).all():
        where = np.unravel_index(finite.argmin(), x.shape)
        raise InputError(
            f"{name}[{', '.join(map(str, where))}] is {x[where]}, and features must be finite "
            "float32 numbers. Fill in NaN and infinite values, or remove those examples."
        )
    return floats


def _like(name: str, x: np.ndarray, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if x.dtype == np.int32 and dtype == np.float32:
        x = x.astype(np.float32)
    if x.shape[1:] != shape or x.dtype != dtype:
        raise InputError(
            f"{name} holds {x.dtype}{list(x.shape[1:])} examples, but x holds "
            f"{dtype}{list(shape)}. Give both the same type, scale and shape."
        )
    return x
