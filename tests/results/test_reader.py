import csv
import io
import shutil
from pathlib import Path
from unicodedata import normalize

import numpy as np
import pytest

from fedfusion_jax.errors import InputError
from fedfusion_jax.results.reader import read_run, read_runs
from tests.results.synthetic import flat, record, write_run

FORMAT_1 = Path(__file__).with_name("format_1")  # never regenerate: users have such folders


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def by_client(record, name):
    order = np.argsort(record.history["clients"], axis=1)
    return record.history[name][np.arange(record.rounds)[:, None], order]


def test_a_folder_of_format_version_1_stays_readable():
    run = read_run(FORMAT_1)
    assert run.algorithms == ["fedavg", "fedfusion:components=15,max_boost=3", "centralized"]
    assert run.class_names == ["café", "=1+1", "-1", "a_b$"]
    assert run.config["seeds"] == [0, 1]
    fused = run.record(run.algorithms[1], 0)
    np.testing.assert_array_equal(fused.history["test_accuracy"], [0.25, np.nan, 0.6125])
    np.testing.assert_array_equal(fused.history["allocations"].sum(axis=2), np.ones((3, 3)))
    np.testing.assert_allclose(fused.history["weights"].sum(axis=1), 1, atol=1e-6)
    assert run.record(run.algorithms[1], 1).diverged_round == 2
    assert not run.record("centralized").federated
    assert run.label_counts[1].shape == (4, 4)


def saved(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


RESAVES = {
    "byte-order mark": lambda rows: saved(rows, "utf-8-sig", quoting=csv.QUOTE_ALL),
    "Windows code page": lambda rows: saved(rows, "cp1252"),
    "Unicode text": lambda rows: saved(rows, "utf-16", delimiter="\t"),
    "decimal commas": lambda rows: saved(
        [[cell.replace(".", ",") for cell in row] for row in rows], delimiter=";"
    ),
    "split accents": lambda rows: saved([[normalize("NFD", c) for c in row] for row in rows]),
    "title and blank rows": lambda rows: saved([["My run"], [], *rows, [""] * 6]),
    "sorted": lambda rows: saved([rows[0], *sorted(rows[1:], key=lambda row: row[::-1])]),
    "other columns": lambda rows: saved([["note", *row[::-1]] for row in rows]),
    "capitals": lambda rows: saved([[c.replace("_", " ").title() for c in rows[0]], *rows[1:]]),
    "apostrophes consumed": lambda rows: saved([[c.lstrip("'") for c in row] for row in rows]),
}


@pytest.mark.parametrize("resave", RESAVES.values(), ids=RESAVES)
def test_files_saved_again_by_a_spreadsheet_give_the_same_run(folder, resave):
    for path in folder.glob("*.csv"):
        path.write_bytes(resave(list(csv.reader(path.read_text(encoding="utf-8").splitlines()))))
    found, clean = read_run(folder), read_run(FORMAT_1)
    np.testing.assert_equal(found.label_counts, clean.label_counts)
    for ours, theirs in zip(found.records, clean.records, strict=True):
        for name, values in theirs.history.items():
            if name in ("clients", "weights", "allocations"):
                np.testing.assert_array_equal(by_client(ours, name), by_client(theirs, name))
            else:
                np.testing.assert_array_equal(ours.history[name], values)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.toml", "format_version = 1", "format_version = 99", "version 99.*Upgrade"),
        ("index.json", '"format_version": 1', '"format_version": 99', "version 99.*Upgrade"),
        ("config.toml", "format_version = 1", "", "no valid format_version"),
        ("config.toml", "lr =", "lr", "damaged"),
        ("index.json", '"rounds"', '"laps"', "missing or malformed"),
        ("metrics.csv", "test_loss", "loss", "no header row names"),
        ("metrics.csv", "0.6125", "61.25%", "line 7: test_accuracy is '61.25%', not a number"),
        ("metrics.csv", "0.6125", "61.25", "line 7.*not a fraction"),
        ("metrics.csv", "0.6125", "0.61", "rounded"),
        ("metrics.csv", "0.6125", "", "line 7: test_accuracy is '', not a number"),
        ("metrics.csv", "0.6125", "0,6125", "line 7 has 7 cells, not 6"),
        ("metrics.csv", "fedavg,1,", "FedAvg,1,", "0 of 2 rows for fedavg, seed 1"),
        ("metrics.csv", "fedavg,0,3", "fedavg,0,1", "a row twice"),
        ("metrics.csv", "fedavg,0,3", "fedavg,0,2.5", "'2.5', not a whole number"),
        ("partition.csv", "café", "cafe", "'cafe', not a class of this run"),
    ],
)
def test_an_edit_is_refused_with_the_file_and_cause(folder, name, old, new, message):
    edit(folder / name, old, new)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_run(folder)


@pytest.mark.parametrize("name", sorted(path.name for path in FORMAT_1.iterdir()))
def test_a_cut_binary_or_missing_file_is_named(folder, name):
    content = (folder / name).read_bytes()
    for broken in (content[: content.index(b"[") + 1 if b"[" in content else 90], b"\x81\0", b""):
        (folder / name).write_bytes(broken)
        with pytest.raises(InputError, match=name):
            read_run(folder)
    (folder / name).unlink()
    with pytest.raises(InputError, match=name):
        read_run(folder)


def test_a_kill_between_two_files_leaves_the_earlier_results(tmp_path):
    early = write_run(tmp_path / "early", [record("fedavg", 0, [0.1, 0.2])])
    later = [record("fedavg", 0, [0.1, 0.2, 0.3]), record("fedfusion", 0, [0.4])]
    for path in write_run(tmp_path / "later", later).glob("*.csv"):
        shutil.copy(path, early)
        (only,) = read_run(early).records
        assert only.history["test_accuracy"].tolist() == [0.1, 0.2]


def test_a_sweep_gives_its_points_once_each_in_numerical_order(tmp_path):
    for name in ("clients=10", "clients=2"):
        write_run(tmp_path / name, flat({"fedavg": [0.5]}))
    (tmp_path / "config.toml").write_text("format_version = 1\n")
    runs = read_runs([tmp_path, tmp_path / "clients=2"])
    assert [run.folder.name for run in runs] == ["clients=2", "clients=10"]
    with pytest.raises(InputError, match="holds a sweep"):
        read_run(tmp_path)
