"""The result files: their names, columns and number format.

Every released version stays readable. Add files, columns or JSON keys freely, since readers ignore
those they do not know; any other change needs a new version.
"""

import re
from typing import NamedTuple

FORMAT_VERSION = 3

POOLED_NAME = "all"
SMALLEST_ALLOCATION = 0.001
"""Allocations below this have no row in allocations.csv, and are read back as 0."""


class File(NamedTuple):
    """A CSV file with a row for each entry of some arrays of a history."""

    columns: dict[str, str]  # the array in each column
    axes: tuple[str, ...] = ()  # the columns before those: the arrays' axes after the rounds
    tested: bool = False  # whether only evaluated rounds have rows


RECORD_KEY = ("algorithm", "seed", "round")
FUSION_FILES = {
    "fusion.csv": File({name: name for name in ("elbo", "vae_steps", "fallback")}),
    "components.csv": File({"weight": "component_weights"}, ("component",)),
    "allocations.csv": File({"allocation": "allocations"}, ("client", "component")),
}
FILES = {
    "metrics.csv": File({n: n for n in ("test_accuracy", "test_loss", "train_loss")}, tested=True),
    "rounds.csv": File({name: name for name in ("train_loss", "dropped")}),
    "weights.csv": File({"weight": "weights"}, ("client",)),
    "class_accuracy.csv": File({"accuracy": "class_accuracy"}, ("label",), tested=True),
    "client_accuracy.csv": File(
        {kind: f"client_accuracy_{kind}" for kind in ("weighted", "mean", "worst")}, tested=True
    ),
}
ARRAYS_FILE, ARRAYS_COLUMNS = "arrays.csv", ("name", "index", "value")
PARTITION_COLUMNS = ("seed", "client", "label", "count")
CLIENTS_FILE = "clients.csv"
INFLUENCE_FILE = "influence.npz"


class Entry(NamedTuple):
    """A record in index.json: what a reader needs to rebuild it, and to tell that it is whole."""

    algorithm: str
    seed: int
    federated: bool
    pooled: bool
    diverged_round: int | None
    rounds: int
    score: float | None
    rows: dict  # how many it has in each file
    places: int  # in a cohort, the empty ones included
    further: dict  # the shape in one round of each array in `Record.further`
    scoring: dict
    by_client: list  # the names in `Record.by_client`

    def __str__(self) -> str:
        return f"{self.algorithm}, seed {self.seed}"

    def further_in(self, file: str) -> list[str]:
        return [name for name, shape in self.further.items() if home(name, shape) == file]


def home(name: str, shape: tuple[int, ...]) -> str:
    """The file for one of `Record.further`, which has this shape in one round."""
    if len(shape):
        return ARRAYS_FILE
    return "metrics.csv" if is_metric(name) else "rounds.csv"


def is_metric(name: str) -> bool:
    """Whether an entry of a history comes from a test, and is no part's report."""
    return bool(re.match(r"test_|unseen_|client_.+_(weighted|mean|worst)$", name))


def format_number(value: float) -> str:
    """Seven significant digits, about what float32 holds. Anything not finite is `nan`."""
    return f"{value:.7g}" if abs(value) < float("inf") else "nan"
