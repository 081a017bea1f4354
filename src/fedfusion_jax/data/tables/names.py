"""A table's labels and client ids, with the spellings of one name brought together."""

import collections
import re

import numpy as np

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.tables.cells import ABSENT, Table, shortest, spelling_key
from fedfusion_jax.data.tables.numbers import are_numbers
from fedfusion_jax.errors import InputError

_FRACTION = re.compile(r"[+-]?\d*[.,]\d+([eE][+-]?\d+)?")
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+[1-9]\d")  # how a spreadsheet shortens a long id
_MAX_FRACTIONS = 20


def read_names(
    table: Table, column: str, role: str, notes: list[str], rows: np.ndarray | None = None
) -> np.ndarray:
    """Each row's name, in its commonest spelling. `role` is "label" or "client id".

    Only `rows` need have one. Under privacy the spelling is in small letters instead.
    """
    cells = table.cells(column, coded=role == "label")
    rows = np.ones(len(table), bool) if rows is None else rows
    fix = "Fill it in, or leave out rows with a gap with --missing drop."
    declared = table.declared.get(column, ())
    missing = cells.among(ABSENT - {name.casefold() for name in declared})
    table.refuse(column, missing & rows, f"is a missing {role}. {fix}")
    rounded = cells.map(lambda cell: bool(_ROUNDED.fullmatch(cell)), bool)
    table.refuse(column, rounded, f"is a rounded {role}. Export the column as text.")
    _check_last_cell(table, column)

    spellings = collections.defaultdict(list)
    for cell, _ in collections.Counter(cells.counts()).most_common():
        spellings[spelling_key(cell)].append(cell)
    chosen: dict[str, str] = {}
    merged: list[str] = []
    apart: list[str] = []
    declared_spellings = {spelling_key(name): name for name in declared if len(name) > 1}
    for plain, same in spellings.items():
        # Single letters are a real alphabet of classes, as in handwriting.
        letters = all(len(cell) == 1 for cell in same)
        chosen |= {cell: shortest(cell if letters else same[0]) for cell in same}
        if table.notation.by_cell and role == "label":
            chosen |= {cell: plain if len(cell) > 1 else cell for cell in same}
        if plain in declared_spellings:
            chosen |= dict.fromkeys(same, declared_spellings[plain])
        if {*same} <= {*declared}:
            chosen |= {cell: cell for cell in same}
        elif len(set(map(shortest, same))) > 1:
            chosen |= {cell: cell for cell in same if cell in declared}
            (apart if letters else merged).append(" / ".join(same))
    if merged:
        notes.append(f"These spellings count as one {role} each: {listed(merged)}.")
    if apart:
        notes.append(f"These letters count as different {role}s: {listed(apart)}.")
    return cells.map(chosen.get)


def check_classes(table: Table, column: str, across_files: bool) -> None:
    """Refuse labels that are measurements, or are numbers in some places and words in others."""
    cells = table.cells(column)
    if sum(bool(_FRACTION.fullmatch(shortest(cell))) for cell in cells.values) > _MAX_FRACTIONS:
        table.refuse(
            column,
            cells.map(lambda cell: bool(_FRACTION.fullmatch(shortest(cell))), bool),
            "is a measurement, not a class. Use --task regression, cut it in two with "
            "--label-threshold, or name another column with --label-column.",
        )
    words = ~are_numbers(cells.values)[cells.codes]
    sizes, worded = np.bincount(table.file), np.bincount(table.file, words)
    lone = ((worded == 1) & (sizes >= 10))[table.file] | (words.sum() == 1 and len(words) >= 10)
    table.refuse(column, words & lone, "is the one label that is not a number. Correct it.")
    numbers, texts = (np.flatnonzero((worded == n) & (sizes > 0)) for n in (0, sizes))
    if across_files and len(numbers) and len(texts):
        raise InputError(
            f"The labels are numbers in {table.files[numbers[0]].name} and words in "
            f"{table.files[texts[0]].name}. Write each class alike in every file, or if they are "
            "different classes, name them all with --classes."
        )


def _check_last_cell(table: Table, column: str) -> None:
    """Refuse a file that ends in the middle of a name."""
    cells = table.cells(column, coded=False)
    ends = np.flatnonzero(np.diff(table.file, append=-1))
    for row in (row for row in ends if table.files[table.file[row]].unterminated == column):
        last, own = cells.values[cells.codes[row]], cells.counts(table.file == table.file[row])
        longer = [cell for cell in own if cell != last and cell.startswith(last)]
        if longer and last and own[last] == 1 and not last[-1].isdigit():
            table.refuse(
                column,
                np.arange(len(table)) == row,
                f"ends the file and looks like {longer[0]!r} cut short, so the file may be "
                "truncated. If it is whole, add a line break at its end.",
            )
