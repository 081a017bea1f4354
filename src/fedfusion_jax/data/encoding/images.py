"""Image files as pixels of one shape."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.pixels import white_level
from fedfusion_jax.errors import InputError

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
WHITE = 2**16 - 1
_ORIENTATION = 0x0112  # the EXIF tag; values from 5 swap height and width


@dataclasses.dataclass(frozen=True)
class ImageEncoder:
    """Reads image files as upright uint8 pixels of one shape, on white where transparent."""

    shape: tuple[int, int, int]
    white: int = WHITE  # in a 16-bit file, which often holds fewer bits
    resample: int = Image.Resampling.BILINEAR.value

    @classmethod
    def fit(cls, files: Sequence[Path], size: int | None, private: bool) -> "ImageEncoder":
        """Choose the shape from the files' headers, and check the size before keeping any."""
        sizes: dict[tuple[int, int], Path] = {}
        channels, brightest = (3, WHITE) if private else (1, 0)  # so that no one file decides
        for path in files:
            with _opened(path) as image:
                # A PNG's getexif decodes it, so ask only when the header has EXIF data.
                turned = "exif" in image.info and image.getexif().get(_ORIENTATION, 1) >= 5
                sizes.setdefault(image.size if turned else (image.height, image.width), path)
                if not image.mode.startswith(("1", "L", "I")):
                    channels = 3
                if image.mode.startswith("I"):
                    brightest = max(brightest, int(np.asarray(image).max()))
        if size is None and len(sizes) > 1:
            first, second = (f"{path} is {w}×{h}" for (h, w), path in list(sizes.items())[:2])
            raise InputError(
                f"The images differ in size: {first} and {second}. "
                "Resize them while loading with --image-size, such as 32."
            )
        height, width = (size, size) if size else next(iter(sizes))
        check_size(
            f"{len(files)} images of {width}×{height} (--image-size shrinks them)",
            len(files) * height * width * channels,
        )
        return cls((height, width, channels), white_level(brightest) if brightest else WHITE)

    def __call__(self, files: Sequence[str | os.PathLike[str]] | np.ndarray) -> np.ndarray:
        if isinstance(files, str | os.PathLike):
            files = [files]
        x = np.empty((len(files), *self.shape), np.uint8)
        for row, path in enumerate(files):
            with _opened(path) as image:
                x[row] = _pixels(ImageOps.exif_transpose(image), self)
        return x


def _pixels(image: Image.Image, encoder: ImageEncoder) -> np.ndarray:
    white = encoder.white
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > WHITE:
            raise ValueError("its pixels are not 8-bit or 16-bit integers")
        image = Image.fromarray(np.round(np.minimum(values / (white / 255), 255)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return resized(image, encoder.shape, encoder.resample)


def resized(
    image: Image.Image, shape: tuple[int, int, int], resample: int = ImageEncoder.resample
) -> np.ndarray:
    """The image's pixels, stretched to (height, width, channels)."""
    image = image.convert(("L", "LA", "RGB", "RGBA")[shape[2] - 1])
    return np.asarray(image.resize((shape[1], shape[0]), resample)).reshape(shape)


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str] | BinaryIO) -> Iterator[Image.Image]:
    oversized = (Image.DecompressionBombWarning, Image.DecompressionBombError)
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=_FORMATS)
        with image:
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, *oversized) as error:
        raise InputError(f"Cannot read the image {path}: {error}. Replace or remove it.") from None
