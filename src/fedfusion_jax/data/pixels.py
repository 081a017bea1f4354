"""Arrays of images in another axis order or bit depth than the models expect."""

import dataclasses
import math

import numpy as np

from fedfusion_jax.errors import warn

_MOST_CHANNELS = 4
_LEAST_SIDE = 8  # of what is taken for an image when only its values are in doubt
_DARK = 15


def white_level(brightest: int) -> int:
    """The largest value of the least usual bit depth that holds `brightest`."""
    return next((2**bits - 1 for bits in (8, 10, 12, 14) if brightest < 2**bits), 2**16 - 1)


@dataclasses.dataclass(frozen=True)
class PixelForm:
    """Brings images as the user has them into the form of `Dataset.x`."""

    channels_first: tuple[int, ...] | None = None  # the shape of an image, if it needs turning
    white: int | None = None  # for integers other than uint8
    clipped: bool = False  # whether pixels beyond black and white are taken for those

    @classmethod
    def fit(cls, x: np.ndarray, x_test: np.ndarray | None, private: bool) -> "PixelForm":
        if x.dtype.kind not in "iuf":
            return cls()
        form = cls(x.shape[1:] if _has_channels_first(x.shape) else None)
        if x.dtype.kind == "f" or x.dtype == np.uint8 or not _are_images(form(x)):
            return form
        if private:  # the brightest pixel is one client's, so only the type decides
            white = 2**16 - 1 if x.dtype == np.uint16 else 255
            return dataclasses.replace(form, white=white, clipped=True)
        arrays = [x, x_test] if x_test is not None and x_test.dtype.kind in "iu" else [x]
        least, most = min(a.min() for a in arrays), int(max(a.max() for a in arrays))
        if least < 0 or most < 64 or (most > 255 and x.dtype != np.uint16):
            return form
        warn(
            f"x holds images of type {x.dtype} with values up to {most}, so they were read as "
            f"pixels from 0 to {white_level(most)} and scaled to 0 to 1. Give uint8 pixels, or "
            "floats to keep a scale of your own."
        )
        return dataclasses.replace(form, white=white_level(most))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1:] == self.channels_first:
            x = np.moveaxis(x, 1, -1)
        if self.clipped and x.dtype.kind in "iu":
            x = x.clip(0, self.white)
        if self.white is None or x.dtype.kind not in "iu" or x.min() < 0 or x.max() > self.white:
            return x
        if self.white == 255:
            return x.astype(np.uint8)
        return (x[..., None] if x.ndim == 3 else x).astype(np.float32) / self.white


def check_scale(x: np.ndarray, x_test: np.ndarray) -> None:
    """Warn of features, in the form of `Dataset.x`, on a scale that was probably not meant."""
    most = x.max()
    if x.dtype == np.uint8:
        if 0 < most <= _DARK:
            warn(
                f"No pixel is above {most}, and uint8 values are divided by 255, so the images "
                "are nearly black. Use the range from 0 to 255, or give an array of floats."
            )
        return
    side = math.isqrt(x[0].size // (1 if x[0].size % 3 else 3))
    flattened = side >= 16 and x[0].size in (side**2, 3 * side**2) and most == 255
    if not (_are_images(x) or flattened):
        return
    test_most = np.abs(x_test).max()
    if most >= 64 and (x.min() >= 0 or x.dtype == np.int32):
        warn(
            f"x looks like images with values up to {most:g}, and only uint8 pixels are scaled. "
            "Unless your model scales them, give x.astype('uint8') or divide by the largest value."
        )
    elif x.any() and test_most > 50 * np.abs(x).max():
        warn(
            f"x has values up to {np.abs(x).max():g} but x_test up to {test_most:g}. "
            "Scale both in the same way."
        )


def _are_images(x: np.ndarray) -> bool:
    if x.ndim == 3 and x.dtype != np.uint16:  # or sequences of vectors, which are seldom square
        return x.shape[1] == x.shape[2] >= _LEAST_SIDE
    return x.ndim in (3, 4) and min(x.shape[1:3]) >= _LEAST_SIDE


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    if len(shape) == 5 and shape[1] <= _MOST_CHANNELS < min(shape[2:]):
        warn(
            f"x has shape {shape}, and Flax takes the last axis for the channels. If they come "
            "first, as in PyTorch, give numpy.moveaxis(x, 1, -1)."
        )
    if len(shape) != 4 or shape[3] <= _MOST_CHANNELS:
        return False
    _, first, second, last = shape
    few = first <= _MOST_CHANNELS < second
    if first < second == last or (few and max(second, last) <= 4 * min(second, last)):
        warn(
            f"x has shape {shape}, with the channels first as in PyTorch, so they were moved to "
            "the last axis. Give x.transpose(0, 2, 3, 1), and a model that takes channels last."
        )
        return True
    if few:
        warn(
            f"x has shape {shape}, and is read as (examples, height, width, channels). If the "
            "channels come first, give x.transpose(0, 2, 3, 1)."
        )
    return False
