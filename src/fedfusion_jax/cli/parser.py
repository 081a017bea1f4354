"""The command line's arguments. It imports nothing heavy until the arguments have been read."""

import argparse
import contextlib
import gc
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fedfusion_jax import __version__
from fedfusion_jax.cli import commands, export, fuse, inspect, predict, tune
from fedfusion_jax.directions import DIRECTIONS
from fedfusion_jax.errors import InputError, InputWarning, suggest
from fedfusion_jax.settings.config import FIELDS, default_text


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a similar flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, unknown = super().parse_known_args(args, namespace)
        if flags := [word.partition("=")[0] for word in unknown if word.startswith("--")]:
            known = [flag for flag in self._option_string_actions if flag.startswith("--")]
            hint = suggest(flags[0], known)
            hint = hint if hint.endswith("?") else f"See `{self.prog} --help`."
            raise InputError(f"There is no flag {flags[0]}. {hint}")
        return arguments, unknown


def _add_settings(parser: argparse.ArgumentParser) -> None:
    titles = dict.fromkeys(field.metadata["group"] for field in FIELDS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, field in FIELDS.items():
        rules, default = field.metadata, default_text(name)
        groups[rules["group"]].add_argument(
            commands.flag(name),
            type=rules["kind"],
            nargs="+" if rules.get("many") else None,
            choices=rules.get("choices"),
            metavar=None
            if "choices" in rules
            else {int: "N", float: "X", str: "NAME"}[rules["kind"]],
            help=rules["help"] + (f" (default: {default})" if default else ""),
        )


def _add_execution(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("run folder").add_argument
    add("--out", type=Path, metavar="DIR", help="a new folder (default: runs/DATE-TIME)")
    add("--resume", action="store_true", help="continue --out; a run can get more --rounds")
    add("--checkpoint-every", type=int, metavar="N", help="rounds (default: about every 15 s)")
    add("--tensorboard", action="store_true", help="log to the folder's tensorboard/ too")
    add = parser.add_argument_group("machines").add_argument
    add("--devices", type=int, metavar="N", help="per process (default: all; on a CPU, one a core)")
    add("--chunk", type=int, metavar="N", help="the most clients that a device trains at once")
    add("--replay", action="store_true", help="train twice in place of keeping a cohort's models")
    add("--deterministic", action="store_true", help="repeat exactly on a GPU too, at some cost")
    add("--no-cache", dest="cache", action="store_false", help="use neither program cache")


def _add_hosts(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("hosts").add_argument
    add("--distributed", action="store_true", help="join the other hosts under Slurm or on a TPU")
    add("--coordinator", metavar="HOST:PORT", help="join the other hosts through process 0")
    add("--processes", type=int, metavar="N", help="with --coordinator: how many in all")
    add("--process-id", type=int, metavar="I", help="with --coordinator: this one, from 0")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fedfusion", description="Federated learning with FedFusion, in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    subcommands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return subcommands.add_parser(name, help=text, description=text)

    demo = command("demo", "compare fusion with FedAvg on digits, offline")
    demo.add_argument("--out", type=Path, metavar="DIR", help="a new folder (default: runs/demo)")

    run = command("run", "train algorithms over seeds, or a sweep, into a run folder")
    run.add_argument(
        "config", nargs="?", type=Path, help="a TOML file of settings; flags override it"
    )
    _add_settings(run)
    _add_execution(run)
    _add_hosts(run)

    study = command("tune", "tune each algorithm alike on held-out data, then test the winners")
    study.add_argument(
        "study", type=Path, help="a run's TOML file, with a table [tune]; flags override it"
    )
    _add_settings(study)
    _add_execution(study)
    study.set_defaults(distributed=False, coordinator=None, processes=None, process_id=None)

    sites = command("inspect", "write a page on what each site holds, and gains by federating")
    sites.add_argument("config", nargs="?", type=Path, help="a TOML file of settings, as for run")
    _add_settings(sites)
    _add_execution(sites)
    sites.set_defaults(distributed=False, coordinator=None, processes=None, process_id=None)

    add = command("report", "write one HTML page, tables and PDF figures for runs").add_argument
    add("folders", nargs="+", type=Path, metavar="DIR", help="run or sweep folders")
    add(
        "--out",
        type=Path,
        metavar="PATH",
        help="an .html file or a folder (default: the first DIR)",
    )
    add("--metric", metavar="NAME", help="compare by this, such as auc (default: the task's main)")
    add("--direction", choices=DIRECTIONS, help="of a --metric that does not declare its own")
    add("--target", type=float, metavar="X", help="count rounds to this score; accuracy is 0 to 1")
    add("--baseline", metavar="NAME", help="the algorithm to compare with (default: fedavg)")

    predict.add_arguments(command("predict", "apply a run's model to a new file"))
    export.add_arguments(command("export", "write a run's LoRA model as a PEFT adapter"))
    fuse.add_arguments(command("fuse", "fuse clients' checkpoint files into one"))
    return parser


def _dispatch(words: Sequence[str] | None) -> int:
    arguments = make_parser().parse_args(words)
    if arguments.command == "demo":
        return _dispatch(commands.demo_arguments(arguments.out))
    if tool := {"fuse": fuse, "predict": predict, "export": export}.get(arguments.command):
        tool.run(arguments)
        return 0
    others = {
        "run": commands.run,
        "tune": tune.run,
        "inspect": inspect.run,
        "report": commands.report,
    }
    return others[arguments.command](arguments)


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Show each `InputWarning` once, as a line above any progress bar."""
    shown, usual = set(), warnings.showwarning

    def show(message: Any, category: type[Warning], *place: Any) -> None:
        from tqdm import tqdm

        if not issubclass(category, InputWarning):
            usual(message, category, *place)
        elif str(message) not in shown:
            shown.add(str(message))
            tqdm.write(f"fedfusion: warning: {message}", sys.stderr)

    with warnings.catch_warnings(action="always", category=InputWarning, append=True):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Importing and tracing make many small objects, and each full collection walks them all."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000, 20, 100)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def main(words: Sequence[str] | None = None) -> int:
    """Exit with 0, 2 for bad input or an unusable file, 3 for divergence, or 128 + a signal."""
    try:
        with _plain_warnings(), _rare_collections():
            return _dispatch(words)
    except InputError as error:
        print(f"fedfusion: error: {error}", file=sys.stderr)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        print(f"fedfusion: error: {place}{error.strerror or error}.", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 2
