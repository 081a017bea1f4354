"""`fedfusion fuse`. JAX is imported only once the paths have been checked."""

import argparse
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from fedfusion_jax.cli.example_counts import parse_example_counts
from fedfusion_jax.cli.outputs import check_output
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.files import atomic_write

_CHECKPOINTS = (".safetensors", ".npz")
_PLOTS = (".png", ".pdf", ".svg")
_ALLOCATIONS = "allocations.csv"
_COMPONENT_FILES = re.compile(r"component-\d+\.(safetensors|npz)|allocations\.csv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="a safetensors or .npz file per client")
    add("--out", required=True, type=Path, metavar="FILE", help="a .safetensors or .npz to write")
    add(
        "--examples",
        nargs="+",
        metavar="FILE=N",
        help="each client's example count, by its file's name; or only the numbers, in the order "
        "of the files (default: all equal)",
    )
    add("--plot", type=Path, metavar="FILE", help="plot components and weights: .png, .pdf or .svg")
    add(
        "--per-component",
        type=Path,
        metavar="FOLDER",
        help="also write each component's model there, and allocations.csv",
    )
    add(
        "--norm-layers",
        nargs="+",
        metavar="LAYER",
        help="the normalisation layers to read, each a name or mean=A,variance=B,shift=C,scale=D "
        "(default: all that are recognised)",
    )
    add("--components", type=int, metavar="M", help="the most components that may be used")
    add("--max-boost", type=float, metavar="X", help="cap each weight at X times FedAvg's")
    add("--seed", type=int, default=0, help="for the VAE (default: 0)")
    add("--overwrite", action="store_true", help="replace existing outputs")


def run(arguments: argparse.Namespace) -> None:
    files, out, plot = arguments.files, arguments.out, arguments.plot
    _check_inputs(files)
    examples = arguments.examples and parse_example_counts(arguments.examples, files)
    check_output("--out", out, _CHECKPOINTS, files, arguments.overwrite)
    if plot:
        check_output("--plot", plot, _PLOTS, files, arguments.overwrite)
    folder = arguments.per_component
    earlier = _earlier_components(folder, files, arguments.overwrite) if folder else []
    if folder and out.parent.resolve() == folder.resolve() and _COMPONENT_FILES.fullmatch(out.name):
        raise InputError(f"--out {out} is a name that --per-component uses. Choose another.")
    require_range("--seed", arguments.seed, 0, 2**32)
    layers = arguments.norm_layers and [_parse_layer(text) for text in arguments.norm_layers]

    import jax

    from fedfusion_jax.fusion import FusionSettings
    from fedfusion_jax.integrations import averaging, checkpoints, pretrained, table, weighing

    jax.config.update("jax_platforms", "cpu")  # the fit is tiny, and clients may share the GPU
    given = {"components": arguments.components, "max_boost": arguments.max_boost}
    settings = FusionSettings(**{name: value for name, value in given.items() if value is not None})
    clients = [checkpoints.open_checkpoint(path) for path in files]
    labels = [client.label for client in clients]
    _check_classes({path: pretrained.read_header(path).get("class_names") for path in files})
    diagnostics = weighing.weigh(clients, examples, arguments.seed, settings, layers)
    models, others = {out: diagnostics.weights}, {}
    if folder:
        shares = diagnostics.component_shares
        names = {component: f"component-{component}{out.suffix.lower()}" for component in shares}
        models |= {folder / names[component]: shares[component] for component in shares}
        others[folder / _ALLOCATIONS] = table.allocations(diagnostics, labels, names).encode()
    if plot:
        from fedfusion_jax.integrations.plot import plot_fusion
        from fedfusion_jax.reporting.figures import render

        others[plot] = render(plot_fusion(diagnostics, labels), plot.suffix.lower()[1:])
    # Loaders look for entries such as "format"; one client's own would misdescribe the result.
    shared = set.intersection(*(set(checkpoints.read_metadata(path).items()) for path in files))
    if "privacy" in pretrained.read_header(files[0]):  # the mean has spent more than one input
        shared = {(key, text) for key, text in shared if key != "fedfusion"}
    targets = " and ".join(str(path) for path in (out, plot, folder) if path)
    try:
        if folder:
            folder.mkdir(exist_ok=True)
        with ExitStack() as outputs:  # no file is replaced until all are written
            for path, weights in models.items():
                file, tensors = (
                    outputs.enter_context(atomic_write(path)),
                    averaging.average(clients, weights),
                )
                checkpoints.write_checkpoint(file, out.suffix.lower(), tensors, dict(shared))
            for path, content in others.items():
                outputs.enter_context(atomic_write(path)).write(content)
        for path in set(earlier) - {*models, *others}:
            path.unlink()
    except OSError as error:
        raise InputError(f"Cannot write {targets}: {error.strerror or error}.") from None
    print(table.describe(diagnostics, labels, counted=arguments.examples is not None))
    print(f"\nWrote {targets}")


def _earlier_components(folder: Path, inputs: Sequence[Path], overwrite: bool) -> list[Path]:
    """What an earlier fusion wrote in `folder`, if that may be replaced."""
    if (folder.exists() and not folder.is_dir()) or not folder.parent.is_dir():
        raise InputError(f"--per-component must be a folder, or a new one, but is {folder}.")
    found = [path for path in folder.glob("*") if _COMPONENT_FILES.fullmatch(path.name)]
    for path in found:
        check_output("--per-component", path, [path.suffix], inputs, overwrite)
    return found


def _parse_layer(text: str) -> str | dict[str, str]:
    if "=" not in text:
        return text
    pairs = [part.partition("=") for part in text.split(",")]
    return {kind.strip(): name.strip() for kind, _, name in pairs}


def _check_classes(class_names: Mapping[Path, list[str] | None]) -> None:
    """Reject runs' model files whose outputs stand for different classes."""
    known = [(path, names) for path, names in class_names.items() if names]
    for path, names in known[1:]:
        if names != known[0][1]:
            raise InputError(
                f"The outputs of {known[0][0]} are {known[0][1]!r:.80}, but those of {path} are "
                f"{names!r:.80}. Train every model with the same --classes."
            )


def _check_inputs(files: Sequence[Path]) -> None:
    seen = set()
    for path in files:
        if not os.path.isfile(path):  # noqa: PTH113 (Path's method raises for some paths)
            raise InputError(f"{path} is not a file. Give one checkpoint file for each client.")
        if path.resolve() in seen:
            raise InputError(f"{path} is given twice. To give it more weight, use --examples.")
        seen.add(path.resolve())
