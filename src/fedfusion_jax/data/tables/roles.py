"""Which column of a table plays which part."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding.table import TableEncoder
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.study import NEXT_TOKEN, Study
from fedfusion_jax.data.tables.arrow import TOKENS_COLUMN, is_array, is_image
from fedfusion_jax.data.tables.cells import Table
from fedfusion_jax.data.tables.kinds import UNUSED, Kind, kind_by_name, kinds_of
from fedfusion_jax.data.tables.prompts import reads_prompts, with_prompt
from fedfusion_jax.data.tables.targets import label_names
from fedfusion_jax.errors import InputError

TEXT_COLUMN = "text"  # for next-token, which has no label


class Roles(NamedTuple):
    labels: list[str]
    client: str | None
    group: str | None  # as the user named it
    time: str | None
    example: str | None  # the column whose cells are whole examples: images, lists or a text
    kinds: dict[str, Kind]  # of all the others that are not ignored

    def of(self, *kinds: Kind) -> list[str]:
        return [column for column, kind in self.kinds.items() if kind in kinds]


def roles_of(table: Table, options: TableOptions, study: Study) -> Roles:
    responses: list[str] = []
    if reads_prompts(study):
        options, responses = with_prompt(table, options)

    def named(name: str | None) -> str | None:
        """Public data needs only the features and the labels."""
        return name and (table.find(name) if study.public else table.require(name, tested=False))

    labels = responses or list(map(table.require, label_names(options.label_column, study.task)))
    ignored = {table.find(name) or named(name) for name in options.ignore_columns}
    group, time = named(options.group_column), named(options.time_column)
    client = named(options.client_column or table.find("client"))
    if not options.client_column and client in {*labels, *ignored}:
        client = None
    forced: dict[str, Kind] = {table.require(n): "categorical" for n in options.categorical_columns}
    if options.text_column:
        forced = {table.require(options.text_column): "text"}
    taken = {*labels, client, group, time, *ignored}
    if both := sorted(forced.keys() & taken | {group, time} & {*labels}):  # type: ignore[type-var]
        raise InputError(
            f"{listed(both)} cannot be a feature, the label, the client, the group, the time or "
            "ignored all at once. Give each column one part."
        )

    stored = None if study.task == NEXT_TOKEN else study.stored(TableEncoder)
    used = set(map(table.find, stored.columns)) if stored else set()
    if stored and study.strict:
        numeric = {table.find(each.column) for each in stored.numeric}
        if conflicts := [c for c in table.columns if c in used & ignored | numeric & {*forced}]:
            raise InputError(
                f"The first model reads {listed(conflicts)} as it was trained to, so "
                "--ignore-columns and --categorical-columns cannot apply. Leave them out."
            )
    free = [column for column in table.columns if column not in taken | used]
    guessed = [c for c in free if c not in forced and not is_image(table.columns[c].type)]
    if study.private:
        found = {column: kind_by_name(table, column) for column in guessed}
        for column in (column for column in guessed if found[column] in UNUSED):
            table.require(column, tested=False)  # or one site's column would be in the encoding
    else:
        training = table.take(np.flatnonzero(~table.test)) if table.test.any() else table
        found = kinds_of(training, guessed, study.format_2)
    found |= forced
    kinds = {column: found[column] for column in free if column in found}
    example = None if stored else _example(table, free, kinds, options, study)
    if stored:  # the features are settled, but not the ids
        kinds = {column: kind if kind in UNUSED else "unknown" for column, kind in kinds.items()}
    elif example or options.text_column:
        kinds = {c: kind for c, kind in kinds.items() if kind in UNUSED or c in forced}
    if not (stored or example or set(kinds.values()) - {*UNUSED}):
        raise InputError(
            f"{table.source} has no feature among its columns {table.describe_columns()}. Add "
            "one, or if a column of distinct values is text, name it with --text-column."
        )
    return Roles(labels, client, group, time, example, kinds)


def _example(
    table: Table, free: Sequence[str], kinds: dict[str, Kind], options: TableOptions, study: Study
) -> str | None:
    types = {} if options.text_column else {column: table.columns[column].type for column in free}
    found = [column for column, kind in types.items() if is_image(kind) or is_array(kind)]
    if TOKENS_COLUMN in found and not study.format_2:
        return TOKENS_COLUMN
    features = [column for column in free if kinds.get(column) not in UNUSED]
    if len(features) > 1 and study.task != NEXT_TOKEN and not study.format_2:
        # Flat lists can stand beside other features. Images and nested lists cannot.
        found = [c for c in found if is_image(types[c]) or is_array(types[c].value_type)]
    if len(found) > 1:
        raise InputError(
            f"{table.source} has several columns of images or lists: {listed(found)}. "
            "Name all but one in --ignore-columns."
        )
    if found or study.task != NEXT_TOKEN:
        return table.require(found[0]) if found else None
    return table.require(options.text_column or TEXT_COLUMN)
