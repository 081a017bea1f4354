import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments import accelerator
from experiments.benchmark import driver, launch, table
from experiments.benchmark.cases import CASES, Case, Entry, quick
from experiments.benchmark.driver import Setup, run_case
from experiments.benchmark.preparation import examples_per_repeat, flops_per_example, make_split
from experiments.benchmark.process import ROOT
from experiments.benchmark.work import Work

MACHINE = {
    "processor": "a processor",
    "cores": 2,
    "memory_gb": 8,
    "devices": "2 × cpu",
    "matrix_product_gflops": 10.0,
    "date": "2000-01-01",
}


def results_of(rows, whole_run=False):
    case = {"title": "A case", "quick": False, "whole_run": whole_run, "machine": MACHINE}
    return {"mlp": case | {"rows": rows}}


def timed_row(name, warm_up, repeats):
    return {
        "contender": name,
        "label": "",
        "work": {"rounds": 2},
        "examples_per_repeat": 1000,
        "flops_per_example": 5e6,
        "start_s": 1.0,
        "compile_s": 2.0,
        "warm_up_s": [warm_up],
        "repeats_s": repeats,
        "resident_mb": [90] * (len(repeats) + 1),
        "peak_mb": 100,
    }


def command(*arguments):
    line = [sys.executable, "-m", "experiments.benchmark", *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize("together", [False, True])
def test_a_case_trains_in_a_worker_and_reports_who_is_absent_or_failed(together):
    (ours, *_) = quick(CASES["mlp"]).entries
    ours = ours._replace(work=ours.work.but(rounds=1))
    absent = launch.Contender("Absent", "none", ("no_such_framework",), {})
    broken = launch.Contender("Broken", "no_such_contender", (), {})
    case = Case("", (ours._replace(lasts=5), Entry(absent, ours.work), Entry(broken, ours.work)), 2)
    rows = run_case(case, Setup([sys.executable], sys.executable, Path(), together))

    assert rows[0]["examples_per_repeat"] == 4 * 16
    assert [len(rows[0][field]) for field in ("warm_up_s", "repeats_s", "resident_mb")] == [1, 2, 5]
    assert rows[0]["train_loss"][-1] < rows[0]["train_loss"][0]
    assert rows[0]["peak_mb"] >= max(rows[0]["resident_mb"]) > 50
    text = table.render(results_of(rows))
    assert "Absent is absent (not installed: no_such_framework)." in text
    assert "Broken failed. The worker ended with status 1." in text
    assert "after round 5." in text
    assert "/" not in json.dumps(rows)  # no path of this machine


def test_an_accelerators_tables_each_hold_one_type_and_begin_with_ours(monkeypatch):
    monkeypatch.setattr(driver, "why_absent", lambda *_: "not wanted")
    case = accelerator.cases(on_cpu=False)["cnn"]
    entries = tuple(entry._replace(label=entry.work.dtype) for entry in case.entries)
    case = case._replace(entries=entries)
    rows = run_case(case, Setup([sys.executable], sys.executable, Path()))
    tables = accelerator.by_dtype("cnn", case, rows, MACHINE)
    for dtype in ("float32", "tf32"):
        own = tables[f"cnn, {dtype}"]["rows"]
        assert [row["label"] for row in own] == [dtype] * 6
        assert own[0]["contender"] == launch.OURS.name


def test_the_command_writes_the_table_from_the_result_file(tmp_path):
    rows = [timed_row("A", 1.5, [1.0, 0.5, 2.0]), timed_row("B", 3.0, [4.0, 4.0, 5.0])]
    (tmp_path / "r.json").write_text(json.dumps(results_of(rows, whole_run=True)))
    assert command("--table-only", "--out", tmp_path / "r.json").returncode == 0
    assert (tmp_path / "r.md").read_text("utf-8").splitlines()[-2:] == [
        "| A | 1,000 (500 to 2,000) | 0.500 s | 1.00 | 50% | 1.0 s | 2.5 s | 100 MB "
        "| 8.0 s (1.00) |",
        "| B | 250 (200 to 250) | 2.000 s | 4.00 | 12% | 1.0 s | 2.0 s | 100 MB | 19.0 s (2.38) |",
    ]


@pytest.mark.parametrize("prefix", [("false",), ("no-such-program",)])
def test_a_contender_is_absent_where_its_namespace_cannot_be_made(prefix):
    contender = launch.FLOWER._replace(needs=(), prefix=prefix)
    assert "loopback-only" in launch.why_absent(contender, sys.executable)


def test_the_arithmetic_matches_a_hand_count():
    first, rest = 28 * 28 * 16 * 25, 14 * 14 * 32 * 25 * 16 + 1568 * 60 + 60 * 10
    assert flops_per_example("cnn", (28, 28, 1)) == 2 * (2 * first + 3 * rest)
    assert flops_per_example("mlp", (28, 28, 1)) == 2 * (2 * 784 * 128 + 3 * (128 * 128 + 1280))


def test_the_sweep_is_the_demo_with_a_split_for_each_seed():
    case = CASES["sweep"]
    (work,) = {entry.work for entry in case.entries}
    split = make_split(work, Path())
    assert examples_per_repeat(work, split) * (case.repeats + 1) == 32 * 30 * 20 * 24 * 2
    assert len({index.tobytes() for index in split.index}) == 32
    _, labels = split.client(seed=7, client=3)
    np.testing.assert_array_equal(np.bincount(labels, minlength=10), split.label_counts[7, 3])


def test_only_the_cohorts_examples_are_counted():
    work = Work(dataset="digits", clients=10, examples_per_client=7, clients_per_round=3, rounds=5)
    assert examples_per_repeat(work, make_split(work, Path())) == 3 * 7 * 2 * 5
