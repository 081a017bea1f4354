"""A data set from tables."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.checks import listed, read_bytes
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.compatibility import check_new_rows
from fedfusion_jax.data.encoding.stored import Layout, Notation
from fedfusion_jax.data.encoding.table import TableEncoder
from fedfusion_jax.data.encoding.tokenizer import tokenizer_of
from fedfusion_jax.data.examples import Arrays, labelled
from fedfusion_jax.data.folders import (
    TABLE_SUFFIXES,
    DataFile,
    find_other_files,
    named_files,
    partition_keys,
    suffix_of,
)
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.study import CLASSIFICATION, NEXT_TOKEN, Study
from fedfusion_jax.data.tables import fitting, identifiers, prompts, selection
from fedfusion_jax.data.tables.arrow import (
    TOKENS_COLUMN,
    is_array,
    is_image,
    token_labels,
    whole_cells,
)
from fedfusion_jax.data.tables.cells import Table, joined
from fedfusion_jax.data.tables.names import check_classes
from fedfusion_jax.data.tables.numbers import read_numbers
from fedfusion_jax.data.tables.reading import MissingColumnError, read_file
from fedfusion_jax.data.tables.roles import TEXT_COLUMN, Roles, roles_of
from fedfusion_jax.data.tables.sites import SITE_KEY, find_tested_rows, pooled_files, read_clients
from fedfusion_jax.data.tables.targets import is_measured, label_names, read_targets
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key


def load_files(
    source: Path, files: Sequence[DataFile], options: TableOptions, study: Study
) -> Dataset:
    if labels := label_names(options.label_column, study.task):
        anchor, advice = labels[0], "Name the column to predict with --label-column"
    else:
        anchor, advice = options.text_column or TEXT_COLUMN, "Name the text with --text-column"
    advice += ", and if there is no header, all the columns with --columns."
    if labels and suffix_of(files[0].path) == ".txt":
        advice += " For plain text, use --task next-token."
    elif labels and tokenizer_of(study):
        advice += " For prompts and responses, use --task next-token."
    prompted = prompts.reads_prompts(study) and not options.text_column
    anchors = [prompts.PROMPT, anchor] if prompted else [anchor]
    keys = [{} if study.format_2 else partition_keys(source, file.path) for file in files]
    if hive := any(keys):  # Hive's folders are columns, and its files are no sites
        site = next((name for own in keys for name in own if SITE_KEY.fullmatch(key(name))), None)
        named = (*labels, *options.categorical_columns, *options.ignore_columns)
        if site and not options.client_column and key(site) not in map(key, named):
            options = dataclasses.replace(options, client_column=site)

    def read(file: DataFile, keys: Any) -> Table:
        errors = []
        for column in anchors:
            try:
                return read_file(file, keys, column, advice, options.columns)
            except InputError as error:
                errors.append(error)
        raise next((e for e in errors if not isinstance(e, MissingColumnError)), errors[-1])

    parts = {file.path: read(file, own) for file, own in zip(files, keys, strict=True)}
    if study.strict and source.is_dir() and (hive or any(file.site for file in files)):
        _check_skipped_tables(source, files, anchor, lambda path: read(DataFile(path), {}))
    notes = []
    if len(files) > 1 and not (study.format_2 or all(keys)):
        pooled = [files[at].path for at in pooled_files(joined("", [*parts.values()], Notation()))]
        if pooled:
            notes = [f"{listed([path.name for path in pooled])} only repeats other files' rows"]
            if study.private:
                raise InputError(f"{notes[0]}. Move it out of {source}.")
            files = named_files(source, [path for path in parts if path not in pooled])
    tables = [
        dataclasses.replace(part, files=(part.files[0]._replace(site=site),))
        for file in sorted(files, key=lambda file: file.test)
        for part, site in [(parts[file.path], None if hive else file.site)]
    ]
    data = load_tables(source, tables, options, study)
    return data.with_note(f"{notes[0]}, and is not used.") if notes else data


def _check_skipped_tables(
    directory: Path, files: Sequence[DataFile], anchor: str, read: Callable[[Path], Table]
) -> None:
    """Reject a file that has the sites' columns, but would be skipped because of its suffix."""
    read_as_text = suffix_of(files[0].path) == ".txt"
    suffixes = {*TABLE_SUFFIXES} - {".txt"} if read_as_text else {".txt"}
    for path in find_other_files(directory, files):
        is_table = False
        if suffix_of(path) == ".json":
            is_table = f'"{anchor}":'.encode() in read_bytes(path)
        elif suffix_of(path) in (*suffixes, ".dat", ".psv", ""):
            with contextlib.suppress(InputError):
                is_table = len(read(path).columns) > 1
        if is_table:
            raise InputError(
                f"{path} has the column {anchor!r}, but would be skipped because of its format. "
                f"Save it like {files[0].path.name}, or move it out of {directory}."
            )


def load_tables(source: Path, parts: list[Table], options: TableOptions, study: Study) -> Dataset:
    """A data set from the tables of the training set, followed by those of any test set."""
    layout = study.encoding and study.encoding.layout
    stored = layout.notation if layout else Notation()
    codes = options.missing_values or stored.missing_values
    notation = Notation(options.columns, codes, options.decimal or stored.decimal, study.private)
    if study.strict:
        notation = dataclasses.replace(
            notation, units=stored.units, assumed_marks=stored.assumed_marks
        )
    study = dataclasses.replace(study, from_table=True)
    table = joined(str(source), parts, notation)
    notes = list(table.notes)
    roles = roles_of(table, options, study)
    images = roles.example and is_image(table.columns[roles.example].type)
    if options.image_size and not images:
        raise InputError(f"image_size cannot apply to {source}. Leave it out.")

    if study.strict and len(roles.labels) == 1 and not is_measured(study):
        same_task = study.encoding and study.encoding.task == study.task
        stored_classes = study.encoding.classes if study.encoding and same_task else ()
        table = table.with_classes(roles.labels[0], study.classes or stored_classes)
    table = selection.with_labels(table, roles, options, study, notes)
    features = None if roles.example else fitting.read_features(table, roles.kinds, options, study)
    if (rows := selection.without_gaps(table, roles, features, options, study, notes)) is not None:
        features = features and features.take(rows)
        table = table.take(rows)
    y: np.ndarray | None = None
    names: Sequence[str] = ()
    if study.task != NEXT_TOKEN:
        y, names = read_targets(table, roles.labels, study, options.decimal, notes)
    elif roles.example == TOKENS_COLUMN and not study.format_2:
        y = token_labels(table, options.ignore_columns)
    if study.task == CLASSIFICATION and not (is_measured(study) or study.classes):
        check_classes(table, roles.labels[0], across_files=not study.format_2)
    client = read_clients(table, roles.client, notes)
    tested = find_tested_rows(table, client, study.holdout_clients)
    if study.strict:
        if not (roles.example or options.text_column or study.stored(TableEncoder)):
            identifiers.check_dropped_ids(table, roles, client)
        identifiers.check_split_by_id(table, roles, client, tested)
    if study.private and y is not None:
        selection.check_tags(y, names, roles, client, study)
        if names == roles.labels:  # as the user spells them, and not as the first site does
            names = label_names(options.label_column, study.task)
    x = whole_cells(table, roles.example) if roles.example else np.arange(len(table))
    if roles.example and prompts.reads_prompts(study) and isinstance(x[0], str):
        x = prompts.as_written(table, roles.example, roles.labels)
    arrays = _by_side(table.test, x=x, y=y, client=client)
    arrays |= selection.groups_and_times(table, roles, client, options, study, notes)

    if features is None:
        notes.append(f"The only feature is the column {roles.example!r}.")
        if study.task == NEXT_TOKEN and roles.labels:
            notes[-1] = (
                f"{roles.example!r} is the prompt, and only {roles.labels[0]!r} is predicted."
            )
        place = f"{source}, column {roles.example!r}"
        data = _of_whole_examples(place, arrays, bool(images), names, options, study)
    else:
        content = [column[: len(arrays["x"])] for column in features.content()]
        try:
            data = labelled(arrays, study, names, content)
        except InputError as error:
            raise InputError(f"{table.source}, column {listed(roles.labels)}: {error}") from None
        encoder = fitting.fit(features, data.x, study)
        if study.strict:
            new_rows = None if study.stored(TableEncoder) else tested
            check_new_rows(encoder, features.table, features.numbers, new_rows)
        x = encoder.encode(features.table, features.numbers, options.decimal)
        notes.append(fitting.describe(features, roles.kinds, encoder))
        notation = dataclasses.replace(encoder.notation, by_cell=notation.by_cell)
        size = len(encoder.text.names) if encoder.text else None
        del features
        data = data.with_features(x[data.x], x[data.x_test], encoder=encoder, vocabulary_size=size)
    if study.strict:
        notation = _add_label_units(notation, table, roles, options, study)
        if study.private:
            new_units = [pair for pair in notation.units if pair not in stored.units]
            selection.check_shared_units(table, new_units, client, options.decimal)
    ids = [*roles.of("identifier"), *filter(None, [roles.group]), *roles.of("group")]
    layout = Layout(
        tuple(roles.labels), next(iter(ids), None), roles.client, roles.example, notation
    )
    layout = layout.in_plain_spelling(ids) if study.private else layout
    return data.with_features(data.x, data.x_test, filter(None, notes), layout=layout)


def _add_label_units(
    notation: Notation, table: Table, roles: Roles, options: TableOptions, study: Study
) -> Notation:
    """Return `notation` with the units of numeric labels, unless it has them already."""
    if not is_measured(study) or is_array(table.columns[roles.labels[0]].type):
        return notation
    _, shown = read_numbers(table, roles.labels, options.decimal, list(table.columns))
    units = dict(shown.units) | dict(table.notation.units) | dict(notation.units)
    return dataclasses.replace(notation, units=tuple(sorted(units.items())))


def _by_side(test: np.ndarray, **columns: np.ndarray | None) -> Arrays:
    """The training and the test rows of each column, without clients that are not all known."""
    arrays = {}
    for name, values in columns.items():
        for suffix, rows in (("", ~test), ("_test", test)):
            if values is not None and rows.any() and (name != "client" or all(values[rows])):
                arrays[name + suffix] = values[rows]
    return arrays


def _of_whole_examples(
    place: str,
    arrays: Arrays,
    images: bool,
    names: Sequence[str],
    options: TableOptions,
    study: Study,
) -> Dataset:
    if options.categorical_columns:
        raise InputError(f"categorical_columns cannot apply to {place}. Leave it out.")
    if images and study.task != NEXT_TOKEN:
        from fedfusion_jax.data.images import of_images  # Pillow loads slowly

        return of_images(arrays, options.image_size, study, (), names)
    whole = "xy" if study.task == NEXT_TOKEN else "x"
    given = {name: list(v) if name[0] in whole else v for name, v in arrays.items()}
    try:
        return build(study, **given, target_names=names)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
