"""Time whole commands, with an empty cache and then again: `python -m experiments.commands`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

ONE_ROUND = "run --model cnn --partition groups:11,4,2,2,1 --rounds 1 --algorithm"
COMMANDS = ("demo", f"{ONE_ROUND} fedavg", f"{ONE_ROUND} fedfusion-auto")


def twice(command: str, source: Path) -> list[float]:
    """The seconds that the package in `source` takes, from an empty cache and from a full one."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONPATH": str(source.resolve())}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        for out in ("first", "second"):
            words = [sys.executable, "-m", "fedfusion_jax", *command.split(), "--out", out]
            began = time.perf_counter()
            done = subprocess.run(words, cwd=folder, env=environment, capture_output=True)
            seconds.append(time.perf_counter() - began)
            if done.returncode:
                sys.exit(f"{source}: fedfusion {command} failed.\n{done.stderr.decode()}")
    return seconds


def spread(seconds: tuple[float, ...]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("others", nargs="*", type=Path, help="the src folders of other checkouts")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sources = {"this": Path(__file__).parents[1] / "src"} | {str(x): x for x in arguments.others}
    rows = []
    for command in COMMANDS:
        turns = [[twice(command, x) for x in sources.values()] for _ in range(arguments.repeats)]
        for name, pairs in zip(sources, zip(*turns, strict=True), strict=True):
            rows.append([command, name, *map(spread, zip(*pairs, strict=True))])
    print(tabulate(rows, ["Command", "Checkout", "Empty cache", "Repeated"], "github"))


if __name__ == "__main__":
    main()
