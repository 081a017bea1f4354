"""`fedfusion export`. JAX is imported only once the paths have been checked."""

import argparse
import os
from pathlib import Path

from fedfusion_jax.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the folder of a finished run with --lora")
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder for the adapter")
    add("--algorithm", metavar="NAME", help="as typed for the run, if it has several")
    add("--seed", type=int, metavar="N", help="(default: the run's first)")
    add("--client", metavar="NAME", help="export this client's own model; see clients.csv")
    add(
        "--standardised",
        action="store_true",
        help="keep a regression's outputs on the training scale, and print the conversion",
    )


def run(arguments: argparse.Namespace) -> None:
    folder, out = arguments.run, arguments.out
    if not (folder / "config.toml").is_file():
        raise InputError(f"{folder} is not a run's folder. Name the --out of `fedfusion run`.")
    if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists, and is no empty folder. Choose another --out.")

    from fedfusion_jax.engine.exporting import export

    choice = arguments.algorithm, arguments.seed, arguments.client
    notes = export(folder, out, *choice, arguments.standardised)
    print(f"Wrote a PEFT adapter to {out}", *notes, sep="\n")
