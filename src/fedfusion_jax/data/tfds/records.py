"""Reading a prepared TFDS data set into arrays, without TensorFlow."""

import hashlib
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from PIL import Image
from tqdm import tqdm

from fedfusion_jax.data.checks import check_size, listed
from fedfusion_jax.data.encoding.images import resized
from fedfusion_jax.data.tfds.cache import WITHOUT_TENSORFLOW, Request
from fedfusion_jax.errors import InputError

Columns = dict[str, Any]  # the arguments of from_arrays
_BATCH = 1024


def check_supervised(info: tfds.core.DatasetInfo, request: Request) -> dict[str, str]:
    """The features that serve as x, y and client. Refuses a set that cannot be classified."""
    keys: Any = info.supervised_keys or ()
    if not isinstance(info.features, tfds.features.FeaturesDict):
        raise InputError(f"{request.name} has no named features. Use an image or text data set.")
    names = list(info.features.keys())
    if len(keys) != 2 or not all(isinstance(key, str) and key in names for key in keys):
        keys = (next((n for n in ("image", "text", "sentence") if n in names), None), "label")
    chosen = {"x": keys[0], "y": keys[1] if request.label == "label" else request.label}
    if request.client:
        chosen["client"] = request.client
    for part, name in chosen.items():
        if name not in names:
            what = "image or text to classify" if part == "x" else f"feature {name!r}"
            raise InputError(
                f"{request.name} has no {what}; its features are {listed(names)}. Use a supervised "
                "image or text set, with --label-column and --client-column among its features."
            )
        feature = info.features[name]
        single = isinstance(feature, tfds.features.Tensor) and feature.shape == ()
        if part == "x":
            usable = _is_image(feature) or (single and _is_text(feature))
        else:
            usable = single and np.dtype(feature.np_dtype).kind != "f"
        if not usable:
            wanted = "an 8-bit image or a text" if part == "x" else "one integer or string"
            raise InputError(
                f"The feature {name!r} of {request.name} is not {wanted}. "
                "Use a data set for classifying images or text, or export this one to .npz."
            )
    x = info.features[chosen["x"]]
    if _is_image(x) and None in x.shape[:2] and not request.image_size:
        raise InputError(
            f"The images of {request.name} differ in size. "
            "Resize them with --image-size, such as 32."
        )
    if request.image_size and not _is_image(x):
        raise InputError(f"image_size cannot apply to the text of {request.name}. Leave it out.")
    return chosen


def read_columns(
    builder: tfds.core.DatasetBuilder, request: Request
) -> tuple[Columns, list[str] | None, list[str]]:
    """The examples, the names of the classes if TFDS has them, and notes for the user."""
    info = builder.info
    chosen = check_supervised(info, request)
    if "train" not in info.splits:
        raise InputError(
            f"{request.name} has no train split, only {listed([*info.splits])}. "
            "Export the split that you want to .npz."
        )
    tests = [split for split in ("test", "validation") if split in info.splits]
    image = info.features[chosen["x"]]
    shape = None
    if _is_image(image):
        height, width = [request.image_size] * 2 if request.image_size else image.shape[:2]
        shape = (height, width, image.shape[2] or 3)
    used = [info.splits[split] for split in ("train", *tests[:1])]
    check_size(
        request.name,
        sum(s.num_examples * int(np.prod(shape)) if shape else 3 * s.num_bytes for s in used),
    )
    label = info.features[chosen["y"]]
    class_names = label.names if isinstance(label, tfds.features.ClassLabel) else None

    notes = []
    columns = {}
    owner = info.features[chosen["client"]] if "client" in chosen else None
    for split in ("train", *tests):
        part = _read_split(builder, split, chosen, shape)
        if isinstance(owner, tfds.features.ClassLabel):
            names = dict(enumerate(owner.names))
            part["client"] = [names.get(client, str(client)) for client in part["client"].tolist()]
        rows = _published_order(builder.name, split, len(part["y"]))
        if class_names and (unlabelled := int((part["y"] < 0).sum())):  # TFDS hides labels as -1
            notes.append(
                f"{unlabelled} examples of the {split} split have no label and are unused."
            )
            rows = rows[part["y"][rows] >= 0]
        suffix = "" if split == "train" else "_test"
        if len(rows) or not suffix:
            for name, values in part.items():
                is_array = isinstance(values, np.ndarray)
                columns[name + suffix] = values[rows] if is_array else [values[r] for r in rows]
        if "y_test" in columns:
            notes += ["The validation split serves as the test set."] * (split == "validation")
            break
    return columns, class_names, notes


def _is_image(feature: Any) -> bool:
    return isinstance(feature, tfds.features.Image) and feature.np_dtype == np.uint8


def _is_text(feature: Any) -> bool:
    return np.dtype(feature.np_dtype).kind in "OSU"


def _published_order(name: str, split: str, examples: int) -> np.ndarray:
    """Undo TFDS's shuffle where it is known, so that TFDS and the IDX files give the same runs."""
    if name not in WITHOUT_TENSORFLOW:
        return np.arange(examples)
    hashes = [hashlib.md5(f"{split}{row}".encode()).digest() for row in range(examples)]
    return np.argsort(sorted(range(examples), key=hashes.__getitem__))


def _read_split(
    builder: tfds.core.DatasetBuilder,
    split: str,
    chosen: dict[str, str],
    shape: tuple[int, int, int] | None,
) -> Columns:
    count = builder.info.splits[split].num_examples
    columns: Columns = {part: [None] * count for part in chosen}
    if shape:
        columns["x"] = np.empty((count, *shape), np.uint8)
    examples = tqdm(_examples(builder, split), f"Reading {split}", count, False, disable=None)
    for row, example in zip(range(count), examples, strict=True):
        for part, name in chosen.items():
            value = example[name]
            columns[part][row] = _fit(value, shape) if part == "x" and shape else _scalar(value)
    for part, name in chosen.items():
        if not _is_text(builder.info.features[name]):
            columns[part] = np.asarray(columns[part])
    return columns


def _scalar(value: Any) -> int | str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _fit(pixels: np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if pixels.shape == shape:
        return pixels
    return resized(Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels), shape)


def _examples(builder: tfds.core.DatasetBuilder, split: str) -> Iterator[dict[str, Any]]:
    info = builder.info
    if info.file_format in (None, tfds.core.FileFormat.TFRECORD):
        for path in info.splits[split].filepaths:
            yield from map(info.features.deserialize_example_np, _tfrecords(Path(path)))
    else:
        source = builder.as_data_source(split)
        for start in range(0, len(source), _BATCH):
            yield from source.__getitems__(list(range(start, min(start + _BATCH, len(source)))))


def _tfrecords(path: Path) -> Iterator[bytes]:
    """The records of TFDS's default format, which TFDS itself reads only with TensorFlow.

    Each is a length (8 bytes), a checksum (4), the data and another checksum (4).
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        while header := file.read(12):
            (length,) = struct.unpack("<Q4x", header.ljust(12))
            if file.tell() + length + 4 > size:
                raise InputError(f"{path} is truncated. Delete its folder and prepare it again.")
            yield file.read(length + 4)[:-4]
