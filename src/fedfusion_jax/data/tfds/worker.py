"""The subprocess that finds or prepares a TFDS data set, and caches it as arrays."""

import contextlib
import difflib
import importlib
import json
import sys
from pathlib import Path

import tensorflow_datasets as tfds
from absl import logging
from tensorflow_datasets.core.read_only_builder import builder_from_files

from fedfusion_jax.data.tfds import cache
from fedfusion_jax.data.tfds.builders import prepare
from fedfusion_jax.data.tfds.records import check_supervised, read_columns
from fedfusion_jax.errors import InputError


def export(request: cache.Request, root: Path, target: Path) -> None:
    if Path(request.name).is_absolute():
        builder = tfds.builder_from_directory(request.name)
    else:
        builder = _find(request.name, root)
    check_supervised(builder.info, request)
    if not builder.is_prepared():
        builder = tfds.builder_from_directory(prepare(request.name, builder, root))
    columns, class_names, notes = read_columns(builder, request)
    prepared = Path(builder.data_dir)
    unofficial = cache.own_folders(root)[1] in prepared.parents
    cache.write(target, columns, prepared, class_names, notes, unofficial)


def _find(name: str, root: Path) -> tfds.core.DatasetBuilder:
    # The public tfds.builder passes over a prepared older version, and may ask cloud storage.
    for folder in filter(None, (root, *cache.own_folders(root))):
        with contextlib.suppress(tfds.core.DatasetNotFoundError):
            return builder_from_files(name, data_dir=folder)
    # TFDS stops registering its builders, in silence, at the first family that fails to import.
    for family in ("image_classification", "text", "structured"):
        with contextlib.suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{family}")
    known = tfds.list_builders(with_community_datasets=False)
    base = name.split("/")[0].split(":")[0]
    if base not in known:
        close = difflib.get_close_matches(base.lower(), ["digits", *known], n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(
            f"{name} is neither an existing path nor a TFDS data set.{hint} "
            f"Common names are digits, {', '.join(cache.WITHOUT_TENSORFLOW)}."
        )
    return tfds.builder(name, data_dir=root, try_gcs=False)


def main(request_json: str, root: str, target: str) -> int:
    request = cache.Request(**json.loads(request_json))
    logging.set_verbosity(logging.ERROR)
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            export(request, Path(root), Path(target))
        return 0
    except InputError as error:
        message = str(error)
    except ImportError as error:
        message = (
            f"TFDS needs another package for {request.name}: {error}. "
            "Install it; TensorFlow comes with the extra fedfusion-jax[tensorflow]."
        )
    except Exception as error:  # TFDS and its hundreds of builders raise every kind
        message = (
            f"TFDS could not load {request.name}: {type(error).__name__}: {str(error)[:1000]}\n"
            f"Check the name. If its files in {root} are damaged, delete them and load it again."
        )
    print(f"\n{json.dumps(message)}")
    return cache.REFUSED


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
