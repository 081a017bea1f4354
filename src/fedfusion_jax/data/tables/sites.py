"""Which client each row belongs to, and which of a folder's files are no site's."""

import collections
import re
from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.labels import Column
from fedfusion_jax.data.splits import copies, row_hashes
from fedfusion_jax.data.tables.cells import GAPS, Table, spelling_key
from fedfusion_jax.data.tables.kinds import kind_by_name
from fedfusion_jax.data.tables.names import read_names
from fedfusion_jax.data.tables.numbers import parse, plain_numbers
from fedfusion_jax.errors import InputError

SITE_KEY = re.compile(r"(client|site|silo|hospital|cent(er|re)|clinic|party|user)(id|name)?")
_COMPARED = 16  # columns


def read_clients(table: Table, column: str | None, notes: list[str]) -> np.ndarray | None:
    """Each row's client: its id in `column`, or else its file's site. A test row's may be None."""
    if column:
        named = np.array([column not in file.lacks for file in table.files])[table.file]
        return np.where(named, read_names(table, column, "client id", notes, named), np.array(None))
    if not all(file.site or file.test for file in table.files):
        return None
    spellings: dict[str, str] = {}
    sites = [f.site and spellings.setdefault(f.site.casefold(), f.site) for f in table.files]
    used = dict.fromkeys(sites[at] for at in np.unique(table.file) if sites[at])
    notes.append(f"The files' names give the clients: {listed([*used])}.")
    return np.array(sites, object)[table.file]


def find_tested_rows(
    table: Table, client: np.ndarray | None, holdout_clients: Sequence[str]
) -> np.ndarray:
    """Return a mask of the rows that are in a test file or belong to a held-out client."""
    if client is None or not holdout_clients:
        return table.test
    return table.test | (Column("client", client.astype(str)).matches(holdout_clients) >= 0)


def pooled_files(table: Table) -> list[int]:
    """The positions of the files that hold other files' rows, and nothing else."""
    lacking = {column for file in table.files for column in file.lacks}
    shared = [c for c in table.columns if c not in lacking and kind_by_name(table, c) != "vector"]
    names = [column for column in shared if kind_by_name(table, column) != "identifier"]
    if not names or len(table.files) < 2:
        return []
    columns = [_comparable(table, column) for column in names[-_COMPARED:]]
    by_chance = copies(columns) is None
    hashes = np.split(row_hashes(columns), np.cumsum(np.bincount(table.file))[:-1])
    rows = {at: collections.Counter(own.tolist()) for at, own in enumerate(hashes)}
    holders = collections.Counter(row for own in rows.values() for row in own)
    pooled = []
    # Of two copies, the one with the longer name goes, as in `lyon (1).csv`.
    for at in sorted(rows, key=lambda at: (-len(hashes[at]), -len(table.files[at].name))):
        own, file = rows[at], table.files[at]
        if len(hashes[at]) < 5 or any(holders[row] < 2 for row in own):
            continue
        others = [other for other in rows if other != at]
        peers = [other for other in others if table.files[other].test == file.test]
        if by_chance:  # rows of a few categories recur, so only exactly the others' sum counts
            total = collections.Counter(row for other in others for row in hashes[other].tolist())
            repeats = len(peers) > 1 and total == own
        else:
            repeats = any(rows[other].keys() <= own.keys() for other in peers)
        if repeats:
            pooled.append(at)
            holders.subtract(rows.pop(at).keys())
        elif not by_chance and (source := [o for o in peers if rows[o].keys() & own.keys()]):
            raise InputError(
                f"Every row of {file.name} is also in another file, such as "
                f"{table.files[source[0]].name}. Move the one that is no site's out of the folder."
            )
    return pooled


def _comparable(table: Table, column: str) -> np.ndarray:
    """A number for each cell, the same however its file writes it."""
    values = plain_numbers(table.columns[column], ".")
    if values is None:
        texts, codes = table.cells(column)
        point, comma = parse(texts, "."), parse(texts, ",")
        values = np.where(np.isnan(point), comma, point)
        words = [at for at in np.flatnonzero(np.isnan(values)) if texts[at].casefold() not in GAPS]
        keys = np.array([spelling_key(texts[at]) for at in words], object)
        values[words] = -(2.0**40) * (1 + np.unique(keys, return_inverse=True)[1])
        values = values[codes]
    return np.nan_to_num(values, nan=2.0**40).clip(-1e38, 1e38).astype(np.float32)
