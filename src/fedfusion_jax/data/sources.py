"""Which reader a name or a path calls for."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedfusion_jax import defaults
from fedfusion_jax.data.checks import whole_number
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.digits import load_digits
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.folders import (
    TABLE_SUFFIXES,
    DataFile,
    check_unreadable_files,
    data_files,
    suffix_of,
    train_and_test,
)
from fedfusion_jax.data.idx import idx_files, load_idx
from fedfusion_jax.data.image_folders import has_images
from fedfusion_jax.data.leaf import load_leaf
from fedfusion_jax.data.npz import load_npz
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.overlap import check_overlap
from fedfusion_jax.data.plain_text import load_plain_text
from fedfusion_jax.data.study import CLASSIFICATION, FILL, MULTILABEL, NEXT_TOKEN, Study, names_in
from fedfusion_jax.data.tfds.cache import Request, load_tfds
from fedfusion_jax.errors import InputError

_TFDS_NAME = re.compile(r"[A-Za-z][\w-]*(/[\w.-]+)?(:[\d.*]+)?", re.ASCII)
_FILES = (*TABLE_SUFFIXES, ".json", ".npz")
_KINDS = (
    "digits, a TFDS name, an .npz, CSV, TSV, Parquet or LEAF JSON file, a folder of IDX files or "
    "of tables, a folder with a subfolder of images for each class, or a Hugging Face data set"
)

Folder = str | os.PathLike[str] | None


def load(
    source: str | os.PathLike[str],
    *,
    task: str = CLASSIFICATION,
    label_column: str = defaults.LABEL_COLUMN,
    label_threshold: float | None = None,
    client_column: str | None = None,
    group_column: str | None = None,
    time_column: str | None = None,
    text_column: str | None = None,
    categorical_columns: Sequence[str] = (),
    ignore_columns: Sequence[str] = (),
    columns: Sequence[str] = (),
    missing: str = FILL,
    missing_values: Sequence[str | float] = (),
    classes: Sequence[str] = (),
    decimal: str | None = None,
    test_fraction: float | None = None,
    folds: int | None = None,
    fold: int | None = None,
    holdout_clients: Sequence[str] = (),
    sequence_length: int | None = None,
    image_size: int | None = None,
    data_dir: Folder = None,
    private: bool = False,
    public_data: Folder = None,
    encoding: Encoding | None = None,
    preprocessor: Any = None,
    _format_2: bool = False,
    _lenient: bool = False,
) -> Dataset:
    """Load a data set. If it has no test set, a stratified fifth is held out.

    Args:
        source: `digits`, a TensorFlow Datasets name, or a path. A file is `.npz`, a table, LEAF's
            JSON or plain text. A folder holds IDX files, images by class, a table or a text for
            each client, LEAF's files, or a saved Hugging Face data set.
        task: classification, multilabel, regression or next-token.
        label_column: the table's column, or the TFDS feature, to predict. For multilabel and
            regression, several columns with commas between them.
        label_threshold: predict whether the label is above this number.
        client_column: the column or TFDS feature with client ids. By default, a table's `client`
            column if it has one.
        group_column: rows with one value in it stay on one side of every split. By default, a
            patient's or another subject's id that repeats.
        time_column: hold out each client's latest rows, by this column of dates or numbers.
        text_column: use only this column of a table, as token ids.
        categorical_columns: columns of a table that are categories, whatever they look like.
        ignore_columns: columns of a table to leave out.
        columns: the names for a table without a header.
        missing: for a table's gaps: "fill" a number with the training rows' mean and flag it,
            "drop" the row, or "refuse" the file.
        missing_values: a table's codes for a missing value, such as -200 or a dash.
        classes: the classes, in order. Examples of any other are left out.
        decimal: a table's decimal mark, "." or ",". Needed only where the file leaves it open.
        test_fraction: the share to hold out, where the data has no test set.
        folds: cut each client's examples into so many parts, where the data has no test set.
        fold: the one of those parts to test on, from 1.
        holdout_clients: the data's own clients that never train. All their examples are tested on.
        sequence_length: for next-token or a `preprocessor`, the number of tokens in an example.
        image_size: resize images to this height and width.
        data_dir: where TFDS keeps its data. By default, TFDS_DATA_DIR or ~/tensorflow_datasets.
        private: encode and split so that no client's examples change another's, or the encoding.
        public_data: another source, with the same columns and labels, to fit the encoding on.
        encoding: a model's or another data set's, to use instead of fitting one.
        preprocessor: a pretrained model's, which then reads the text or the image files.
    """
    study = Study(
        task,
        test_fraction,
        holdout_clients,
        label_threshold,
        sequence_length,
        classes,
        private,
        encoding,
        format_2=_format_2,
        folds=folds,
        fold=fold,
        preprocessor=preprocessor,
        lenient=_lenient,
    )
    options = TableOptions(
        label_column=label_column,
        client_column=client_column,
        group_column=group_column,
        time_column=time_column,
        text_column=text_column,
        categorical_columns=names_in(categorical_columns),
        ignore_columns=names_in(ignore_columns),
        decimal=decimal,
        columns=names_in(columns),
        missing=missing,
        missing_values=names_in(missing_values),
        image_size=None if image_size is None else whole_number("The image size", image_size),
    )
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise InputError(f"Cannot load {source!r:.80}. Give {_KINDS}; for arrays, use from_arrays.")
    try:
        if public_data is not None and encoding is None:
            study = _fitted_on(public_data, source, options, study, data_dir)
        return check_overlap(_load(source, options, study, data_dir))
    except OSError as error:
        raise InputError(f"Cannot load {source}: {error}. Check the path and the disk.") from None


def _fitted_on(
    public: str | os.PathLike[str],
    source: str | os.PathLike[str],
    options: TableOptions,
    study: Study,
    data_dir: Folder,
) -> Study:
    """`study` with the encoding and the classes of the public data."""
    if study.private and os.path.realpath(public) == os.path.realpath(source):
        raise InputError("public_data is the private data itself. Give other examples, or none.")
    fitting = dataclasses.replace(
        study, test_fraction=None, holdout_clients=(), private=False, public=True
    )
    data = _load(public, options, fitting, data_dir)
    named = study.task in (CLASSIFICATION, MULTILABEL) and study.label_threshold is None
    classes = data.class_names if named and data.classes > 1 else ()
    return dataclasses.replace(study, encoding=data.encoding, classes=classes)


def _load(
    source: str | os.PathLike[str], options: TableOptions, study: Study, data_dir: Folder
) -> Dataset:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib raises for ~nobody)
    if source == "digits" or (str(source).casefold() == "digits" and not path.exists()):
        options.allow(source)
        return load_digits(study)
    if not path.exists():
        named = isinstance(source, str) and _TFDS_NAME.fullmatch(source)
        if not named or suffix_of(path) in _FILES:
            raise InputError(f"{path} does not exist. Give {_KINDS}.")
        return _from_tfds(str(source), options, study, data_dir)
    if not path.is_dir():
        return _from_files(path, [DataFile(path)], options, study)
    if (path / "dataset_info.json").is_file() and (path / "features.json").is_file():
        return _from_tfds(str(path.resolve()), options, study, data_dir)
    return _from_folder(path, options, study)


def _from_tfds(name: str, options: TableOptions, study: Study, data_dir: Folder) -> Dataset:
    options.allow(name, "label_column", "client_column", "image_size")
    request = Request(name, options.label_column, options.client_column, options.image_size)
    return load_tfds(request, data_dir, study)


def _from_folder(folder: Path, options: TableOptions, study: Study) -> Dataset:
    saved = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if saved or (folder / "dataset_dict.json").is_file():
        from fedfusion_jax.data.tables.arrow import read_saved_dataset  # Arrow loads slowly
        from fedfusion_jax.data.tables.loading import load_tables

        if options.columns:
            raise InputError(f"{folder} names its own columns. Leave out --columns.")
        return load_tables(folder, read_saved_dataset(folder, options.label_column), options, study)
    if idx_files(folder):
        options.allow(folder)
        return load_idx(folder, study)
    if files := train_and_test(folder):
        if study.strict:
            check_unreadable_files(folder, files, splits_only=True)
        return _from_files(folder, files, options, study)
    if not has_images(folder):
        files, notes = data_files(folder, set(TABLE_SUFFIXES) - {".txt"}, [".txt"], [".json"])
        if files and study.strict:
            check_unreadable_files(folder, files)
        if files:
            data = _from_files(folder, files, options, study)
            return data.with_features(data.x, data.x_test, notes)
    from fedfusion_jax.data.images import load_images  # Pillow loads slowly

    options.allow(folder, "image_size")
    return load_images(folder, options.image_size, study)


def _from_files(
    source: Path, files: list[DataFile], options: TableOptions, study: Study
) -> Dataset:
    suffix = suffix_of(files[0].path)
    if suffix not in _FILES:
        raise InputError(f"{source} is not a kind of file that can be loaded. Give {_KINDS}.")
    plain = suffix == ".txt" and study.task == NEXT_TOKEN and not options.text_column
    if suffix in TABLE_SUFFIXES and not plain:
        from fedfusion_jax.data.tables.loading import load_files  # Arrow loads slowly

        return load_files(source, files, options, study)
    options.allow(source)
    if plain:
        return load_plain_text(files, study)
    return load_leaf(source, files, study) if suffix == ".json" else load_npz(source, study)
