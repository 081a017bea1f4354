"""Preparing a TFDS data set.

TFDS's builders and archive extractor need TensorFlow. For MNIST, Fashion-MNIST and CIFAR, a
subclass reads the archives itself and writes the same records in the same order.
"""

import dataclasses
import importlib.util
import io
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pooch
import tensorflow_datasets as tfds
from PIL import Image

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.idx import read_idx
from fedfusion_jax.data.tfds.cache import WITHOUT_TENSORFLOW, own_folders
from fedfusion_jax.data.tfds.download import check_reachable, download, mirror_url
from fedfusion_jax.errors import InputError

Splits = dict[str, dict[str, Any]]  # each split's features, as columns

_CIFAR = {  # the files of each split, and of the names of each label byte
    "cifar10": (
        {"train": [f"data_batch_{n}.bin" for n in range(1, 6)], "test": ["test_batch.bin"]},
        {"label": "batches.meta.txt"},
    ),
    "cifar100": (
        {"train": ["train.bin"], "test": ["test.bin"]},
        {"coarse_label": "coarse_label_names.txt", "label": "fine_label_names.txt"},
    ),
}


def prepare(name: str, stock: tfds.core.DatasetBuilder, root: Path) -> Path:
    """Download and prepare the data set, and return its folder."""
    own = stock.name in WITHOUT_TENSORFLOW
    if not own and importlib.util.find_spec("tensorflow") is None:
        raise InputError(
            f"{stock.name} is not prepared in {root}, and preparing it needs TensorFlow. Install "
            "the extra fedfusion-jax[tensorflow], or give --data-dir a folder where it is "
            f"prepared. These need no TensorFlow: digits, {', '.join(WITHOUT_TENSORFLOW)}."
        )
    with tempfile.TemporaryDirectory(dir=root, prefix="fedfusion-download-") as scratch:
        mirrored = mirror_url(stock.name, "") is not None
        folder, mirrors_folder = own_folders(root)
        if not (own or mirrored):
            _check_network(stock, root / "downloads")
        elif not _fetch(stock, Path(scratch)) and mirrors_folder:
            folder = mirrors_folder
        if own:
            builder = _without_tensorflow(stock, folder, Path(scratch))
        else:
            builder = tfds.builder(name, data_dir=folder, try_gcs=False)
        builder.download_and_prepare(
            download_dir=(folder if mirrored else root) / "downloads",
            download_config=tfds.download.DownloadConfig(
                try_download_gcs=False, manual_dir=scratch if mirrored else None
            ),
            file_format="array_record" if importlib.util.find_spec("array_record") else "parquet",
        )
    return Path(builder.data_dir)


def _fetch(builder: tfds.core.DatasetBuilder, folder: Path) -> bool:
    """Download the builder's files, and say whether they are the published ones.

    A mirror's may be repacked, so TFDS is told their checksums.
    """
    found, official = {}, True
    for url, published in (builder.url_infos or {}).items():
        path = folder / (published.filename or url.rpartition("/")[2])
        mirror = mirror_url(builder.name, path.name)
        download(mirror or url, path, None if mirror else published.checksum)
        size, digest = type(published.size)(path.stat().st_size), pooch.file_hash(path)
        found[url] = dataclasses.replace(published, size=size, checksum=digest, filename=path.name)
        official &= digest == published.checksum
    type(builder).url_infos = found
    return official


def _check_network(builder: tfds.core.DatasetBuilder, downloads: Path) -> None:
    urls = builder.url_infos or {}
    folders = (downloads / builder.name, downloads, downloads / "manual")
    sizes = {path.stat().st_size for folder in folders for path in folder.glob("*")}
    if urls and not any(info.size in sizes for info in urls.values()):  # none is downloaded yet
        check_reachable(next(iter(urls)))


def _without_tensorflow(
    stock: tfds.core.DatasetBuilder, root: Path, files: Path
) -> tfds.core.DatasetBuilder:
    splits, names = _read_cifar(stock.name, files) if stock.name in _CIFAR else _read_mnist(files)

    class Builder(type(stock), skip_registration=True):  # type: ignore[misc, call-arg]
        name = stock.name

        def _split_generators(self, dl_manager: Any) -> dict[str, Iterator]:
            for feature, labels in names.items():
                self.info.features[feature].names = labels
            return {split: self._generate_examples(columns) for split, columns in splits.items()}

        def _generate_examples(self, columns: dict[str, Any]) -> Iterator[tuple[int, dict]]:
            for index, values in enumerate(zip(*columns.values(), strict=True)):
                record = dict(zip(columns, values, strict=True))
                yield index, record | {"image": _png(record["image"])}

    return Builder(data_dir=root)


def _png(pixels: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def _read_mnist(files: Path) -> tuple[Splits, dict[str, list[str]]]:
    return {
        split: {
            "image": read_idx(files / f"{prefix}-images-idx3-ubyte.gz"),
            "label": read_idx(files / f"{prefix}-labels-idx1-ubyte.gz").tolist(),
        }
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }, {}


def _read_cifar(name: str, files: Path) -> tuple[Splits, dict[str, list[str]]]:
    split_files, label_files = _CIFAR[name]
    (path,) = files.iterdir()
    try:
        contents = {}
        with tarfile.open(path) as archive:  # read in memory: nothing is extracted to disk
            for member in archive:
                check_size(f"{member.name} in {path.name}", member.size)
                if member.isfile() and (stream := archive.extractfile(member)):
                    contents[Path(member.name).name] = stream.read()
        names = {label: contents[file].decode().split() for label, file in label_files.items()}
        splits = {}
        for split, parts in split_files.items():
            data = np.frombuffer(b"".join(contents[part] for part in parts), np.uint8)
            rows = data.reshape(-1, len(names) + 3 * 32 * 32)
            splits[split] = {
                "id": [f"{split}_{index:05d}" for index in range(len(rows))],
                "image": rows[:, len(names) :].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1),
                **{label: rows[:, byte].tolist() for byte, label in enumerate(names)},
            }
    except (tarfile.TarError, zlib.error, OSError, EOFError, KeyError, ValueError) as error:
        raise InputError(
            f"{path.name} is truncated or not CIFAR's binary version ({error!r}). Fetch it again."
        ) from None
    return splits, names
