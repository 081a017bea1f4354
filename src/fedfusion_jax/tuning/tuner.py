"""A study from start to end: every algorithm's trials, stage by stage, and then the winners."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import optuna
from tqdm import tqdm

from fedfusion_jax.data import Dataset
from fedfusion_jax.directions import resolve_direction
from fedfusion_jax.engine import folder, runner, signals
from fedfusion_jax.engine.dependencies import pin_files
from fedfusion_jax.engine.jobs import Point, has_privacy, load_points, loader
from fedfusion_jax.engine.progress import progress_bar
from fedfusion_jax.errors import InputError, suggest, warn
from fedfusion_jax.evaluation.scoring import metrics_of
from fedfusion_jax.files import write_text
from fedfusion_jax.migrations import folders_3
from fedfusion_jax.results.layout import FORMAT_VERSION
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.algorithms import defaults_of
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.plugins import blaming_plugins
from fedfusion_jax.settings.toml import anchored, read_settings
from fedfusion_jax.tasks import TASKS
from fedfusion_jax.tuning import ranges, search
from fedfusion_jax.tuning.ranges import Ranges, Values
from fedfusion_jax.tuning.search import Trial
from fedfusion_jax.tuning.storage import LEASE_SECONDS, Storage, predates_directions
from fedfusion_jax.tuning.study import Study, read_study
from fedfusion_jax.tuning.training import Trainer

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.2, 4000
_wait = functools.partial(time.sleep, 1)  # between looks at other processes' trials


class Tuned(NamedTuple):
    """What a study found. Algorithms are named as they were typed."""

    winners: dict[str, Values]
    scores: dict[str, float | None]
    """The winners', on held-out training data; None if no trial came to its end."""
    rival: str | None
    """The rival whose winner scored best there."""
    folders: list[Path]
    """The run folder of each point; none if another process runs the winners."""


def _with_options(settings: Mapping[str, Any], options: Mapping[str, Values]) -> dict[str, Any]:
    before = settings.get("options", {})
    after = {spec: before.get(spec, {}) | own for spec, own in options.items()}
    return {**settings, "options": before | after}


def _held_out_points(study: Study, load: Callable[..., Dataset]) -> list[Point]:
    """The points that trials run on. Their data sets no longer hold the test examples."""
    reported, tried = expand(study.settings), expand(study.trial_settings)
    if any(map(has_privacy, reported.values())):
        raise InputError(
            "Choosing the best of several private runs spends privacy that no ε here accounts for. "
            "Tune without privacy on public data, and give the winners to `fedfusion run`."
        )
    # The reported points are loaded too, so that a fault in them does not wait for the last trial.
    first = {k: dataclasses.replace(c, seeds=c.seeds[:1]) for k, c in reported.items()}
    examples = min(len(point.dataset.y) for point in load_points(first, load=load))
    usual = min(max(round(_HELD_OUT_SHARE * examples), 1), _MOST_HELD_OUT)
    held: Any = study.validation or usual
    tried = {name: dataclasses.replace(config, validation=held) for name, config in tried.items()}
    return load_points(tried, load=load)


def _resolve_metric(
    study: Study, algorithm: Algorithm, task: str, output_directory: Path
) -> tuple[str, str, int]:
    """Return the metric's name, its entry in a history, and 1 if higher is better or else −1."""
    metrics, main = metrics_of(algorithm, task), TASKS[task].main
    known = {name: (f"test_{name}", metric) for name, metric in metrics.items()}
    for over_clients in (f"client_{main}_{kind}" for kind in ("weighted", "mean", "worst")):
        known[over_clients] = over_clients, metrics[main]
    name = str(study.metric or main).removeprefix("test_")
    if name not in known:
        raise InputError(f"There is no metric {name!r} to tune by. {suggest(name, known)}")
    key, declared = known[name][0], known[name][1].lower_is_better
    if declared is None and study.direction is None and predates_directions(output_directory):
        warn(
            f"An earlier release began this study, and maximized {name} although it has no "
            f'direction. If lower is better, tune in a new --out with direction = "minimize".'
        )
        declared = False
    option = 'direction = "{}" under [tune]'
    return name, key, -1 if resolve_direction(name, declared, study.direction, option) else 1


class _Tuner:
    def __init__(self, study: Study, execution: runner.Execution) -> None:
        given = ranges.given_ranges(study)
        # An option without a default, such as a deadline, needs a value before the first trial.
        unset = {
            spec: {k: x[0] for k, x in own.items() if x and defaults_of(spec).get(k, 0) is None}
            for spec, own in given.items()
        }
        self.study = study = dataclasses.replace(
            study, settings=_with_options(study.settings, unset)
        )
        lenient = folders_3.is_legacy_run(execution.out)
        self.load, devices = loader(lenient), runner.devices_for(execution.devices)
        self.points = _held_out_points(study, self.load)
        self.trainers = {s: Trainer(s, self.points, devices, execution) for s in study.tuned}
        self.first = {
            spec: ranges.first_ranges(spec, given[spec], trainer.usual["lr"], trainer.algorithm)
            for spec, trainer in self.trainers.items()
        }
        for spec, own in self.first.items():
            for name, allowed in own.items():
                for choice in getattr(allowed, "choices", ()):
                    self.trainers[spec].check({name: choice})
        self.ranges = dict(self.first)
        self.probes: dict[str, list[Values]] = {}
        algorithm = self.trainers[study.tuned[0]].algorithm({})
        self.metric, self.key, self.sign = _resolve_metric(
            study, algorithm, self.points[0].config.task, execution.out
        )
        self.prepared: set[str] = set()
        if not lenient:
            folders_3.write_marker(execution.out / folder.TUNING)
        self.storage = Storage(execution.out, study, self.sign, self._protocol())
        pin_files(execution.out / folder.TUNING, self.points)

    def _protocol(self) -> dict[str, Any]:
        table = dataclasses.asdict(self.study)
        settings = {k: x for k, x in table.pop("settings").items() if k not in folder.PATHS}
        table["ranges"] = {spec: _ranges_json(own) for spec, own in self.first.items()}
        del table["own_ranges"]
        named = {f"[tune] {name}": value for name, value in table.items()}
        return {**settings, **named, "data": folder.fingerprints_of(self.points)}

    def _next(self, spec: str, done: list[Trial], count: int) -> list[Values]:
        """Evenly spread trials in the first stage; then one past a winning edge, and Optuna's."""
        own, first = self.ranges[spec], self.study.stages[0]
        if len(done) < first:
            return search.spread(own, self.trainers[spec].usual, first)[len(done) :][:count]
        probes = [x for x in self.probes[spec] if all(trial.values != x for trial in done)]
        return [*probes, *search.propose(own, done, count - len(probes), self.sign)]

    def _run_batch(self, spec: str, stored: list[Trial], end: int, bar: tqdm) -> None:
        """Run the batch that holds the first trial which is not among the `stored` ones."""
        trainer, own = self.trainers[spec], self.ranges[spec]
        bar.set_description_str(f"tuning {specs.label(spec)}", refresh=not stored)
        if spec not in self.prepared:
            trainer.prepare(search.spread(own, trainer.usual, 1)[0], self.study.stages[0])
            self.prepared.add(spec)
        # A batch's trials are proposed and pruned together, so one that a kill left partly stored
        # is run again from its first trial.
        stage_start = max(count for count in (0, *self.study.stages) if count < end)
        done = stored[: len(stored) - (len(stored) - stage_start) % trainer.batch]
        batch = list(map(Trial, self._next(spec, done, min(trainer.batch, end - len(done)))))
        for trial in batch:
            trainer.algorithm(trial.values)  # a traced value would pass its checks

        def promote(trials: list[Trial], stop: int) -> list[bool]:
            return search.promoted(trials, done, stop, self.sign)

        def tick(trials: float) -> None:
            bar.update(min(trials, bar.total - bar.n))

        trainer.train(batch, self.study.stops, self.key, promote, tick)
        self.storage.add(spec, [*done, *batch], own)

    def _count(self) -> int:
        return sum(len(self.storage.trials(spec)) for spec in self.study.tuned)

    def _run_stage(self, end: int, bar: tqdm) -> None:
        """Return once every algorithm has `end` trials, whichever processes ran them."""
        while True:
            waiting = False
            for number, spec in enumerate(self.study.tuned):
                with self.storage.claim(f"algorithm-{number}") as mine:
                    while len(done := self.storage.trials(spec)) < end and mine:
                        self._run_batch(spec, done, end, bar)
                waiting |= len(done) < end
                bar.update(self._count() - bar.n)
            if not waiting:
                return
            bar.set_description_str("waiting for other processes", refresh=False)
            _wait()

    def _winner(self, spec: str, end: int) -> tuple[int | None, Trial | None]:
        trials = self.storage.trials(spec)[:end]
        number = search.best(trials, self.sign)
        return number, None if number is None else trials[number]

    def _edges(self, spec: str, end: int) -> dict[str, str]:
        _, winner = self._winner(spec, end)
        values = winner.values if winner else None
        return ranges.edges(self.ranges[spec], values, self.trainers[spec].algorithm)

    def _widen(self, end: int) -> None:
        """Widen for all algorithms each range on whose edge one's winner lies."""
        edges = {spec: self._edges(spec, end) for spec in self.study.tuned}
        ends = {pair for own in edges.values() for pair in own.items()}
        for spec, trainer in self.trainers.items():
            before: dict[str, Any] = self.ranges[spec]
            self.ranges[spec] = ranges.widened(before, ends, trainer.algorithm)
            _, winner = self._winner(spec, end)
            values = winner.values if winner else search.spread(before, trainer.usual, 1)[0]
            beyond = {
                name: ranges.value_at(before[name], -0.2 if side == "low" else 1.2)
                for name, side in edges[spec].items()
            }
            self.probes[spec] = [values | beyond] if beyond else []

    def search(self) -> None:
        total, done = self.study.trials * len(self.study.tuned), self._count()
        with signals.immediate(), progress_bar(total, "trials", initial=done) as bar:
            for end in self.study.stages:
                self._run_stage(end, bar)
                if end < self.study.trials:
                    self._widen(end)

    def _outcome(self, spec: str) -> dict[str, Any]:
        (number, winner), own = self._winner(spec, self.study.trials), self.ranges[spec]
        usual = search.spread(own, self.trainers[spec].usual, 1)[0]
        complete = winner if winner and winner.state == search.COMPLETE else None
        return {
            "ranges": _ranges_json(own),
            "widened": [name for name in own if own[name] != self.first[spec][name]],
            "on_edge": list(self._edges(spec, self.study.trials)) if winner else [],
            "winner": winner.values if winner else usual,
            "trial": number,
            "score": complete and complete.scores[-1],
            "scores": complete.by_point if complete else {},
        }

    def conclusion(self) -> dict[str, Any]:
        """The content of tuning.json."""
        study, first = self.study, next(iter(expand(self.study.settings).values())).algorithm[0]
        outcomes = {spec: self._outcome(spec) for spec in study.tuned}
        rivals = study.rivals
        if rivals is None:
            others = [s for s in study.tuned if s != first and specs.split(s)[0] != "local"]
            rivals = [spec for spec in others if self.trainers[spec].algorithm({}).federated]
        scored = [spec for spec in rivals if outcomes[spec]["score"] is not None]
        return {
            "format_version": FORMAT_VERSION,
            "trials": study.trials,
            "metric": self.metric,
            "lower_is_better": self.sign < 0,
            "validation": len(self.points[0].dataset.y_test),
            "seeds": study.seeds,
            "stops": study.stops,
            "tuned_on": [point.name for point in self.points],
            "rival": max(scored, key=lambda s: self.sign * outcomes[s]["score"], default=None),
            "rivals": rivals,
            "untuned": study.untuned,
            "algorithms": outcomes,
        }


def _ranges_json(own: Ranges) -> dict[str, Any]:
    return {name: ranges.as_json(allowed) for name, allowed in own.items()}


def _warn_of(spec: str, outcome: Mapping[str, Any]) -> None:
    if outcome["score"] is None:
        warn(f"No trial of {spec} came to its end without diverging. Give it lower ranges.")
    elif names := outcome["on_edge"]:
        warn(
            f"The winner of {spec} is near the edge of its range of {' and '.join(names)}, with no "
            f"trial left. A study with wider ranges or more trials may find a better one."
        )


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    usual = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(usual)


def run_study(study: Study, execution: runner.Execution) -> Tuned:
    """Carry out or continue the study in `execution.out`, up to its report."""
    out = execution.out
    folder.check_study_target(out, execution.resume)
    with _quiet_optuna(), blaming_plugins():
        tuner = _Tuner(study, execution)
        tuner.search()
        found = tuner.conclusion()
    winners = {spec: own["winner"] for spec, own in found["algorithms"].items()}
    scores = {spec: own["score"] for spec, own in found["algorithms"].items()}
    for spec, outcome in found["algorithms"].items():
        _warn_of(spec, outcome)
    storage, settings, load, folders = tuner.storage, tuner.study.settings, tuner.load, []
    del tuner  # with its programs
    # The timeout outlasts the lease of a process that was killed on another host.
    with storage.claim("winners", timeout=1.2 * LEASE_SECONDS) as mine:
        if mine:
            storage.write_table()
            write_text(out / "tuning.json", json.dumps(found, indent=2) + "\n")
            if (out / "config.toml").exists():
                settings = _with_options(settings, read_settings(out / "config.toml")["options"])
            final = dataclasses.replace(execution, resume=True)
            folders = runner.run(_with_options(settings, winners), final, load)
            from fedfusion_jax.reporting.report import write_report  # which imports Matplotlib

            write_report([out])
    return Tuned(winners, scores, found["rival"], folders)


def tune(
    study: str | Path | Mapping[str, Any], out: str | Path, *, resume: bool = False, **settings: Any
) -> Tuned:
    """The winners and the best rival of a study, which is run into `out` as `fedfusion tune` does.

    Args:
      study: a TOML file of a run's settings with a table `tune`, or the same as a dictionary.
      out: a new folder, which becomes a run folder with its report.
      resume: continue the study in `out`, or share it with other processes.
      **settings: replace the study's own, as in `dataset="sites.csv"`.
    """
    document = study if isinstance(study, Mapping) else read_settings(Path(study))
    given = {k: str(x) if isinstance(x, Path) else x for k, x in {**document, **settings}.items()}
    return run_study(read_study(anchored(given, Path())), runner.Execution(Path(out), resume))
