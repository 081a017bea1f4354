"""Run the parity tests and the benchmark on whatever device JAX finds, into one result file.

It downloads nothing: the images are random, in Fashion-MNIST's shape.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import jax

from experiments.benchmark import table
from experiments.benchmark.cases import CASES, Case, Entry
from experiments.benchmark.driver import Record, Setup, measure_machine, run_case
from experiments.benchmark.launch import ORDINARY, OURS, VMAP
from experiments.benchmark.process import ROOT

PARITY = (
    "tests/test_accelerator.py",
    "tests/experiments/test_pytorch_parity.py::test_three_rounds_of_fedavg_match_a_pytorch_loop",
)
_LABELS = {None: "", "graph": "as a CUDA graph", "stock": "with XLA's own operations"}
_LAST_START = 300  # seconds; no case begins later, so that all ends within 8 minutes


def _race(name: str, on_cpu: bool, dtypes: tuple[str, ...], **sizes: int) -> Case:
    """This project and its peers, at each of `dtypes` in turn."""
    work = CASES[name].entries[0].work.but(dataset="random", **sizes)
    lineup = [(OURS, None), (ORDINARY, None), (VMAP, None)]
    if not on_cpu:
        lineup += [(ORDINARY, "graph"), (VMAP, "graph")]
        lineup += [] if name == "mlp" else [(OURS, "stock")]
    entries = (
        Entry(contender, work.but(dtype=dtype, layout=layout), _LABELS[layout])
        for dtype in dtypes
        for contender, layout in lineup
    )
    return Case(CASES[name].title, tuple(entries), repeats=3 if on_cpu else 5)


def cases(on_cpu: bool) -> dict[str, Case]:
    """The benchmark's own sizes. An accelerator gets more work, and TF32 as well as float32."""
    if on_cpu:
        return {name: _race(name, True, ("float32",)) for name in ("mlp", "cnn", "resnet18")}
    both = ("float32", "tf32")
    return {
        "mlp": _race("mlp", False, ("float32",)),
        "cnn": _race("cnn", False, both, rounds=3),
        "resnet18": _race("resnet18", False, both, clients=10, examples_per_client=320),
    }


def by_dtype(name: str, case: Case, rows: list[Record], machine: Record) -> dict[str, Record]:
    """A table for each type, so that every ratio compares like with like."""
    tables: dict[str, Record] = {}
    about = {"title": case.title, "quick": False, "whole_run": False, "machine": machine}
    entries = sorted(case.entries, key=lambda entry: entry.contender != OURS)  # as the rows are
    for entry, row in zip(entries, rows, strict=True):
        tables.setdefault(f"{name}, {entry.work.dtype}", about | {"rows": []})["rows"].append(row)
    return tables


def parity() -> dict[str, str]:
    """Each test's outcome, in true float32 and with XLA's usual optimisation."""
    settings = {"XLA_FLAGS": "", **os.environ, **OURS.environment}
    settings["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "tests.xml"
        command = [sys.executable, "-m", "pytest", "-q", "-n", "3", f"--junitxml={report}", *PARITY]
        subprocess.run(command, cwd=ROOT, env=settings, stdout=sys.stderr)
        if not report.exists():
            return {"pytest": "error"}
        tests = ElementTree.parse(report).iter("testcase")
        return {test.attrib["name"]: test[0].tag if len(test) else "passed" for test in tests}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.accelerator", description=__doc__)
    parser.add_argument("--out", type=Path, default="accelerator.json", help="the result file")
    out, began = parser.parse_args().out, time.monotonic()
    out.parent.mkdir(parents=True, exist_ok=True)
    jax.config.update("jax_platforms", "cpu")  # the accelerator is for the workers
    machine = measure_machine(sys.executable)
    on_cpu = machine["devices"].endswith("cpu")
    setup = Setup([sys.executable], sys.executable, out, together=not on_cpu)
    results: dict = {"parity": parity(), "benchmark": {}, "out_of_time": []}
    for name, case in cases(on_cpu).items():
        if time.monotonic() - began > _LAST_START:
            results["out_of_time"].append(name)
        else:
            results["benchmark"] |= by_dtype(name, case, run_case(case, setup), machine)
        results["seconds"] = round(time.monotonic() - began)
        out.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    print(table.render(results["benchmark"]))
    for name, outcome in results["parity"].items():
        print(f"{outcome}: {name}")
    print(f"Wrote {out} after {results['seconds']} s.")
    rows = [row for case in results["benchmark"].values() for row in case["rows"]]
    passed = "passed" in (outcomes := set(results["parity"].values()))
    failed = outcomes - {"passed", "skipped"} or any("failed" in row for row in rows)
    return int(bool(failed or results["out_of_time"] or not passed))


if __name__ == "__main__":
    sys.exit(main())
