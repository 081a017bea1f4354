"""Results of version 0.3, which scored clients differently under an algorithm with a target."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedfusion_jax.results.records import Record


def find_scoring_warnings(config: Mapping[str, Any], records: Sequence[Record]) -> list[str]:
    """Return a warning for each algorithm whose stored scores by client are the adjusted ones."""
    options = config.get("options", {})
    algorithms = [
        record.algorithm
        for record in records
        if options.get(record.algorithm, {}).get("target", "none") != "none"
        and config.get("task", "classification") == "classification"
        and "client_adjusted_accuracy_mean" not in record.history
    ]
    return [
        f"Version 0.3 adjusted each client's scores under {name} to its own class shares, so they "
        f"do not compare with those of an algorithm without a target. To measure both kinds of "
        f"score, resume the run for one more round."
        for name in dict.fromkeys(algorithms)
    ]
