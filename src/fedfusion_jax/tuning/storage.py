"""A study's folder, which several processes may share: Optuna's journal of trials, and locks."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage

from fedfusion_jax.engine import folder
from fedfusion_jax.errors import InputError
from fedfusion_jax.files import write_text
from fedfusion_jax.results.index import read_document
from fedfusion_jax.results.layout import FORMAT_VERSION
from fedfusion_jax.results.sheets import write_sheet
from fedfusion_jax.tuning import search
from fedfusion_jax.tuning.ranges import Ranges
from fedfusion_jax.tuning.search import Trial
from fedfusion_jax.tuning.study import Study

LEASE_SECONDS = 30.0
"""How long the lock of a process that died on another host lasts. On this host it ends at once."""


def predates_directions(output_directory: Path) -> bool:
    """Return whether a release that maximized metrics without a direction began this study."""
    path = output_directory / folder.TUNING / "study.json"
    return path.exists() and "[tune] direction" not in read_document(path)


class Storage:
    """Only finished trials are stored, so a process that dies leaves nothing to clear up.

    Locks are leases on exclusively created files, since `flock` may not reach other NFS clients.
    """

    def __init__(self, out: Path, study: Study, sign: int, protocol: Mapping[str, Any]) -> None:
        """`protocol` is all that decides the results. Another than the folder's is refused."""
        self._out, self._own, self._stops = out, out / folder.TUNING, study.stops
        self._own.mkdir(parents=True, exist_ok=True)
        self._leases: dict[str, filelock.SoftFileLease] = {}
        self._lock = self._get_lease("journal")
        self._journal = self._own / "journal.log"
        with self._locked():
            self._agree(json.loads(json.dumps({"format_version": FORMAT_VERSION, **protocol})))
            backend = JournalFileBackend(str(self._journal), lock_obj=self._lock)  # type: ignore[arg-type]
            try:
                storage = JournalStorage(backend)
            except (ValueError, KeyError):
                raise InputError(
                    f"{self._journal} is damaged. Restore it, or delete it to run the trials again."
                ) from None
            self._studies = {
                spec: optuna.create_study(
                    storage=storage,
                    study_name=spec,
                    direction=search.direction(sign),
                    load_if_exists=True,
                )
                for spec in study.tuned
            }
        if any(s.direction.name.lower() != search.direction(sign) for s in self._studies.values()):
            raise InputError(
                f"Cannot resume {out}: the study began with the opposite direction of its metric. "
                f"Undo the change, or choose a new --out."
            )

    def _get_lease(self, name: str) -> filelock.SoftFileLease:
        """Return the same object for each attempt, as it measures the age of a peer's lease."""
        if name not in self._leases:
            path = self._own / f"{name}.lease"
            self._leases[name] = filelock.SoftFileLease(path, lease_duration=LEASE_SECONDS)
        return self._leases[name]

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Have the journal alone, without the half line that a killed process may have left."""
        with self._lock:
            with self._journal.open("a+b") as file:
                file.seek(0)
                file.truncate(file.read().rfind(b"\n") + 1)
            yield

    def _agree(self, protocol: dict[str, Any]) -> None:
        path = self._own / "study.json"
        if not path.exists():
            write_text(path, json.dumps(protocol, indent=1) + "\n")
        saved = read_document(path) | {"format_version": FORMAT_VERSION}
        if changed := [name for name in protocol | saved if saved.get(name) != protocol.get(name)]:
            raise InputError(
                f"Cannot resume {self._out}: the study began with other {', '.join(changed)}, as "
                f"{path} shows. Undo the change, or choose a new --out."
            )

    def trials(self, spec: str) -> list[Trial]:
        with self._locked():
            return [Trial(**trial.user_attrs) for trial in self._studies[spec].trials]

    def add(self, spec: str, trials: Sequence[Trial], ranges: Ranges) -> None:
        """Append those of an algorithm's `trials`, numbered from 0, that are not yet stored."""
        with self._locked():
            new_trials = trials[len(self._studies[spec].trials) :]
            self._studies[spec].add_trials([trial.to_optuna(ranges) for trial in new_trials])
            self.write_table()

    @contextlib.contextmanager
    def claim(self, task: str, timeout: float = 0) -> Iterator[bool]:
        """Whether this process has `task` to itself; if not, another is at work on it."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._get_lease(task).acquire(timeout))
            except filelock.Timeout:
                mine = False
            else:
                mine = True
            yield mine

    def write_table(self) -> None:
        """Write trials.csv."""
        with self._locked():
            every = {spec: self.trials(spec) for spec in self._studies}
            options = {name: np.nan for own in every.values() for t in own for name in t.values}
            rows = [
                {"algorithm": spec, "trial": np.array([number]), **options, **trial.values}
                | {
                    "score": np.nan if trial.state == search.DIVERGED else trial.scores[-1],
                    "state": trial.state,
                    "progress": [0, *self._stops, 1][len(trial.scores)],
                }
                for spec, own in every.items()
                for number, trial in enumerate(own)
            ]
            write_sheet(self._out / "trials.csv", [], rows)
