"""`fedfusion predict`. JAX is imported only once the paths have been checked."""

import argparse
import os
from pathlib import Path

from fedfusion_jax.cli.outputs import check_output
from fedfusion_jax.errors import InputError
from fedfusion_jax.results import layout

_RESULTS = (
    *layout.FILES,
    *layout.FUSION_FILES,
    layout.ARRAYS_FILE,
    layout.CLIENTS_FILE,
    "partition.csv",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a finished run's folder, or its exported adapter")
    add("file", type=Path, metavar="FILE", help="new examples: a table, sentences, images or .npz")
    add("--out", required=True, type=Path, metavar="TABLE.csv", help="a row for each example")
    add("--algorithm", metavar="NAME", help="as typed for the run, if it has several")
    add("--seed", type=int, metavar="N", help="(default: the run's first)")
    add("--client", metavar="NAME", help="use this client's own model; see clients.csv")
    add("--overwrite", action="store_true", help="replace an existing --out")


def run(arguments: argparse.Namespace) -> None:
    folder, file, out = arguments.run, arguments.file, arguments.out
    if not any((folder / name).is_file() for name in ("config.toml", "adapter_config.json")):
        raise InputError(f"{folder} is not a run's folder. Name the --out of `fedfusion run`.")
    if not os.path.exists(file):  # noqa: PTH110 (Path's method raises for some paths)
        raise InputError(f"{file} does not exist. Name a file, or a folder, of new examples.")
    check_output("--out", out, [".csv"], [file], arguments.overwrite)
    if file.resolve() in out.resolve().parents:
        raise InputError(f"--out {out} is among the examples in {file}. Write it elsewhere.")
    if out.resolve().parent == folder.resolve() and out.name in _RESULTS:
        raise InputError(f"--out {out} is one of the run's own files. Choose another name.")

    from fedfusion_jax.engine import predicting

    found = predicting.predict(folder, file, arguments.algorithm, arguments.seed, arguments.client)
    found.write(out)
    print(found.describe())
    print(f"Wrote {out}")
