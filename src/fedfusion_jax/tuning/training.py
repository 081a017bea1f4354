"""Training one algorithm's trials on held-out data, side by side in the engine's programs."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Model
from fedfusion_jax.engine.jobs import Job, Lane, Point, grouped, traceable
from fedfusion_jax.engine.program import MOST_ROUNDS, Program, signature
from fedfusion_jax.engine.runner import Execution
from fedfusion_jax.results.statistics import SCORE_ROUNDS
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.state import State
from fedfusion_jax.settings import building
from fedfusion_jax.tuning.ranges import Values
from fedfusion_jax.tuning.search import COMPLETE, DIVERGED, Trial

_MOST_AT_ONCE = 16
_WAITING_BYTES = 2**31  # of the states of the trials that wait at a stop


def _with_values(lane: Lane, values: Values) -> Lane:
    config = lane.point.config
    options = {lane.spec: config.options[lane.spec] | values}
    return lane._replace(
        point=lane.point._replace(config=dataclasses.replace(config, options=options))
    )


@dataclasses.dataclass(eq=False)
class _Run:
    """One trial on one seed of one point."""

    lane: Lane
    state: State | None = None  # on the host
    score: float = np.nan


class Trainer:
    """Runs trials of one algorithm. Those that differ only in floats share a compiled program."""

    def __init__(
        self, spec: str, points: Sequence[Point], devices: Sequence[Any], execution: Execution
    ) -> None:
        self._devices, self._execution = devices, execution
        self._lanes = [Lane(point, seed, spec) for point in points for seed in point.config.seeds]
        self._models = {p.name: building.build_model(p.config, p.dataset) for p in points}
        self._programs: dict[Hashable, Program] = {}
        self._varied: tuple[str, ...] = ()
        self._width = self.batch = 1

    def _model(self, lane: Lane) -> Model:
        return self._models[lane.point.name]

    @property
    def usual(self) -> Values:
        """The options as they are without tuning."""
        lane = self._lanes[0]
        return building.training_of(lane.point.config, lane.spec) | lane.options

    def algorithm(self, values: Values) -> Algorithm:
        """The algorithm with these options, or an `InputError` if it cannot have them."""
        lane = _with_values(self._lanes[0], values)
        return building.algorithm_for(lane.point.config, lane.spec, self._model(lane))

    def check(self, values: Values) -> None:
        """Refuse options that do not suit the model or the data, which takes tracing to find."""
        lane = _with_values(self._lanes[0], values)
        _ = Job(self._model(lane), (lane,)).shapes

    def prepare(self, values: Values, most: int) -> None:
        """Find which of these options can be traced, and how many of `most` trials fit at once."""
        lane = _with_values(self._lanes[0], values)
        floats = [name for name in lane.floats if name in values]
        self._varied = traceable(self._model(lane), lane, floats)
        job = Job(self._model(lane), (lane,), self._varied)
        size = trees.size_in_bytes(job.without_base(job.shapes))
        fitting = max(_WAITING_BYTES // (size * len(self._lanes)), 2)
        self.batch = min(most, fitting, max(_MOST_AT_ONCE, len(self._devices)))
        on_cpu = self._devices[0].platform == "cpu"
        self._width = min(len(self._devices), self.batch) if on_cpu else self.batch

    def _play(self, runs: Sequence[_Run], share: float, key: str) -> None:
        """Take runs on the same data to `share` of their length, and score them by `key`."""
        filled = [*runs, *[runs[-1]] * (self._width - len(runs))]
        job = Job(self._model(runs[0].lane), tuple(run.lane for run in filled), self._varied)
        if (kind := signature(job)) not in self._programs:
            layout = self._execution.chunk, self._execution.replay
            self._programs[kind] = Program(job, self._devices, *layout)
        program, config = self._programs[kind], job.config
        advance = program.compile(job=job)
        if runs[0].state is None:
            states = program.first_states(job)
        else:
            states = jax.tree.map(lambda *x: np.stack(x), *(run.state for run in filled))

        last = max(1, round(share * config.rounds))
        scored_from = 1 if config.seconds else last - SCORE_ROUNDS * config.eval_every + 1
        span = {
            "last": last,
            "seconds": share * (config.seconds or 0),
            "eval_from": max(scored_from, config.eval_from) if share == 1 else last,
            "lanes": len(runs),
        }
        states, played = program.place(states), MOST_ROUNDS
        tests: list[list[float]] = [[] for _ in runs]
        lost = np.zeros(len(runs), bool)
        while played == MOST_ROUNDS and not lost.all():
            start = int(np.asarray(states.round)[0])
            states, history, _ = advance(states, start, start + MOST_ROUNDS, **span)
            played = history.round.shape[1]
            failed = history.diverged | (history.evaluated & ~np.isfinite(history.test_loss))
            lost |= failed[: len(runs)].any(1)
            for row, own in enumerate(tests):
                own += history.metrics[key][row, history.evaluated[row]].tolist()
        states = jax.device_get(states)
        for row, run in enumerate(runs):
            run.state = trees.take(states, row) if share < 1 else None
            if lost[row] or tests[row]:  # one long round can pass two stops
                run.score = np.nan if lost[row] else float(np.mean(tests[row][-SCORE_ROUNDS:]))

    def train(
        self,
        batch: Sequence[Trial],
        stops: Sequence[float],
        key: str,
        promote: Callable[[list[Trial], int], list[bool]],
        tick: Callable[[float], object],
    ) -> None:
        """Fill in the trials' scores, by the history's `key`. `tick` counts finished trials.

        At each stop, `promote(trials, number of the stop)` says which of them go on.
        """
        going = [
            (trial, [_Run(_with_values(lane, trial.values)) for lane in self._lanes])
            for trial in batch
        ]
        part = 1 / (len(stops) + 1)
        for stop, share in enumerate([*stops, 1]):
            for column in zip(*(runs for _, runs in going), strict=True):
                for alike in grouped(column, lambda run: run.lane.kind(self._varied)):
                    for start in range(0, len(alike), self._width):
                        self._play(wave := alike[start : start + self._width], share, key)
                        tick(part * len(wave) / len(self._lanes))
            for trial, runs in going:
                by_point = grouped(runs, lambda run: run.lane.point.name)
                scores = {x[0].lane.point.name: np.mean([r.score for r in x]) for x in by_point}
                if np.isfinite(score := np.mean(list(scores.values()))):
                    trial.scores.append(float(score))
                    trial.by_point = {name: float(x) for name, x in scores.items()}
                    trial.state = COMPLETE if share == 1 else trial.state
                else:
                    trial.state = DIVERGED
            kept = promote([trial for trial, _ in going], stop)
            tick(part * (len(stops) - stop) * kept.count(False))
            going = [pair for pair, goes_on in zip(going, kept, strict=True) if goes_on]
