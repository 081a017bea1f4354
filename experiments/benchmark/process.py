"""The driver's handle on one worker process."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from experiments.benchmark.launch import Contender
from experiments.benchmark.work import Job

ROOT = Path(__file__).resolve().parents[2]


class WorkerError(RuntimeError):
    """A worker ended before it replied."""


def _memory(process: psutil.Process) -> tuple[int, int]:
    """Resident bytes now, and at their peak. Without the kernel's record, the peak is now."""
    resident = process.memory_info().rss
    status = Path(f"/proc/{process.pid}/status")
    peak = re.search(r"VmHWM:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return resident, max(resident, int(peak[1]) * 1024 if peak else 0)


class Worker:
    """Starts a contender and waits until it is ready. `facts` is what it then announced."""

    def __init__(self, contender: Contender, python: str, job: Job, folder: Path) -> None:
        folder.mkdir()
        self._polls = contender.polls
        self._log = folder / "log"
        orders = json.dumps(job._asdict() | {"work": dataclasses.asdict(job.work)})
        command = [python, "-m", "experiments.benchmark.worker", contender.module, orders]
        began = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [*contender.prefix, *command],
                cwd=ROOT,
                env={**os.environ, **contender.environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        try:
            self.facts = self._reply()
        except BaseException:
            self.close()
            raise
        self.ready_s = time.perf_counter() - began

    def _family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _each(self, action: Callable[[psutil.Process], Any]) -> list[Any]:
        results = []
        for process in self._family():
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                results.append(action(process))
        return results

    def _reply(self) -> dict[str, Any]:
        assert self._process.stdout
        line = self._process.stdout.readline()
        if not line:
            status = self._process.wait()
            tail = self._log.read_text(errors="replace")[-3000:]
            raise WorkerError(f"The worker ended with status {status}.\n{tail}")
        if self._polls:
            self._each(psutil.Process.suspend)
        return json.loads(line)

    def repeat(self) -> dict[str, float]:
        """Do the work once. Memory is summed over the worker and its descendants."""
        assert self._process.stdin
        if self._polls:
            self._each(psutil.Process.resume)
        with contextlib.suppress(BrokenPipeError):  # `_reply` then says why
            print(file=self._process.stdin, flush=True)
        reply = self._reply()
        memory = self._each(_memory)
        return reply | {
            "resident_mb": sum(resident for resident, _ in memory) / 1e6,
            "peak_mb": sum(peak for _, peak in memory) / 1e6,
        }

    def close(self) -> None:
        self._each(psutil.Process.kill)
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
