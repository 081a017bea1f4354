"""`fedfusion inspect`: a run of three algorithms, and a page about each site."""

import argparse

from fedfusion_jax.cli import commands
from fedfusion_jax.errors import InputError
from fedfusion_jax.settings import config, grid, specs, toml

_REFERENCES = ("local", "centralized")
_MOST_PRINTED = 12


def run(arguments: argparse.Namespace) -> int:
    """Train into the subfolder `run` of --out, write the page beside it, and return the status."""
    if (out := arguments.out) is None:
        raise InputError("inspect needs --out, a new folder for its page.")
    if out.exists() and not (out / "run").is_dir() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder. Choose another --out.")
    saved = out / "run" / "config.toml"
    file = arguments.config or (saved if arguments.resume and saved.exists() else None)
    flags = commands.settings_of(arguments)
    settings = {"algorithm": ["fedavg"]} | (toml.read_settings(file) if file else {}) | flags
    first, *others = grid.expand(settings).values()
    federated = [spec for spec in first.algorithm if specs.split(spec)[0] not in _REFERENCES]
    if len(federated) != 1 or len(others) >= (first.folds or 1):
        raise InputError(
            "inspect compares one federated --algorithm with local and centralized, under one "
            "value of each setting. For more, use fedfusion run."
        )
    if any(
        config.FIELDS[name].metadata["group"] == "clock" for name in settings.keys() - {"options"}
    ):
        raise InputError(
            "inspect has no clock, as a site alone waits for nobody. Use fedfusion run."
        )
    # Under any other partition, another seed would give a site other examples.
    seeds = [0, 1, 2] if first.partition in (None, "natural") else [0]
    changes = {"algorithm": [_REFERENCES[0], *federated, _REFERENCES[1]], "out": out / "run"}
    changes["seeds"] = settings.get("seeds", seeds)
    if status := commands.run(argparse.Namespace(**vars(arguments) | changes), quiet=True):
        return status

    from fedfusion_jax.engine import jobs
    from fedfusion_jax.inspection.page import write_inspection
    from fedfusion_jax.migrations.folders_3 import is_legacy_run
    from fedfusion_jax.reporting.rendering import one_line
    from fedfusion_jax.results.reader import read_run

    first, *_ = grid.expand(toml.read_settings(saved)).values()  # the first fold, if any
    (point,) = jobs.load_points({"": first}, load=jobs.loader(is_legacy_run(out / "run")))
    conclusion, sentences = write_inspection(out, read_run(out / "run"), point)
    print(one_line(conclusion))
    for name, sentence in sentences.items() if len(sentences) <= _MOST_PRINTED else ():
        print(f"  {one_line(name)}. {sentence}")
    print(f"Wrote {out / 'inspect.html'}, and clients.csv beside it.")
    return 0
