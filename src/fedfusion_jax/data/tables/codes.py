"""Numbers such as -200 and 9999, which stand for a missing measurement."""

import re

import numpy as np

from fedfusion_jax.data.study import Study
from fedfusion_jax.data.tables.cells import Table
from fedfusion_jax.errors import InputError, warn

_CODE = re.compile(r"-?9*(9|99[78])(\.9+)?|-?(7{3,}|8{3,})|-1|-[1-9]0+|65535|-?3276[78]")


def find_codes(column: str, values: np.ndarray, table: Table, study: Study) -> tuple[float, ...]:
    """Check for numbers that may stand for a missing value, and return those to read as missing.

    Only the lenient reader returns any. If the user has named the codes, or no row may decide how
    another is read, they are measurements. Naming NA says that there are no others.

    Raises:
        InputError: if there is such a number, and `missing_values` does not settle it.
    """
    named = table.notation.missing_values
    if study.format_2 or "na" in map(str.casefold, named) or not (codes := missing_codes(values)):
        return ()
    found = f"{' and '.join(f'{code:g}' for code in codes)} in column {column!r} repeats far from"
    if named or study.private:
        warn(
            f"{found} its other values, but is read as a measurement. If it stands for a missing "
            "value, add it to --missing-values, and if not, add NA."
        )
        return ()
    if study.strict:
        raise InputError(
            f"{table.source}: {found} its other values, and could be a measurement or a code for "
            "a missing value. Name the codes with --missing-values, or give --missing-values NA "
            "if there are none."
        )
    warn(f"{found} its other values, and is read as a missing value.")
    return codes


def missing_codes(values: np.ndarray) -> tuple[float, ...]:
    """The values that repeat far from all the others, or from all but a few slips."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    ends = [at for at in {0, 1, 2, *range(len(distinct))[-3:]} if at < len(distinct)]
    repeated = [at for at in ends if counts[at] > 1 and distinct[at]]
    usual = [at for at in repeated if _CODE.fullmatch(f"{distinct[at]:.7g}")]
    codes = set()
    for suspects in (usual, *([at] for at in repeated)):
        rest = np.delete(distinct, suspects)
        for at in suspects if len(rest) > 1 else ():
            value, (gap, span) = distinct[at], _gap_and_span(distinct[at], rest)
            far = len(rest) >= 10 and gap > 10 * span
            if at in usual:
                far = gap > span or (value < 0 <= rest[0] and gap > 5 * span / len(rest))
                if not far and len(rest) >= 20:
                    gap, span = _gap_and_span(value, rest[2:-2])
                    far = gap > 10 * span
            codes |= {float(value)} if far else set()
    return tuple(sorted(codes))


def _gap_and_span(value: float, others: np.ndarray) -> tuple[float, float]:
    """How far `value` lies outside the sorted `others`, and how far apart their ends are."""
    return max(others[0] - value, value - others[-1]), others[-1] - others[0]
