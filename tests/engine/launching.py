"""Running the command line on a very small problem, in this process or in a new one."""

import csv
import subprocess
import sys
import time

import numpy as np

from fedfusion_jax.cli import main

SMALL = "--clients 5 --examples-per-client 12 --batch-size 6 --partition mixture:0.5 --rounds 4"


def words(out, extra):
    return ["run", *SMALL.split(), "--out", str(out), *extra.split()]


def run(out, extra=""):
    return main(words(out, f"--algorithm fedavg --devices 1 {extra}"))


def launch(out, extra):
    command = [sys.executable, "-m", "fedfusion_jax", *words(out, extra)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process, statuses=(0,)):
    try:
        output, errors = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode in statuses, errors
    assert "Traceback" not in errors
    return output


def rounds_saved(out):
    return sum(int(step.stem) for step in out.glob("checkpoints/*/*.safetensors"))


def wait_for_checkpoint(process, out, beyond):
    deadline = time.monotonic() + 600
    while rounds_saved(out) <= beyond:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def assert_same_losses(first, second):
    tables = [rows(folder / "metrics.csv") for folder in (first, second)]
    for column in ("seed", "round", "test_loss", "train_loss"):
        np.testing.assert_allclose(*([float(r[column]) for r in t] for t in tables), rtol=2e-3)
