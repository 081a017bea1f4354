"""Id columns: which ones are unambiguous, and whether a given split separates their values."""

import re

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.splits import first_rows
from fedfusion_jax.data.tables.cells import ABSENT, Table, spelling_key
from fedfusion_jax.data.tables.kinds import (
    MAX_CATEGORIES,
    group_names,
    is_person,
    is_subject_id,
    kind_by_name,
)
from fedfusion_jax.data.tables.numbers import are_numbers
from fedfusion_jax.data.tables.roles import Roles
from fedfusion_jax.data.tables.sites import SITE_KEY
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key

_PANDAS_INDEX = "unnamed:0"
_UNIQUE_SHARE = 0.9  # of the rows; an id with so many values repeats only in duplicated rows


def is_site_id(table: Table, column: str, client: np.ndarray | None) -> bool:
    """Return whether `column` only repeats each row's client, as `hospital_id` may."""
    if client is None or is_person(column):
        return False
    if table.notation.by_cell:
        return bool(SITE_KEY.fullmatch(key(column)))
    return _determines(client.astype(str), table.cells(column).codes)


def check_dropped_ids(table: Table, roles: Roles, client: np.ndarray | None) -> None:
    """Reject columns that would be dropped as ids, but could be features.

    A repeated id is unambiguous if it names a subject, such as a patient, if each of its values
    belongs to one subject, or if it only repeats the client.

    Raises:
        InputError: with the ambiguous columns and the flags that settle them.
    """
    subjects = [c for c in roles.of("group") if is_subject_id(c, table.cells(c).values)]
    subject_names = [group_names(table, c) for c in filter(None, [roles.group, *subjects])]
    ambiguous = []
    for column in roles.of("group"):
        if column in subjects or key(column) == _PANDAS_INDEX or is_site_id(table, column, client):
            continue
        names = group_names(table, column)
        owners = table.file if client is None else client
        distinct_count = len({*zip(owners.tolist(), names.tolist(), strict=True)})
        repeats = distinct_count < _UNIQUE_SHARE * len(names)
        possible_categories = repeats and 1 < len(set(names)) <= MAX_CATEGORIES
        if possible_categories and not any(
            _determines(names, subject) for subject in subject_names
        ):
            ambiguous.append(column)
    if ambiguous:
        raise InputError(
            f"{table.source}: the repeated values of {listed(ambiguous)} could be categories or "
            "ids. Name each such column in --categorical-columns to use it as a feature, in "
            "--group-column to keep its rows on one side of every split, or in --ignore-columns."
        )
    for column in roles.of("identifier"):
        texts = table.cells(column).values
        if any(re.search(r"[.,]\d*[1-9]", text) for text in texts[:20]) and all(are_numbers(texts)):
            raise InputError(
                f"{table.source}: {column!r} is named like an id, but holds fractions. Rename it "
                "to use it as a feature, or name it in --ignore-columns."
            )


def check_split_by_id(
    table: Table, roles: Roles, client: np.ndarray | None, tested: np.ndarray
) -> None:
    """Reject `tested` rows, of test files or held-out clients, that share a training row's id.

    Raises:
        InputError: with the column, the number of shared values and the first of them.
    """
    if not tested.any():
        return
    for column in [roles.group] if roles.group else roles.of("group", "identifier"):
        if not roles.group and not _identifies_rows_across_files(table, roles, column, client):
            continue
        names = group_names(table, column)
        if shared := sorted({*names[~tested]} & {*names[tested]}):
            side = "test files" if table.test.any() else "held-out clients"
            fix = "Join the files" if table.test.any() else "Leave out --holdout-clients"
            raise InputError(
                f"{len(shared)} values of {column!r}, such as {shared[0]!r}, are in both the "
                f"training rows and the {side}, so test scores would be too high. {fix}, and a "
                "test set is split off by group, or remove those rows from one side. If the "
                "overlap is intended, or each file numbers its own ids, name the column in "
                "--ignore-columns" + (" instead of --group-column." if roles.group else ".")
            )


def _identifies_rows_across_files(
    table: Table, roles: Roles, column: str, client: np.ndarray | None
) -> bool:
    """Return whether equal values in two files are the same entity, other than the client."""
    cells = table.cells(column, coded=False)
    if client is not None and _determines(client.astype(str), cells.codes):
        return False
    if key(column) == _PANDAS_INDEX or is_site_id(table, column, client):
        return False
    if roles.kinds[column] == "identifier" and kind_by_name(table, column) in ("text", "unfitted"):
        return False  # distinct strings under another name, which may recur by chance
    training_codes = (table.file.astype(np.int64) * len(cells.values) + cells.codes)[~table.test]
    unique_in_file = len(np.unique(training_codes)) == len(training_codes)
    numbered = all(spelling_key(t).isdigit() or t.casefold() in ABSENT for t in cells.values)
    return is_person(column) or not (numbered and unique_in_file)  # row numbers restart


def _determines(keys: np.ndarray, values: np.ndarray) -> bool:
    """Return whether all rows with one entry in `keys` have one entry in `values`."""
    return bool((values == values[first_rows(keys)]).all())
