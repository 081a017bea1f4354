"""What `fedfusion run`, `demo` and `report` do. JAX is imported only after the quick checks."""

import argparse
import contextlib
import gc
import itertools
import os
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedfusion_jax import errors
from fedfusion_jax.engine import dependencies, folder, signals
from fedfusion_jax.errors import InputError, require_count, require_range
from fedfusion_jax.settings import config, grid, toml

if TYPE_CHECKING:
    from fedfusion_jax.engine.runner import Execution

DIVERGED = 3
"""The exit status if an algorithm diverged under every seed, at every point of a sweep."""
_MAX_COUNT = 2**31 - 1
_MAX_PROCESS_COUNT = 100_000
_MOST_SITES = 12  # with a row each in the terminal
DEMO: dict[str, Any] = {
    "dataset": "digits",
    "partition": "groups:11,4,2,2,1",
    "examples_per_client": 24,
    "batch_size": 8,
    "rounds": 30,
    "algorithm": ["fedavg", "fedfusion", "fedfusion-auto"],
    "seeds": [0, 1, 2, 3, 4, 5],  # with three, the intervals are too wide to name a best method
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _new_folder(stem: str) -> Path:
    names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
    return next(path for name in names if not os.path.lexists(path := Path("runs") / name))


def _start_jax(arguments: argparse.Namespace) -> None:
    hosts = (arguments.coordinator, arguments.processes, arguments.process_id)
    if any(value is not None for value in hosts):
        if None in hosts or not 0 <= arguments.process_id < arguments.processes:
            raise InputError(
                "Give --coordinator HOST:PORT, --processes N and --process-id I together, with I "
                "from 0 to N − 1."
            )
        require_range("--processes", arguments.processes, 1, _MAX_PROCESS_COUNT, closed=True)
        if not arguments.coordinator.rpartition(":")[2].isdigit():
            raise InputError(f"--coordinator must be HOST:PORT, not {arguments.coordinator}.")

    from fedfusion_jax.engine import cache, devices

    devices.configure(arguments.devices, arguments.deterministic)
    if arguments.cache:
        cache.use_compilation_cache()
    else:
        cache.disable_caches()
    if arguments.distributed or arguments.coordinator:
        devices.join_hosts(*hosts)


def folder_of(arguments: argparse.Namespace) -> Path:
    """The folder that --out names, or a new one."""
    if arguments.resume and arguments.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    return arguments.out or _new_folder(time.strftime("%Y%m%d-%H%M%S"))


def settings_of(arguments: argparse.Namespace) -> dict[str, Any]:
    """The settings that were given as flags."""
    return {name: x for name in config.FIELDS if (x := getattr(arguments, name, None)) is not None}


def start(arguments: argparse.Namespace, out: Path) -> "Execution":
    """Start JAX, and return how the flags say that a run is carried out."""
    for name in ("checkpoint_every", "devices", "chunk"):
        if (value := getattr(arguments, name)) is not None:
            require_count(flag(name), value)
            require_range(flag(name), value, 1, _MAX_COUNT, closed=True)
    is_first = "jax" not in sys.modules
    _start_jax(arguments)

    from fedfusion_jax.engine.runner import Execution

    if is_first:  # what the libraries have made stays, and walking it at the exit takes 0.5 s
        gc.freeze()
    return Execution(
        out,
        arguments.resume,
        arguments.checkpoint_every,
        arguments.devices,
        arguments.chunk,
        arguments.tensorboard,
        arguments.replay,
    )


def run(arguments: argparse.Namespace, quiet: bool = False) -> int:
    out = folder_of(arguments)
    resuming = arguments.resume and (out / "config.toml").exists()
    saved = toml.read_settings(out / "config.toml") if resuming else {}
    flags = settings_of(arguments)
    given = toml.read_settings(arguments.config) if arguments.config else saved
    settings = toml.anchored({"options": saved.get("options", {})} | given | flags, Path())
    grid.expand(settings)
    if not (arguments.distributed or arguments.coordinator):  # else the writer checks, for all
        folder.check_target(out, arguments.resume)
    execution = start(arguments, out)

    from fedfusion_jax.engine import devices, runner

    try:
        with (
            errors.resuming() if resuming else contextlib.nullcontext(),
            dependencies.open_dependencies(out),
        ):
            folders = runner.run(settings, execution)
    except signals.Stopped as stop:
        print(
            f"Stopped. To go on: fedfusion run --resume --out {shlex.quote(str(out))}",
            file=sys.stderr,
        )
        return 128 + stop.number
    except (RuntimeError, ValueError) as error:  # JAX raises both for what its runtime reports
        devices.explain_failure(error)
        raise
    return conclude(out, folders) if devices.is_writer() and not quiet else 0


def conclude(out: Path, folders: list[Path]) -> int:
    """Print the results, and return the exit status."""
    from fedfusion_jax.reporting.comparison import list_series
    from fedfusion_jax.reporting.details import each_client_table
    from fedfusion_jax.reporting.plots import save_plots
    from fedfusion_jax.reporting.tables import closing_table
    from fedfusion_jax.results.reader import read_runs

    survived: dict[str, bool] = {}
    runs = read_runs(folders)  # which joins any folds
    for finished in runs:
        path = finished.folder
        for record in finished.records:
            survived[record.algorithm] = survived.get(record.algorithm) or not record.diverged_round
        print((f"{path.name}\n" if len(runs) > 1 else "") + closing_table(finished).rstrip() + "\n")
        few = (
            len(runs) == 1 and len(finished.client_names) == len(set(finished.sites)) <= _MOST_SITES
        )
        if few and (sites := each_client_table(list_series([finished]))).rows:
            print(sites.text() + "\n")
        save_plots(finished, path)
    print(f"Results and plots are in {out}. For more: fedfusion report {shlex.quote(str(out))}")
    if (out / "PRIVACY.txt").exists():
        print(f"{out / 'PRIVACY.txt'} says which files ε covers.")
    if lost := [name for name, any_seed in survived.items() if not any_seed]:
        print(
            f"fedfusion: error: Every seed of {' and '.join(lost)} diverged. Try a lower --lr.",
            file=sys.stderr,
        )
    return DIVERGED if lost else 0


def demo_arguments(out: Path | None) -> list[str]:
    """Introduce the demo, and return the arguments of the `run` command that it is."""
    words = ["run"]
    for name, value in DEMO.items():
        words += [flag(name), *map(str, value if isinstance(value, list) else [value])]
    out = out or _new_folder("demo")
    if out.is_dir() and (out / "config.toml").exists():
        raise InputError(f"{out} already holds a run. Choose another --out.")
    print(
        "FedAvg, FedFusion and fedfusion-auto, the method that we recommend, on handwritten\n"
        "digits. 20 clients fall into five groups of 11, 4, 2, 2 and 1, each with two digits of\n"
        "its own. This is the kind of federation that suits fusion; where clients are balanced,\n"
        "expect little gain from it.\n\n"
        f"The same as: fedfusion {shlex.join(words)}\n",
        flush=True,
    )
    return [*words, "--out", str(out)]  # not printed, so that a repetition gets a new directory


def report(arguments: argparse.Namespace) -> int:
    from fedfusion_jax.reporting.report import write_report

    comparison_options = arguments.target, arguments.baseline, arguments.metric, arguments.direction
    page = write_report(arguments.folders, arguments.out, *comparison_options)
    print(f"Wrote {page}, with its tables and figures beside it.")
    return 0
