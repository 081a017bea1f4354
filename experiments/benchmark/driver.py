"""Run one case: start its workers, then interleave their repeats."""

import contextlib
import dataclasses
import datetime
import functools
import os
import platform
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from experiments.benchmark.cases import Case, Entry
from experiments.benchmark.launch import MATRIX_PRODUCT, OURS, why_absent
from experiments.benchmark.preparation import examples_per_repeat, flops_per_example, make_split
from experiments.benchmark.process import Worker, WorkerError
from experiments.benchmark.work import Job, Work

Record = dict[str, Any]


class Setup(NamedTuple):
    pythons: list[str]
    peer_python: str
    fashion_mnist: Path
    together: bool = False  # the workers start at once, which overstates start-up and compilation


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def measure_machine(python: str) -> Record:
    """The hardware, and the best matrix-product rate that it showed."""
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(MATRIX_PRODUCT, python, Job(Work(), "", "", cores()), Path(folder) / "rate")
        with contextlib.closing(worker):
            rate = max(worker.repeat()["value"] for _ in range(2))
    details = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return {
        "processor": name[1] if name else platform.machine(),
        "cores": cores(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "devices": worker.facts["device"],
        "matrix_product_gflops": round(rate / 1e9, 1),
        "date": datetime.date.today().isoformat(),
    }


def _lineup(case: Case, setup: Setup) -> list[tuple[Entry, str]]:
    ours = [entry for entry in case.entries if entry.contender == OURS]
    peers = [(entry, setup.peer_python) for entry in case.entries if entry.contender != OURS]
    return [(entry, python) for python in setup.pythons for entry in ours] + peers


def _prepare(work: Work, setup: Setup, file: Path) -> Record:
    split = make_split(work, setup.fashion_mnist)
    np.savez(file, **split._asdict())
    return {
        "work": dataclasses.asdict(work),
        "examples_per_repeat": examples_per_repeat(work, split),
        "flops_per_example": flops_per_example(work.model, split.x.shape[1:]),
    }


def _fail(row: Record, error: WorkerError) -> None:
    """Only the first line is kept: the rest holds this machine's paths."""
    print(f"{row['contender']}: {error}", file=sys.stderr)
    row["failed"] = str(error).splitlines()[0]


def _repeat(worker: Worker, row: Record, field: str | None) -> None:
    if "failed" in row:
        return
    try:
        reply = worker.repeat()
    except WorkerError as error:
        _fail(row, error)
        return
    if not np.isfinite(reply["value"]):
        row["failed"] = "The training loss is not finite."
        return
    if field:
        row[field].append(round(reply["seconds"], 5))
    row["train_loss"].append(round(reply["value"], 4))
    row["resident_mb"].append(round(reply["resident_mb"]))
    row["peak_mb"] = max(row.get("peak_mb", 0), round(reply["peak_mb"]))


def _announce(worker: Worker, row: Record) -> None:
    compile_s = worker.facts.get("compile_s", 0)
    row |= worker.facts | {
        "start_s": round(worker.ready_s - compile_s, 3),
        "compile_s": round(compile_s, 3),
    }
    row |= {"warm_up_s": [], "repeats_s": [], "train_loss": [], "resident_mb": []}


def run_case(case: Case, setup: Setup) -> list[Record]:
    """One row for each worker. A row that has no timings says why, under `absent` or `failed`."""
    rows: list[Record] = []
    starts: list[tuple[Entry, Callable[[], Worker], Record]] = []
    running: list[tuple[Entry, Worker, Record]] = []
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(*arguments: Any) -> Worker:
            return stack.enter_context(contextlib.closing(Worker(*arguments)))

        for number, (entry, python) in enumerate(_lineup(case, setup)):
            row: Record = {"contender": entry.contender.name, "label": entry.label}
            rows.append(row)
            if reason := why_absent(entry.contender, python):
                row["absent"] = reason
                continue
            file, cache = folder / f"{number}.npz", folder / f"cache{number - entry.warm_cache}"
            row |= _prepare(entry.work, setup, file)
            job = Job(entry.work, str(file), str(cache), cores())
            own = functools.partial(start, entry.contender, python, job, folder / str(number))
            starts.append((entry, own, row))

        if setup.together:  # leaving the pool waits for them all, so nothing is timed meanwhile
            with ThreadPoolExecutor(cores()) as pool:
                starts = [(entry, pool.submit(own).result, row) for entry, own, row in starts]
        for entry, started, row in starts:
            try:
                worker = started()
            except WorkerError as error:
                _fail(row, error)
                continue
            _announce(worker, row)
            _repeat(worker, row, "warm_up_s")
            running.append((entry, worker, row))

        for turn in range(case.repeats):
            # Back and forth, so that a drift in the machine's speed favours nobody.
            for _, worker, row in running[:: -1 if turn % 2 else 1]:
                _repeat(worker, row, "repeats_s")
        for entry, worker, row in running:
            for _ in range(entry.lasts // entry.work.rounds - case.repeats - 1):
                _repeat(worker, row, None)
    return rows
