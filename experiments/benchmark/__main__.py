"""Time the same federated training on this project and on its peers, interleaved."""

import argparse
import json
import shutil
import signal
import sys
import time
from pathlib import Path

import jax

from experiments.benchmark import table
from experiments.benchmark.cases import CASES, quick
from experiments.benchmark.driver import Setup, measure_machine, run_case
from experiments.benchmark.process import WorkerError
from fedfusion_jax import InputError

RESULTS = Path(__file__).resolve().parents[1] / "results" / "benchmark.json"


def _interpreter(name: str) -> str:
    found = shutil.which(name)
    if not found:
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return str(Path(found).absolute())  # not resolved: that would leave a virtual environment


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmark", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    add(
        "--python",
        nargs="+",
        type=_interpreter,
        default=[sys.executable],
        help="interpreters for this project; cases without a peer use only the first",
    )
    add("--every-python", action="store_true", help="use them all in those cases too")
    add("--peer-python", type=_interpreter, default=sys.executable, help="the peers' interpreter")
    add(
        "--fashion-mnist",
        type=Path,
        default="/usr/share/datasets/fashion-mnist",
        help="a folder of IDX files; by default that of Debian's dataset-fashion-mnist",
    )
    add("--quick", action="store_true", help="next to no work, to check that everything runs")
    add("--out", type=Path, help="the JSON file to merge into; the tables go beside it, as .md")
    add("--table-only", action="store_true", help="run nothing, and write the tables again")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"unknown case {unknown[0]}; choose from {', '.join(CASES)}")
    if arguments.quick and not arguments.out:
        parser.error("--quick needs --out, so that it cannot replace real results")
    arguments.out = arguments.out or RESULTS
    if arguments.out.suffix != ".json":
        parser.error("--out must name a .json file")
    if arguments.table_only and not arguments.out.exists():
        parser.error(f"{arguments.out} does not exist, so there is nothing to tabulate")
    return arguments


def main() -> int:
    arguments = _arguments()
    jax.config.update("jax_platforms", "cpu")  # any accelerator is for the workers
    out: Path = arguments.out
    out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(out.read_text("utf-8")) if out.exists() else {}
    names = [] if arguments.table_only else arguments.cases or list(CASES)
    machine = measure_machine(arguments.python[0]) if names else {}
    for name in names:
        case = quick(CASES[name]) if arguments.quick else CASES[name]
        every = case.has_peers or arguments.every_python
        pythons = arguments.python if every else arguments.python[:1]
        began = time.perf_counter()
        rows = run_case(case, Setup(pythons, arguments.peer_python, arguments.fashion_mnist))
        print(f"{name} took {time.perf_counter() - began:.0f} s", file=sys.stderr)
        results[name] = {
            "title": case.title,
            "quick": arguments.quick,
            "whole_run": case.whole_run,
            "machine": machine,
            "rows": rows,
        }
        results = {name: results[name] for name in CASES if name in results}
        out.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    text = table.render(results)
    out.with_suffix(".md").write_text(text, "utf-8")
    print(text)
    return int(any("failed" in row for name in names for row in results[name]["rows"]))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended
    try:
        sys.exit(main())
    except (InputError, WorkerError) as error:
        sys.exit(f"error: {error}")
