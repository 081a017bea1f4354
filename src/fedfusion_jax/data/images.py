"""A data set from image files."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.images import WHITE, ImageEncoder
from fedfusion_jax.data.examples import Arrays, labelled
from fedfusion_jax.data.image_folders import list_images
from fedfusion_jax.data.pixels import check_scale
from fedfusion_jax.data.study import CLASSIFICATION, Study
from fedfusion_jax.errors import InputError


def load_images(folder: Path, size: int | None, study: Study) -> Dataset:
    if study.task != CLASSIFICATION or study.label_threshold is not None:
        raise InputError(
            f"The folders in {folder} are classes. Leave out task and label_threshold, or give "
            "the images and their targets as arrays."
        )
    train, test, notes = list_images(folder, study.strict)
    arrays = {}
    for suffix, images in (("", train), ("_test", test)):
        for name, values in zip(("x", "y", "client"), zip(*images, strict=True), strict=False):
            if values[0] is not None:
                arrays[name + suffix] = np.array(values)
    return of_images(arrays, size, study, notes)


def of_images(
    arrays: Arrays, size: int | None, study: Study, notes: Sequence[str], names: Sequence[str] = ()
) -> Dataset:
    """A data set from `arrays` whose `x` and `x_test` are image files."""
    data = labelled(arrays, study, names, [np.array(list(map(_digest, arrays["x"])), object)])
    files = [*data.x, *data.x_test]
    encoder = study.stored(ImageEncoder)
    if encoder is None or size not in (None, encoder.shape[0]):
        encoder = ImageEncoder.fit(files, size, study.private)
    check_size(f"{len(files)} images", len(files) * int(np.prod(encoder.shape)))
    if encoder.white != WHITE:
        notes = [*notes, f"The 16-bit images are read as pixels from 0 to {encoder.white}."]
    x, x_test = encoder(data.x), encoder(data.x_test)
    check_scale(x, x_test)
    return data.with_features(x, x_test, notes, encoder=encoder)


def _digest(file: Any) -> bytes:
    return hashlib.sha256(file.read_bytes() if isinstance(file, Path) else file.getvalue()).digest()
