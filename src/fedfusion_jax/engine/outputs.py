"""Turn the jobs' histories into the files of each point's run folder."""

import collections
import functools
import importlib.metadata
import platform
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from fedfusion_jax import __version__
from fedfusion_jax.core.types import Anatomy
from fedfusion_jax.data import Dataset, partition
from fedfusion_jax.engine import final_models, guessing, ledger, references
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.engine.jobs import Job, Lane, Point
from fedfusion_jax.errors import InputError, keeping_warnings, warn
from fedfusion_jax.evaluation.scoring import metrics_of
from fedfusion_jax.fusion.screening import OUTSIZED
from fedfusion_jax.integrations.pretrained import fingerprint
from fedfusion_jax.results import layout, privacy
from fedfusion_jax.results.index import read_document
from fedfusion_jax.results.records import Record, Scoring
from fedfusion_jax.results.writer import write_results
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.secret import OVER_BUDGET
from fedfusion_jax.round.state import History, State
from fedfusion_jax.settings.config import Config
from fedfusion_jax.tasks import TASKS, has_classes

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "distrax", "numpy")
SECONDS = ("compile_seconds", "training_seconds")
"""Entries of a history that hold each lane's share of the time spent on a round."""
_BY_CLIENT = "test by client:"
"""Starts the entries that hold the latest test as (lanes, clients), with no axis of rounds."""


def as_arrays(history: History, by_client: Arrays, *seconds: float) -> Arrays:
    """`history` by name, with the `SECONDS` that it took spread over its lanes and rounds."""
    fields = dict(vars(history))
    for name, total in zip(SECONDS, seconds, strict=True):
        fields[name] = (history.round > 0) * (total / np.count_nonzero(history.round))
    fields |= fields.pop("metrics")
    for path, values in jax.tree.leaves_with_path(fields.pop("report")):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        taken = name in (*fields, *layout.RECORD_KEY) or layout.is_metric(name)
        kind = values.dtype if values.dtype.kind in "biu" else np.float32  # bfloat16, say
        fields[f"reported_{name}" if taken else name] = values.astype(kind)
    return fields | {_BY_CLIENT + name: values for name, values in by_client.items()}


def _by_client(history: Arrays) -> Arrays:
    return {name: x for name, x in history.items() if name.startswith(_BY_CLIENT)}


def extended(history: Arrays, stretch: Arrays) -> Arrays:
    """Both, one after the other. What only one release reported is NaN in the other's rounds."""
    if not history:
        return stretch
    every, latest = stretch | history, _by_client(history)
    tested = stretch["evaluated"].any(1, keepdims=True)
    latest |= {k: np.where(tested, x, latest.get(k, x)) for k, x in _by_client(stretch).items()}

    def part(arrays: Arrays, name: str) -> np.ndarray:
        shape = arrays["round"].shape + every[name].shape[2:]
        return arrays[name] if name in arrays else np.full(shape, np.nan, "f")

    names = [name for name in every if name not in latest]
    return {k: np.concatenate([part(history, k), part(stretch, k)], 1) for k in names} | latest


def results_of(history: Arrays, lane: int) -> Arrays:
    """One lane's rounds, without the entries that only the engine needs."""
    internal = (*SECONDS, "diverged", "outsized", OVER_BUDGET, *_by_client(history))
    played = history["round"][lane] > 0
    return {name: x[lane, played] for name, x in history.items() if name not in internal}


def progress(config: Config, history: Arrays) -> np.ndarray:
    """`(lanes,)`: the share of its rounds or seconds that each lane has done, up to 1."""
    done = history["round"].max(1) / config.rounds
    if config.seconds:  # as the program compares them, in float32
        done = np.maximum(
            done, history["seconds"].max(1).astype(float) / np.float32(config.seconds)
        )
    return np.minimum(done, 1)


def diverged(history: Arrays) -> np.ndarray:
    """`(lanes, rounds)`: where a seed has diverged."""
    if "private" in history:  # no client's test examples may decide whether a model is saved
        return history["diverged"]
    return history["diverged"] | (history["evaluated"] & ~np.isfinite(history["test_loss"]))


def _name_outsized(lane: Lane, outsized: Any, cohorts: np.ndarray) -> None:
    """Warn of a few `outsized` clients, which are one for each round, or negative.

    Only a client's first round counts. Later, the others may just have nothing left to learn.
    """
    ids, places = np.unique(cohorts, return_index=True)
    first = dict(zip(ids.tolist(), places // cohorts.shape[1], strict=True))
    clients = [int(c) for at, c in enumerate(outsized) if first.get(c) == at and c >= 0][:5]
    named = clients and partition.parse(str(lane.point.config.partition)).names(lane.point.dataset)
    for client in clients:
        warn(
            f"Under {lane.spec}, seed {lane.seed}, client {named[client][0] if named else client} "
            f"sent an update over {OUTSIZED} times as long as the median one. Check that its data "
            f"has the same units as the others'."
        )


def scoring_of(algorithm: Algorithm, anatomy: Anatomy) -> Scoring:
    task = anatomy.task
    lower = [name for name, metric in metrics_of(algorithm, task).items() if metric.lower_is_better]
    own = "own" if algorithm.scores_own_models(anatomy) else "both"
    higher = [name for name, metric in algorithm.metrics.items() if metric.lower_is_better is False]
    models = own if algorithm.personal else "global"
    return Scoring(TASKS[task].main, tuple(lower), models, tuple(higher))


def earlier_warnings(folder: Path) -> list[str]:
    """Those of a run before it was resumed, but for those that its further rounds may end."""
    try:
        listed = read_document(folder / "summary.json").get("warnings", [])
    except InputError:  # there is none yet, or it is about to be written anew
        return []
    return [text for text in listed if isinstance(text, str) and guessing.MARK not in text]


class Outputs:
    """Keeps every job's history, and rewrites the files of the points that have changed."""

    def __init__(self, out: Path, points: Sequence[Point], devices: Sequence[Any]) -> None:
        self._out, self._points, self._devices = out, points, devices
        self._records: dict[tuple[str, str, int], Record] = {}
        self._seconds: dict[tuple[str, str, int], list[float]] = {}
        self._privacy: dict[tuple[str, str, int], privacy.Model] = {}
        self._ended: dict[tuple[str, str, int], bool] = {}
        self._references: dict[tuple[str, int], references.References] = {}
        self._changed: set[str] = set()
        self._fingerprint = functools.cache(Dataset.fingerprint)

    def _references_of(self, point: Point, seed: int) -> references.References:
        if (key := (point.name, seed)) not in self._references:
            self._references[key] = references.References(point.dataset, point.federations[seed])
        return self._references[key]

    def update(self, job: Job, history: Arrays) -> None:
        config, algorithm = job.config, job.algorithm()
        scoring = scoring_of(algorithm, job.shapes.anatomy)
        ended = progress(config, history) == 1
        for row, (lane, lost) in enumerate(zip(job.lanes, diverged(history), strict=True)):
            played = history["round"][row] > 0
            failures = history["round"][row, lost]
            failed = int(failures[0]) if len(failures) else None
            own = {name: values[:failed] for name, values in results_of(history, row).items()}
            # A run that was extended had tested its old last round, which an unbroken one has not.
            due = (own["round"] % config.eval_every == 0) & (own["round"] >= config.eval_from)
            due |= (own["round"] == history["round"][row].max()) & ended[row]
            own["evaluated"] = own["evaluated"] & due
            if not has_classes(config.task):
                del own["class_accuracy"]
            tested = _by_client(history) if failed is None else {}
            latest = {name.removeprefix(_BY_CLIENT): x[row] for name, x in tested.items()}
            known = self._references_of(lane.point, lane.seed)
            key = lane.point.name, lane.spec, lane.seed
            outcome = algorithm.federated, failed, scoring, known.by_client(latest)
            self._records[key] = Record(
                lane.spec, lane.seed, own, *outcome, known.influence(latest)
            )
            self._ended[key] = bool(failed or ended[row])
            counted = history["round"][row] <= (failed or np.inf)
            self._seconds[key] = [history[name][row, counted].sum() for name in SECONDS]
            if record := ledger.record_of(job, own):
                inherited = len(lane.point.spent["spent"]) if lane.point.spent else 0
                first = fingerprint(lane.point.start) if lane.point.start and inherited else ""
                self._privacy[key] = privacy.Model(record, inherited, first)
            self._changed.add(lane.point.name)
            with keeping_warnings(lane.point.warnings):
                outsized = history["outsized"][row, played] if "outsized" in history else ()
                _name_outsized(lane, outsized, history["clients"][row, played])

    def save_models(self, job: Job, states: State) -> None:
        records = (self._records[point.name, spec, seed] for point, seed, spec in job.lanes)
        healthy = [row for row, record in enumerate(records) if record.diverged_round is None]

        def entries(lane: Lane, _: int) -> dict[str, Any]:
            model = self._privacy.get((lane.point.name, lane.spec, lane.seed))
            return {"privacy": model.record} if model else {}

        with job.listening():
            final_models.save(self._out, job, states, healthy, entries)

    def write(self) -> None:
        for point in self._points:
            if point.name in self._changed:
                self._write(point)
        if self._changed:
            self._write_statements()
        self._changed.clear()

    def _write_statements(self) -> None:
        """Say which files ε covers in each point's folder, and in a sweep's for them all."""
        models = {
            final_models.paths(self._out / name, spec, seed)[0]: model
            for (name, spec, seed), model in self._privacy.items()
        }
        for folder in {self._out, *(self._out / name for name in self._changed)}:
            if own := {path: model for path, model in models.items() if folder in path.parents}:
                ledger.write_statement(folder, own)

    def _at_chance(self, point: Point, records: Sequence[Record]) -> Iterator[str]:
        config = point.config
        ended = [r for r in records if self._ended[point.name, r.algorithm, r.seed]]
        for spec in config.algorithm:
            own = [record for record in ended if record.algorithm == spec]
            if len(own) == len(config.seeds) and (text := guessing.warning(own, point.dataset)):
                warn(f"{point.name}: {text}" if point.name else text)
                yield text

    def _write(self, point: Point) -> None:
        config, dataset = point.config, point.dataset
        keys = [(point.name, spec, seed) for spec in config.algorithm for seed in config.seeds]
        records = [self._records[key] for key in keys if key in self._records]
        kinds = collections.Counter(device.device_kind for device in self._devices)
        seconds = np.sum([self._seconds[key] for key in keys if key in self._seconds], axis=0)
        extra = {
            "scored_on": "validation" if config.validation else "test",
            **dict(zip(SECONDS, seconds.round(3), strict=True)),
            "versions": {
                "python": platform.python_version(),
                "fedfusion-jax": __version__,
                **{name: importlib.metadata.version(name) for name in _PACKAGES},
            },
            "devices": [f"{count} × {kind}" for kind, count in kinds.items()],
            "data_fingerprint": self._fingerprint(dataset),
            **references.summary_of([self._references_of(point, seed) for seed in config.seeds]),
            "notes": list(dict.fromkeys(point.notes)),
            "warnings": [*dict.fromkeys(point.warnings), *self._at_chance(point, records)],
        }
        if models := {key: self._privacy[key] for key in keys if key in self._privacy}:
            extra["privacy"] = [
                {"algorithm": spec, "seed": seed, **model.record}
                | {"inherited": model.inherited, "first_model": model.first_model}
                for (_, spec, seed), model in models.items()
            ]
        named = partition.parse(str(config.partition)).names(dataset) or []
        write_results(
            self._out / point.name,
            records,
            {seed: np.asarray(data.label_counts) for seed, data in point.federations.items()},
            dataset.class_names if has_classes(config.task) else [layout.POOLED_NAME],
            [name for name, _ in named],
            extra,
            sites=[site for _, site in named],
            unseen_clients=[name for name, site in named if site in dataset.unseen_clients],
            seconds=config.seconds,
        )
