"""Privacy records of format 3 whose noise was truncated, so that their δ does not hold."""

from collections.abc import Mapping
from typing import Any

FULL_TAILS = "full_tails"
"""The key that is absent from a record if its noise ended at 5.42 standard deviations."""
WARNING = (
    "An earlier release began this run, with noise truncated at 5.42 standard deviations. Its δ "
    "does not hold, so its models are marked as not private. For a guarantee, train in a new --out."
)


def is_guarantee(record: Mapping[str, Any]) -> bool:
    """Return whether the (ε, δ) of a model's `privacy` record, from any release, holds."""
    return bool(record.get("private") and record.get(FULL_TAILS))
