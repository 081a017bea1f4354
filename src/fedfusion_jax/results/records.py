"""What a run produced, in memory: one `Record` for each algorithm and seed, in a `Run`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.results import layout
from fedfusion_jax.results.influence import Influence

POOLED_CLIENT = -1
"""The id of the one client of `centralized`, which holds everybody's examples."""


class Scoring(NamedTuple):
    """What a record's test metrics mean. They are named without `test_` here."""

    main: str = "accuracy"
    lower_is_better: Sequence[str] = ("loss",)
    models: str = "global"
    """Which are tested: the `global` one, the clients' `own`, or `both` (own for `client_*`)."""
    higher_is_better: Sequence[str] = ()
    """The user's metrics that declare it. Any built-in metric not in `lower_is_better` does too."""


@dataclass(frozen=True, eq=False)
class Record:
    """The history of one algorithm under one seed.

    Every array of `history` has a leading axis of the rounds done so far:

    - `round` (from 1), `evaluated`, `train_loss`, `dropped` (clients left out as non-finite);
    - `clients` and `weights`, of shape (rounds, cohort); the id of an empty place is the number of
      clients, and its weight is 0;
    - NaN where not `evaluated`: `test_accuracy`, `test_loss`, `class_accuracy` (rounds, classes),
      `client_accuracy_weighted`, `client_accuracy_mean`, `client_accuracy_worst`;
    - for fusion: `allocations` (rounds, cohort, components), `component_weights`
      (rounds, components), `elbo`, `vae_steps`, `fallback` (FedAvg's weights were used);
    - any other `test_NAME`, and whatever else the algorithm's parts report.

    `by_client` has `test_examples`, each `test_NAME` of the latest test, and the main metric's
    score by `guessing`, of shape (clients,).
    """

    algorithm: str
    seed: int
    history: dict[str, np.ndarray] = field(repr=False)
    federated: bool = True
    diverged_round: int | None = None
    scoring: Scoring = field(default_factory=Scoring, repr=False)
    by_client: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    influence: Influence | None = field(default=None, repr=False)
    until: float | None = None  # the simulated time at which it is scored, if the clock ends it

    @property
    def key(self) -> str:
        """Names it, as far as it has got, in the file of influences."""
        return f"{self.algorithm}, seed {self.seed}, round {self.rounds}"

    @property
    def competes(self) -> bool:
        """Whether it is a federated method. `local` has clients, but they share nothing."""
        return self.federated and self.algorithm.partition(":")[0] != "local"

    @property
    def metric(self) -> str:
        """The entry of `history` that it is scored by."""
        return f"test_{self.scoring.main}"

    @property
    def rounds(self) -> int:
        """The number of rounds done."""
        return len(self.history.get("round", ()))

    @property
    def fused(self) -> bool:
        """Whether the history holds inferred components."""
        names = ("clients", "component_weights", "allocations")
        cohort, components, allocations = (np.shape(self.history.get(name, ())) for name in names)
        return self.rounds > 0 and len(components) == 2 and allocations == cohort + components[1:]

    @property
    def further(self) -> dict[str, np.ndarray]:
        """The metrics and reports that only some algorithms have, but for fusion's two arrays."""
        known = {"round", "evaluated", "clients"}
        known |= {name for file in layout.FILES.values() for name in file.columns.values()}
        known |= {"allocations", "component_weights"} if self.fused else set()
        arrays = {
            name: np.asarray(self.history[name]) for name in sorted(self.history.keys() - known)
        }
        return {name: x for name, x in arrays.items() if x.size and x.dtype.kind in "biuf"}

    @property
    def reports(self) -> dict[str, np.ndarray]:
        """`further` without the test metrics, and without the fit's figures if it has none."""
        fit = layout.FUSION_FILES["fusion.csv"].columns if self.fused else ()
        return {
            name: x
            for name, x in self.further.items()
            if not layout.is_metric(name) and (name not in fit or np.nan_to_num(x).any())
        }

    @property
    def pooled(self) -> bool:
        """Whether it trained on the pooled data and not on clients."""
        return self.rounds > 0 and bool(np.all(self.history["clients"] == POOLED_CLIENT))

    def evaluations(self, metric: str | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The evaluated rounds, and the values of `metric` in them; by default the main one's."""
        metric = metric or self.metric
        if not self.rounds or metric not in self.history:
            return np.zeros(0, int), np.zeros(0)
        evaluated = np.asarray(self.history["evaluated"], bool)
        return self.history["round"][evaluated], self.history[metric][evaluated]

    def count(self, event: str) -> int:
        """The total of `dropped` or `fallback` over the rounds."""
        return int(np.nansum(self.history.get(event, 0)))

    def rounds_trained(self, label_counts: np.ndarray) -> np.ndarray:
        """`(clients,)`: in how many rounds each one's examples were trained on."""
        holds = np.sum(label_counts, axis=1) > 0
        if self.pooled or not self.rounds:
            return self.rounds * holds
        return (
            np.bincount(self.history["clients"].ravel(), minlength=len(holds))[: len(holds)] * holds
        )


@dataclass(frozen=True, eq=False)
class Run:
    """A run folder, read back. `label_counts[seed]` has shape (clients, classes)."""

    folder: Path
    config: dict[str, Any] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    records: list[Record] = field(repr=False)
    label_counts: dict[int, np.ndarray] = field(repr=False)
    class_names: list[str] = field(repr=False)
    client_names: list[str] = field(repr=False)
    sites: Sequence[str] = field(default=(), repr=False)  # each client's, if they have any
    unseen_clients: Sequence[str] = field(default=(), repr=False)
    tuning: dict[str, Any] = field(default_factory=dict, repr=False)  # tuning.json, if it has one

    @property
    def algorithms(self) -> list[str]:
        """The algorithms that have results, as typed."""
        return list(dict.fromkeys(record.algorithm for record in self.records))

    def unfinished(self, record: Record) -> str:
        """How far `record` has got, as in "3 of 40 rounds"; empty if it has ended or diverged."""
        done, planned, unit = record.rounds, self.config.get("rounds", 0), "rounds"
        if record.until is not None:  # in float32, as the program compares them
            done, planned = np.array([record.history["seconds"][-1], self.config["seconds"]], "f")
            unit = "simulated seconds"
        short = done < planned and not record.diverged_round
        return f"{round(float(done), 1):g} of {planned:g} {unit}" if short else ""

    def record(self, algorithm: str, seed: int | None = None) -> Record:
        """One algorithm's record: under `seed`, or else under the first seed that got furthest."""
        records = [record for record in self.records if record.algorithm == algorithm]
        if not records:
            known = ", ".join(self.algorithms)
            raise InputError(f"{self.folder} has no results for {algorithm!r}. It has: {known}.")
        if seed is None:
            return max(records, key=lambda record: (record.diverged_round is None, record.rounds))
        for record in records:
            if record.seed == seed:
                return record
        seeds = ", ".join(str(record.seed) for record in records)
        raise InputError(f"{self.folder} has no seed {seed} of {algorithm}. It has: {seeds}.")
