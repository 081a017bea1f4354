"""Run a grid of settings into a folder, in blocks of rounds with a checkpoint after each."""

import contextlib
import dataclasses
import functools
import json
import sys
import time
import zlib
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from fedfusion_jax.core import trees
from fedfusion_jax.data import Dataset
from fedfusion_jax.engine import budget, checkpoints, folder, inheritance, outputs, secret, signals
from fedfusion_jax.engine.devices import Arrays, from_each_process, from_writer, is_writer
from fedfusion_jax.engine.jobs import Job, Point, load_points, loader, plan_jobs
from fedfusion_jax.engine.program import MOST_ROUNDS, Program, signature
from fedfusion_jax.engine.progress import aside, progress_bar
from fedfusion_jax.engine.tensorboard import TensorBoardLog
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.migrations import folders_2, folders_3
from fedfusion_jax.round.state import State
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.plugins import blaming_plugins
from fedfusion_jax.settings.toml import read_settings
from fedfusion_jax.tasks import TASKS

_CALL_SECONDS = 1.0, 10.0  # how often the progress bar moves and a signal is noticed
# A call copies the states and maps its scratch space, so it lasts longer where they are large.
_STATE_BYTES_FOR_A_SECOND, _SCRATCH_BYTES_FOR_A_SECOND = 20e6, 100e6
_BLOCK_SECONDS = 15.0
_WRITING_SHARE = 0.1  # a block grows until its files take no more of the time than this


@dataclasses.dataclass(frozen=True)
class Execution:
    """How a run is carried out. None of it changes the results beyond rounding."""

    out: Path
    resume: bool = False
    checkpoint_every: int | None = None
    devices: int | None = None
    chunk: int | None = None
    tensorboard: bool = False
    replay: bool = False

    def checkpoints(self, job: Job) -> Path:
        return self.out / "checkpoints" / job.name


def _rounds_in(history: Arrays) -> int:
    return history["round"].shape[1] if history else 0


def _unpack_history(job: Job, checkpoint: Arrays) -> Arrays:
    """Return the saved history, without an earlier release's claim of privacy if that is void."""
    history, mechanism = checkpoints.unpack_history(checkpoint), job.get_mechanism()
    if mechanism and not mechanism.is_private and "private" in history:
        history["private"] = np.zeros_like(history["private"])
    return history


def _is_finished(job: Job, history: Arrays) -> bool:
    if not history:
        return False
    ended = outputs.progress(job.config, history) == 1
    return bool((ended | outputs.diverged(history).any(1)).all())


def _work(job: Job, history: Arrays | None = None) -> int:
    """What the progress bar counts, rounds or simulated seconds: those in `history`, or in all."""
    shares = len(job.lanes) if history is None else outputs.progress(job.config, history).sum()
    return round(shares * (job.config.seconds or job.config.rounds))


@dataclasses.dataclass
class _Trainer:
    execution: Execution
    results: outputs.Outputs
    logs: Mapping[str, TensorBoardLog]
    bar: tqdm
    secrets: Arrays  # by the job's name

    def recall(self, job: Job, program: Program) -> None:
        """Take up what a job had done, so that no result file gets shorter meanwhile."""
        if saved := checkpoints.restore(self.execution.checkpoints(job)):
            history = _unpack_history(job, saved)
            states = checkpoints.unpack_states(saved, program.shapes)
            self.results.update(job, history)
            self.bar.total -= _work(job, history)
            if _is_finished(job, history):
                self.results.save_models(job, states)

    def _save(self, job: Job, states: State, history: Arrays) -> None:
        arrays = checkpoints.pack(states, history)
        checkpoints.save(self.execution.checkpoints(job), _rounds_in(history), arrays)
        self.results.update(job, history)
        if _is_finished(job, history):
            self.results.save_models(job, checkpoints.unpack_states(arrays, states))
        self.results.write()

    def _show(self, job: Job, stretch: Arrays, work: int) -> None:
        for row, (point, seed, spec) in enumerate(job.lanes):
            if point.name in self.logs:
                self.logs[point.name].write(spec, seed, outputs.results_of(stretch, row))
        main = TASKS[job.config.task].main
        lanes = zip(stretch[f"test_{main}"], stretch["evaluated"], strict=True)
        if latest := [scores[tested][-1] for scores, tested in lanes if tested.any()]:
            score = format(np.mean(latest), ".1%" if main == "accuracy" else ".4g")
            held_out = "validation " if job.config.validation else ""
            self.bar.set_postfix_str(f"{held_out}{main} {score}", refresh=False)
        self.bar.update(work)

    def train(self, job: Job, program: Program) -> None:
        every = self.execution.checkpoint_every
        saved = from_writer(lambda: checkpoints.restore(self.execution.checkpoints(job)))
        history = _unpack_history(job, saved)
        if _is_finished(job, history):
            return
        self.bar.set_postfix_str("", refresh=False)
        began, label = time.monotonic(), specs.label(job.spec)
        with aside(self.bar, f"compiling {label}", f"training {label}"):
            with job.listening():
                advance = program.compile(self.secrets.get(job.name), job)
            states = program.place(
                checkpoints.unpack_states(saved, program.shapes)
                if saved
                else program.first_states(job)
            )
        del saved
        compiling = time.monotonic() - began

        call = trees.size_in_bytes(program.shapes) / _STATE_BYTES_FOR_A_SECOND
        call = np.clip(call + program.scratch_bytes / _SCRATCH_BYTES_FOR_A_SECOND, *_CALL_SECONDS)
        length, save_at = 1, time.monotonic() + _BLOCK_SECONDS
        with signals.deferred() as received:
            while not _is_finished(job, history):
                start, began = _rounds_in(history), time.monotonic()
                stop, done = start + length, _work(job, history) if history else 0
                stop = min(stop, (start // every + 1) * every) if every else stop
                states, played, by_client = advance(states, start, stop)
                now = time.monotonic()
                stretch = outputs.as_arrays(played, by_client, compiling, now - began)
                history, compiling = outputs.extended(history, stretch), 0
                self._show(job, stretch, _work(job, history) - done)

                own = [(now - began) / (stop - start), now >= save_at, max(received, default=0)]
                pace, late, stopping = from_each_process(own).max(0)
                length = int(np.clip(call / max(pace, 1e-6), 1, MOST_ROUNDS))
                if (stop % every == 0 if every else late) or stopping or _is_finished(job, history):
                    from_writer(functools.partial(self._save, job, states, history))
                    spent = time.monotonic() - now
                    save_at = time.monotonic() + max(_BLOCK_SECONDS, spent / _WRITING_SHARE)
                if stopping:
                    raise signals.Stopped(int(stopping))
            if number := from_each_process([max(received, default=0)]).max():  # during the save
                raise signals.Stopped(int(number))


def devices_for(count: int | None) -> list[Any]:
    if count is None:
        return jax.devices()
    if count > jax.local_device_count():
        raise InputError(f"--devices is {count}, but there are {jax.local_device_count()}.")
    return [d for p in range(jax.process_count()) for d in jax.local_devices(p)[:count]]


def _check_processes_agree(points: list[Point]) -> None:
    paths = dict.fromkeys((*folder.PATHS, "model", "loss"), "")  # which may differ by host
    runs = [(dataclasses.replace(p.config, **paths), p.dataset.fingerprint()) for p in points]  # type: ignore[arg-type]
    digests = from_each_process([*divmod(zlib.crc32(repr(runs).encode()), 2**16)])
    if (digests != digests[0]).any():
        raise InputError("The processes have different settings or data. Give each the same.")


def prepare(
    points: list[Point], devices: list[Any], execution: Execution
) -> list[tuple[Job, Program]]:
    """Every job with its program. All that can be refused is found before any is compiled."""
    shared: dict[Hashable, Program] = {}
    pairs = []
    for job in plan_jobs(points):
        if (key := signature(job)) not in shared:
            shared[key] = Program(job, devices, execution.chunk, execution.replay)
        pairs.append((job, shared[key]))
    programs = reversed(shared.values())
    kinds = {(p.job.spec, p.job.config.model, p.job.config.augment): p for p in programs}
    for program in kinds.values():
        with program.job.listening():
            _ = program.lowered
    return pairs


def run(
    settings: Mapping[str, Any], execution: Execution, load: Callable[..., Dataset] | None = None
) -> list[Path]:
    """Carry out a run or a sweep, and return the folders of its points."""
    out = execution.out
    grid = expand(settings)
    if execution.resume and (out / "config.toml").exists():
        algorithms, saved = next(iter(grid.values())).algorithm, read_settings(out / "config.toml")
        settings = budget.with_raised_budgets(settings, algorithms, saved)
        grid = expand(settings)
    older = from_writer(lambda: {"older": np.array(execution.resume and folders_2.is_older(out))})
    reader = from_writer(lambda: {"lenient": np.array(folders_3.is_legacy_run(out))})
    load = load or loader(bool(reader["lenient"]))
    stored = from_writer(lambda: {"privacy": np.array(json.dumps(inheritance.load_records(out)))})
    resumed = inheritance.ResumedPrivacy(*json.loads(str(stored["privacy"])))
    devices = devices_for(execution.devices)
    logs = {}
    if execution.tensorboard and is_writer():
        logs = {
            name: TensorBoardLog(out / name / "tensorboard", bool(config.validation))
            for name, config in grid.items()
        }
    with blaming_plugins():
        points = load_points(
            grid, bool(older["older"]), load, resumed if execution.resume else None
        )
        if jax.process_count() > 1:
            _check_processes_agree(points)
        programs = prepare(points, devices, execution)
    jobs = [job for job, _ in programs]

    def is_finished(job: Job) -> bool:
        saved = checkpoints.restore(execution.checkpoints(job))
        return _is_finished(job, checkpoints.unpack_history(saved))

    from_writer(lambda: budget.require_budgets(jobs, is_finished))

    with contextlib.ExitStack() as stack:
        claim = folder.claim(out, settings, points, execution.resume)
        from_writer(lambda: stack.enter_context(claim))
        inherited = {p.name: p.spent for job in jobs if job.get_mechanism() for p in job.points}
        if inherited:
            from_writer(lambda: inheritance.save_records(out, inherited))
        secrets = from_writer(
            lambda: {job.name: secret.lane_secrets(out, job) for job in jobs if job.needs_secret}
        )
        for log in logs.values():
            stack.callback(log.close)
        if is_writer():
            for note in dict.fromkeys(note for point in points for note in point.notes):
                print(f"Note: {note}", file=sys.stderr)
            for point in points:
                for message in outputs.earlier_warnings(out / point.name):
                    point.warnings.append(message)
                    warn(message)
        unit = "simulated s" if points[0].config.seconds else "rounds"
        bar = progress_bar(sum(map(_work, jobs)), unit, disable=not is_writer())
        results = outputs.Outputs(out, points, devices)
        stack.enter_context(signals.immediate())
        trainer = _Trainer(execution, results, logs, stack.enter_context(bar), secrets)
        for pair in programs:
            from_writer(functools.partial(trainer.recall, *pair))
        from_writer(results.write)
        while programs:
            trainer.train(*programs.pop(0))
    return [out / point.name for point in points]
