"""Dates and times as numbers of days since 1970."""

import re
from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.tables.cells import GAPS, Cells, Table

_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(19|20)\d\d"
_EITHER_ORDER = r"\d\d?[-/.]\d\d?[-/.](\d\d){1,2}"
DATE = re.compile(
    rf"(\d{{4}}[-/.]\d\d?[-/.]\d\d?|{_YEAR}-(0\d|1[012])|(0\d|1[012])/{_YEAR}|{_EITHER_ORDER}"
    rf"|{_YEAR}\d{{4}}(?=T)|(\w{{3,9}},? )?(\d\d?\.?[ -]?{_MONTH},?[ -]?\d{{2,4}}"
    rf"|{_MONTH}( \d\d?,?| \d\d? [\d:]{{8}})?[ -]\d{{4}}))(,?[ T]\d.*)?",
    re.IGNORECASE,
)
_DAY_AND_MONTH = re.compile(r"(\d\d?)([-/.])(\d\d?)[-/.]")
_DAY = np.timedelta64(1, "D")
_YEAR_2040, _CENTURY = 25_567, 36_525  # in days
_NEVER = re.compile(r"(9999|000[01])-|\d\d?[-/.]\d\d?[-/.]9999")  # as databases write no date
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = "day first", "month first", "year first"


def read_dates(
    table: Table, column: str, likely: str = YEAR_FIRST, strict: bool = True, lenient: bool = False
) -> tuple[np.ndarray, str]:
    """A column's days, with NaN in the gaps, and the order in which its dates are written.

    Whether 01/02/2024 is in January follows from the other dates in its file, or else from
    `likely`. Unless the reading is `strict`, a cell that is no date counts as a gap.
    Dates such as 01.02.2024 are always day first, so they show no order for other files, unless
    the reader is `lenient`.
    """
    texts, codes = table.cells(column)
    cells = Cells(["" if _NEVER.match(text) else text for text in texts], codes)
    parts = [_DAY_AND_MONTH.match(cell) if DATE.fullmatch(cell) else None for cell in cells.values]
    first, second = (
        np.array([int(part[at]) if part else 0 for part in parts])[cells.codes] for at in (1, 3)
    )
    dotted = np.array([part is not None and part[2] == "." for part in parts])[cells.codes]
    by_day, by_month = (first > 12) | dotted & (second <= 12), second > 12
    if not table.notation.by_cell:
        shown = [np.bincount(table.file, rows)[table.file] > 0 for rows in (by_day, by_month)]
        problem = "has its day and month in another order than other rows. Write 2024-01-31."
        table.refuse(column, by_month & shown[0], problem)
        day_first = (by_day if lenient else by_day & ~dotted).any()
        by_day, by_month = shown
        if day_first != by_month.any():
            likely = DAY_FIRST if day_first else MONTH_FIRST
    if likely == YEAR_FIRST:
        problem = "could have its day or its month first. Write the dates as 2024-01-31."
        table.refuse(column, (first != second) & ~by_day & ~by_month, problem)
    days = _days(cells.values, False)[cells.codes]
    if (turned := (first > 0) & (by_day | ~by_month & (likely == DAY_FIRST))).any():
        days = np.where(turned, _days(cells.values, True)[cells.codes], days)
    if strict:
        problem = "is not a date, as this column's values must be. Correct it."
        table.refuse(column, np.isnan(days) & ~cells.among(GAPS), problem)
    return days, likely


def _days(texts: Sequence[str], day_first: bool) -> np.ndarray:
    import pandas as pd

    dates = [text if DATE.fullmatch(text) else None for text in texts]
    times = pd.to_datetime(dates, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    days = (np.asarray(times.tz_localize(None), "M8[ms]") - np.datetime64(0, "ms")) / _DAY
    for at in np.flatnonzero(days >= _YEAR_2040).tolist():  # the year 62 is 1962
        days[at] -= _CENTURY * (not re.search(r"2\d{3}", texts[at]))
    return days
