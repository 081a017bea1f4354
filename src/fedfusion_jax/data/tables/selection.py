"""Which of a table's rows are used, and what keeps them together or in order in a split."""

from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.labels import Column, positions
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.outputs import Arrays, require_shared
from fedfusion_jax.data.splits import places
from fedfusion_jax.data.study import DROP, MULTILABEL, REFUSE, Study
from fedfusion_jax.data.tables.cells import ABSENT, GAPS, Table
from fedfusion_jax.data.tables.dates import DATE, read_dates
from fedfusion_jax.data.tables.fitting import Features
from fedfusion_jax.data.tables.identifiers import is_site_id
from fedfusion_jax.data.tables.kinds import by_likelihood, groups_of
from fedfusion_jax.data.tables.markers import find_possible_categories
from fedfusion_jax.data.tables.numbers import numbers_among, read_numbers
from fedfusion_jax.data.tables.roles import Roles
from fedfusion_jax.data.tables.targets import unlabelled
from fedfusion_jax.data.tables.units import find_row_units
from fedfusion_jax.errors import InputError, warn


def with_labels(
    table: Table, roles: Roles, options: TableOptions, study: Study, notes: list[str]
) -> Table:
    """The table without its rows that have no label."""
    lacking = {c: unlabelled(table, c, roles.labels, study, options.decimal) for c in roles.labels}
    for label in roles.labels if options.missing == REFUSE else ():
        table.refuse(label, lacking[label], "is a missing label. Fill it in, or remove the row.")
    fix = "Check --label-column, or move the file away."
    rows = _rows_without(table, lacking, "no label", fix, notes, require_every_site=study.strict)
    return table if len(rows) == len(table) else table.take(rows)


def without_gaps(
    table: Table,
    roles: Roles,
    features: Features | None,
    options: TableOptions,
    study: Study,
    notes: list[str],
) -> np.ndarray | None:
    """The rows that have no gap, if the others are to be dropped."""
    if options.missing != DROP:
        return None
    gaps = features.gaps() if features else {}
    declared = set(map(table.find, options.categorical_columns))
    for column in features.named() if features and study.strict else ():
        if column in gaps:
            words = gaps[column] & find_possible_categories(table, column, GAPS - ABSENT)
            gaps[column] &= ~words
            table.refuse(
                column,
                words & (column not in declared),
                "could be a category or a missing value, whose row --missing drop would remove. "
                "Name the column in --categorical-columns, or this value in --missing-values.",
            )
    if roles.client:
        named = np.array([roles.client not in file.lacks for file in table.files])[table.file]
        gaps[roles.client] = table.cells(roles.client, coded=False).among(ABSENT) & named
    sparse = [column for column, rows in gaps.items() if rows.mean() > 0.25]
    fix = f"Use --missing fill, or name {listed(sparse) or 'columns'} in --ignore-columns."
    return _rows_without(table, gaps, "a gap", fix, notes)


def _rows_without(
    table: Table,
    marked: dict[str, np.ndarray],
    what: str,
    fix: str,
    notes: list[str],
    require_every_site: bool = False,
) -> np.ndarray:
    kept = ~np.any([np.zeros(len(table), bool), *marked.values()], axis=0)
    for at in np.setdiff1d(table.file, table.file[kept]) if not kept.all() else ():
        cause = f"Every row of {table.files[at].name} has {what}"
        is_site = table.files[at].site and not table.files[at].test
        if not (kept & ~table.test).any() or (require_every_site and is_site):
            raise InputError(f"{cause}. {fix}")
        warn(f"{cause}, so the file is not used. {fix}")
    if not kept.all():
        notes.append(f"{(~kept).sum()} of {len(table)} rows have {what}, and are not used.")
    return np.flatnonzero(kept)


def check_tags(
    y: np.ndarray, names: Sequence[str], roles: Roles, client: np.ndarray | None, study: Study
) -> None:
    """Refuse a private list of tags that one client lengthens."""
    if study.task != MULTILABEL or study.classes or list(names) in ([], roles.labels):
        return
    if not study.encoding or min(positions(names, study.encoding.classes)) < 0:
        rows, tags = np.nonzero(y)
        holders = rows if client is None else Column("client", client.astype(str)).rows[rows]
        require_shared(names, tags, holders)


def check_shared_units(
    table: Table, units: Sequence[tuple[str, str]], client: np.ndarray | None, decimal: str | None
) -> None:
    """Reject a unit sign that a private encoding would record because of a single client."""
    for column, unit in ((table.require(name), unit) for name, unit in units if unit):
        rows = find_row_units(table, column, numbers_among(table, column, decimal)) == unit
        if (rows.sum() if client is None else len(set(client[rows]))) < 2:
            problem = (
                f"has the sign {unit!r}, which one client alone writes in this column, and a "
                "private model must not reveal that. Remove the signs."
            )
            table.refuse(column, rows, problem)


def groups_and_times(
    table: Table,
    roles: Roles,
    client: np.ndarray | None,
    options: TableOptions,
    study: Study,
    notes: list[str],
) -> Arrays:
    """The `group` and the `time` of each row of the training files, where the table has them."""
    arrays, training = {}, ~table.test
    ids = [c for c in roles.of("group") if not is_site_id(table, c, client)]
    ids = [roles.group] if roles.group else ids
    if study.private:  # their values must not decide among them
        ids = sorted(ids, key=by_likelihood)[:1]
    if ids:
        group, used = groups_of(table, ids)
        if study.private:  # a row without an id must not be named by its place in the table
            owners = Column(
                "client", np.zeros(len(table)) if client is None else client.astype(str)
            )
            own = places(owners.rows, owners.names, len(table))
            for row in (row for row, name in enumerate(group) if name.startswith("\n")):
                group[row] = f"\n{own[row]}"
        arrays["group"] = group[training]
        if table.test.any():
            arrays["group_test"] = group[table.test]
        notes.append(f"Rows with the same {' or '.join(used)} stay on one side of every split.")
    if column := roles.time:
        if any(map(DATE.fullmatch, table.cells(column).values[:100])):
            time = read_dates(table, column, lenient=not study.strict)[0]
        else:
            (time,), _ = read_numbers(table, [column], options.decimal)
        table.refuse(column, np.isnan(time) & training, "is a missing time. Fill it in.")
        arrays["time"] = time[training]
    return arrays
