"""Loading a TFDS data set from its cached arrays, which a subprocess writes the first time."""

import dataclasses
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, Study
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.files import atomic_write

WITHOUT_TENSORFLOW = ("mnist", "fashion_mnist", "cifar10", "cifar100")
MIRROR_VARIABLE = "FEDFUSION_TFDS_MIRROR"
REFUSED = 65  # the worker's status when its last line of output is the message for the user
_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Request:
    """Everything that decides the cached arrays."""

    name: str  # or the absolute path of a prepared folder
    label: str
    client: str | None
    image_size: int | None


def load_tfds(request: Request, data_dir: str | os.PathLike[str] | None, study: Study) -> Dataset:
    for name in WITHOUT_TENSORFLOW:  # as papers spell them: CIFAR-10, Fashion-MNIST
        if re.sub("[-_]", "", request.name.lower()) == name.replace("_", ""):
            request = dataclasses.replace(request, name=name)
    place = os.fspath(data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", place):  # pathlib turns gs:// into gs:/
        raise InputError(
            f"The TFDS data directory {place} is remote, and only local folders are read. Copy "
            "the data set here or mount the bucket, and give that folder with --data-dir."
        )
    root = Path(place).expanduser().resolve()
    digest = hashlib.sha256(repr((_FORMAT, request)).encode()).hexdigest()[:12]
    filename = f"{re.sub(r'[^A-Za-z0-9_.]', '-', request.name)[-60:]}-{digest}.npz"
    cache = root / "fedfusion-arrays" / filename
    contents = _read(cache)
    if contents is None and _can_write(cache.parent):
        cache.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(cache.with_suffix(".lock")):
            contents = _read(cache) or _export(request, root, cache)
    elif contents is None:  # a shared, read-only store of prepared data
        with tempfile.TemporaryDirectory() as scratch:
            contents = _export(request, root, Path(scratch) / filename)
    arrays, about = contents
    if about.get("mirror"):
        warn(
            f"{request.name} came from the mirror {about['mirror']}, whose files are not the "
            f"published ones, so results may differ. Unset {MIRROR_VARIABLE} to fetch those."
        )
    if study.task == NEXT_TOKEN:
        arrays = {name: values for name, values in arrays.items() if not name.startswith("y")}
    dataset = build(study, **arrays)
    as_labelled = study.task == CLASSIFICATION and study.label_threshold is None
    if (
        as_labelled
        and (names := about["class_names"])
        and all(map(str.isdigit, dataset.class_names))
    ):
        class_names = tuple(names[int(label)] for label in dataset.class_names)
        dataset = dataclasses.replace(dataset, class_names=class_names)
    return dataclasses.replace(dataset, notes=(*about["notes"], *dataset.notes))


def own_folders(root: Path) -> tuple[Path, Path | None]:
    """Where published data is prepared, and where the current mirror's is if it differs.

    Other programs expect TFRecord files in `root` itself, and take them for the published data.
    """
    mirror = os.environ.get(MIRROR_VARIABLE, "")
    digest = hashlib.sha256(os.fsencode(mirror)).hexdigest()[:12]
    return root / "fedfusion-prepared", root / f"fedfusion-mirror-{digest}" if mirror else None


def write(
    cache: Path,
    columns: dict[str, np.ndarray | list[str]],
    prepared: Path,
    class_names: list[str] | None,
    notes: list[str],
    unofficial: bool,
) -> None:
    """Save the arguments of `from_arrays`, whole or not at all."""
    arrays: dict[str, Any] = {k: v for k, v in columns.items() if isinstance(v, np.ndarray)}
    about = {
        "strings": {name: values for name, values in columns.items() if name not in arrays},
        "prepared": str(prepared),
        "stamp": _stamp(prepared),
        "class_names": class_names,
        "notes": notes,
        "mirror": os.environ[MIRROR_VARIABLE] if unofficial else None,
    }
    with atomic_write(cache) as file:
        np.savez(file, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays)


def _read(cache: Path) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """The arrays and what is known about them, unless they are absent, damaged or out of date."""
    if not cache.is_file():
        return None
    check_size(str(cache), cache.stat().st_size)
    try:
        with cache.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            arrays = dict(archive)
        about = json.loads(arrays.pop("about").tobytes())
    except (zipfile.BadZipFile, ValueError, EOFError, KeyError):
        return None
    if _stamp(Path(about["prepared"])) not in (None, about["stamp"]):
        return None
    if about.get("mirror") not in (None, os.environ.get(MIRROR_VARIABLE)):
        return None
    return arrays | about.pop("strings"), about


def _stamp(prepared: Path) -> str | None:
    """Changes when the data set is prepared again, or in a newer version."""
    info = prepared / "dataset_info.json"
    if not info.is_file():
        return None
    versions = sorted(path.name for path in prepared.parent.glob("*.*.*") if path.is_dir())
    return f"{info.stat().st_mtime_ns} {versions}"


def _can_write(folder: Path) -> bool:
    return os.access(next(path for path in (folder, *folder.parents) if path.exists()), os.W_OK)


def _export(request: Request, root: Path, cache: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    environment = {
        "TF_CPP_MIN_LOG_LEVEL": "3",
        "TF_ENABLE_ONEDNN_OPTS": "0",
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
    }
    arguments = [json.dumps(dataclasses.asdict(request)), str(root), str(cache)]
    command = [sys.executable, "-P", "-m", "fedfusion_jax.data.tfds.worker", *arguments]
    done = subprocess.run(command, env=environment, input=b"", stdout=subprocess.PIPE)
    if done.returncode == REFUSED:
        raise InputError(json.loads(done.stdout.splitlines()[-1]))
    if (contents := _read(cache)) is None:
        raise InputError(
            f"TFDS stopped with status {done.returncode} while loading {request.name}. Its "
            f"messages are above; if there are none, check the free memory and the space in {root}."
        )
    return contents
