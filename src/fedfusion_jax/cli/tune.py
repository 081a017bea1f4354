"""What `fedfusion tune` does. JAX is imported only after the quick checks."""

import argparse
import sys
from pathlib import Path

from fedfusion_jax.cli import commands
from fedfusion_jax.engine import dependencies, folder, signals
from fedfusion_jax.settings import specs, toml
from fedfusion_jax.tuning.study import read_study


def run(arguments: argparse.Namespace) -> int:
    out = commands.folder_of(arguments)
    document = toml.read_settings(arguments.study) | commands.settings_of(arguments)
    study = read_study(toml.anchored(document, Path()))
    folder.check_study_target(out, arguments.resume)
    execution = commands.start(arguments, out)

    from fedfusion_jax.engine import devices
    from fedfusion_jax.tuning.tuner import run_study

    try:
        with dependencies.open_dependencies(execution.out):
            tuned = run_study(study, execution)
    except signals.Stopped as stop:
        print(f"Stopped. To go on, repeat the command with --resume --out {out}", file=sys.stderr)
        return 128 + stop.number
    except (RuntimeError, ValueError) as error:  # JAX raises both for what its runtime reports
        devices.explain_failure(error)
        raise
    print(
        f"The winners of {study.trials} trials each, with their scores on held-out training data:"
    )
    for spec, values in tuned.winners.items():
        options = ", ".join(f"{name}={value}" for name, value in values.items())
        score = "no score" if tuned.scores[spec] is None else f"{tuned.scores[spec]:.4g}"
        rival = ", the best rival" if spec == tuned.rival else ""
        print(f"  {specs.label(spec)} with {options}: {score}{rival}")
    if not tuned.folders:
        print(f"Another process is testing them, into {out}.")
        return 0
    print()
    status = commands.conclude(out, tuned.folders)
    print(f"The report is {out / 'report.html'}, with its LaTeX table beside it.")
    return status
