import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from fedfusion_jax.errors import InputError
from fedfusion_jax.runs.results import Record, read_frame, read_run, write_results
from tests.results.synthetic import (
    AWKWARD,
    flat,
    label_counts,
    record,
    regression,
    with_empty_places,
    write_run,
)

NAN = np.nan


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_the_three_main_files_hold_exactly_their_documented_columns(tmp_path):
    pooled = record("centralized", 7, [NAN, 0.25], classes=2)
    pooled.history["train_loss"] = np.float32([2, 0.1])
    write_results(tmp_path, [pooled], {7: np.array([[3, 0], [1, 2]])}, ["cat", -1], None, {})
    assert not (tmp_path / "allocations.csv").exists()
    assert (tmp_path / "metrics.csv").read_bytes() == (
        b"algorithm,seed,round,test_accuracy,test_loss,train_loss\ncentralized,7,2,0.25,1.5,0.1\n"
    )
    assert (tmp_path / "weights.csv").read_text() == (
        "algorithm,seed,round,client,weight\ncentralized,7,1,all,1\ncentralized,7,2,all,1\n"
    )
    assert (tmp_path / "partition.csv").read_text() == (
        "seed,client,label,count\n7,0,cat,3\n7,1,cat,1\n7,1,-1,2\n"
    )


@pytest.mark.parametrize("seed", range(5))
def test_any_history_reads_back_and_rewrites_to_the_same_bytes(tmp_path, seed):
    rng = np.random.default_rng(seed)
    records = []
    for algorithm in ("fedfusion:components=15,max_boost=3", "fedavg", "centralized", "oracle"):
        rounds = rng.integers(1, 8)
        accuracy = np.where(rng.uniform(size=rounds) < 0.6, rng.uniform(size=rounds), NAN)
        cohort, diverged = rng.integers(1, 7), rng.uniform() < 0.3
        records.append(record(algorithm, seed, accuracy, cohort=cohort, diverged=diverged))
        records[-1].history["class_accuracy"][:, 2] = NAN
        records[-1].history["dropped"][-1] = 2
    records[0].history["fallback"][0] = True
    run = read_run(write_run(tmp_path / "first", records))

    np.testing.assert_array_equal(run.label_counts[seed], label_counts(seed))
    for found, given in zip(run.records, records, strict=True):
        assert vars(found) | {"history": None} == vars(given) | {"history": None}
        assert found.history.keys() == given.history.keys()
        for name, values in given.history.items():
            np.testing.assert_allclose(found.history[name], values, rtol=1e-6, err_msg=name)
    for path in write_run(tmp_path / "second", run.records).iterdir():
        assert path.read_bytes() == (run.folder / path.name).read_bytes(), path.name


def assert_reads_back(folder, records):
    for found, given in zip(read_run(write_run(folder, records)).records, records, strict=True):
        assert found.history.keys() == given.history.keys()
        for name, values in given.history.items():
            np.testing.assert_allclose(found.history[name], values, rtol=1e-6, err_msg=name)


def test_each_algorithms_own_metrics_and_reports_are_columns_and_read_back(tmp_path):
    first, second = record("fedavg", 0, [NAN, 0.5]), record("mine", 0, [NAN, 0.5])
    first.history["bytes_up"] = np.array([123456789, 7])
    second.history["test_top2"] = np.float32([NAN, 0.75])
    second.history["gaps"] = np.float32([[[1, 2], [3, NAN]], [[5, 6], [7, 8]]])
    second.history["allocations"] = np.float32([[0.5], [0.25]])  # not fusion's
    for name in ("=drift", "client", "count", "Round", "Train loss", "mean"):
        second.history[name] = np.float32([NAN, -len(name) - 0.5])  # as after a resume
    assert_reads_back(tmp_path, [first, second])

    header, *metrics = rows(tmp_path / "metrics.csv")
    assert header[3:] == ["test_accuracy", "test_loss", "train_loss", "test_top2"]
    assert [row[-1] for row in metrics] == ["nan", "0.75"]
    header, *rounds = rows(tmp_path / "rounds.csv")
    assert header[3:7] == ["train_loss", "dropped", "bytes_up", "'=drift"]
    assert [row[5:7] for row in rounds[::3]] == [["123456789", "nan"], ["nan", "-6.5"]]
    assert ["mine", "0", "2", "gaps", "2", "7"] in rows(tmp_path / "arrays.csv")


@pytest.mark.parametrize("sizes", [[2, 0, 3], [1, 1, 1], [0, 0, 0]])
def test_an_empty_place_has_no_row_and_reads_back_as_empty(tmp_path, sizes):
    records = [record(name, 0, [0.5] * 3, cohort=3) for name in ("fedavg", "fedfusion")]
    assert_reads_back(tmp_path, [with_empty_places(given, sizes) for given in records])
    assert len(rows(tmp_path / "weights.csv")) - 1 == 2 * sum(sizes)
    assert len(rows(tmp_path / "allocations.csv")) - 1 == sum(sizes)


@pytest.mark.parametrize("mark", [";", "|", "\t", "'", '"', "\\", ","])
def test_names_full_of_another_delimiter_read_back(tmp_path, mark):
    names = [mark.join("abcdefghi") + str(number) for number in range(6)]
    given = record(names[0], 0, [0.5])
    run = read_run(write_run(tmp_path, [given], class_names=names[:4], client_names=names))
    np.testing.assert_array_equal(run.records[0].history["clients"], given.history["clients"])


def test_clients_read_back_in_any_order_and_as_a_frame_with_their_own_names(tmp_path):
    given, names = regression("fedavg", 0, [3, 2], [1, NAN, 3, 4, 5, 6]), [*AWKWARD, "NA", "007"]
    given.history["clients"] = np.array([[0, 1, 6, 6, 6, 6], [1, 5, 6, 6, 6, 6]])
    write_run(tmp_path, [given], client_names=names, sites=list("aaabbb"), unseen=["NA"])
    header, *lines = (tmp_path / "clients.csv").read_text().splitlines()
    assert header == "algorithm,seed,client,site,rounds_trained,test_examples,test_rmse,unseen"
    assert lines[1::3] == ["fedavg,0,'=1+1,a,2,11,nan,0", "fedavg,0,NA,b,0,14,5,1"]

    (tmp_path / "clients.csv").write_text("\n".join([header, *sorted(lines)]))
    frame = read_frame(tmp_path, "clients")
    assert (frame.client.tolist(), frame.rounds_trained.tolist()) == (names, [1, 2, 0, 0, 0, 1])
    np.testing.assert_array_equal(frame.test_rmse, given.by_client["test_rmse"])
    assert read_frame(tmp_path, "partition.csv")["count"].sum() == label_counts(0).sum()
    with pytest.raises(InputError, match="Did you mean clients"):
        read_frame(tmp_path, "client")
    (tmp_path / "clients.csv").write_text("\n".join([header, *lines[1:]]))
    with pytest.raises(InputError, match=r"clients.csv.*one row for each client"):
        read_run(tmp_path)


def test_allocations_are_kept_to_a_thousandth(tmp_path):
    fused = record("fedfusion", 0, [0.5, 0.5])
    soft = np.random.default_rng(0).dirichlet([0.1] * 15, (2, 6))
    fused.history["allocations"] = soft
    found = read_run(write_run(tmp_path, [fused])).records[0].history["allocations"]
    np.testing.assert_allclose(found, soft, atol=1e-3)


def test_names_are_never_formulas_and_read_back_as_they_were(tmp_path):
    clients = ["all", "-3", "'=1", " @x", 'a,"b"\nc', "-1+1"]
    records = [record(name, 0, [0.5]) for name in ("+fusion", "centralized")]
    run = read_run(write_run(tmp_path, records, class_names=AWKWARD, client_names=clients))
    assert (run.class_names, run.client_names) == (AWKWARD, clients)
    for found, given in zip(run.records, records, strict=True):
        assert found.algorithm == given.algorithm
        np.testing.assert_array_equal(found.history["clients"], given.history["clients"])
    cells = {cell for path in tmp_path.glob("*.csv") for row in rows(path) for cell in row}
    assert {"'=1+1", "'+fusion", "'-1+1", "' @x", "-3", "<b>x</b>", "a_b$"} <= cells
    assert not any(cell.lstrip().startswith(("=", "+", "@")) for cell in cells)


def test_the_summary_is_strict_json_with_scores_differences_and_incidents(tmp_path):
    records = flat({"fedfusion": [0.6, 0.8], "fedavg": [0.5, 0.6, 0.7], "krum": [0.6, 0.8]})
    records[0].history["fallback"][:2] = True
    records[1].history["dropped"][0] = 3
    records.append(record("fedfusion", 2, [0.5, NAN], diverged=True))
    extra = {"compile_seconds": np.float32(1.5), "training_seconds": NAN}
    write_results(tmp_path, records, {0: label_counts(0)}, None, None, extra)

    summary = json.loads((tmp_path / "summary.json").read_text(), parse_constant=pytest.fail)
    scores, paired = summary["scores"]["fedfusion"], summary["paired_differences"]["fedfusion"]
    assert summary["baseline"] == "fedavg"
    assert scores["by_seed"] == {"0": pytest.approx(0.6), "1": pytest.approx(0.8), "2": None}
    assert (scores["fallback_rounds"], scores["dropped_clients"]) == (2, 3)
    assert (scores["mean"], scores["interval"], scores["diverged_seeds"]) == (None, None, 1)
    assert (paired["mean"], paired["interval"]) == (None, None)
    assert paired["by_seed"] == pytest.approx({"0": 0.1, "1": 0.2})
    paired = summary["paired_differences"]["krum"]
    assert paired["mean"] == pytest.approx(0.15)
    assert paired["interval"] == pytest.approx([0.15 - 12.7062 * 0.05, 0.15 + 12.7062 * 0.05])
    assert summary["divergences"] == [{"algorithm": "fedfusion", "seed": 2, "round": 2}]
    assert (summary["compile_seconds"], summary["training_seconds"]) == (1.5, None)


def test_records_without_rounds_are_kept(tmp_path):
    run = read_run(write_run(tmp_path, [Record("fedavg", 0, {}), record("fedfusion", 0, [])]))
    assert [(r.algorithm, r.rounds) for r in run.records] == [("fedavg", 0), ("fedfusion", 0)]


def test_writing_and_tabulating_load_no_heavy_library(tmp_path):
    # The package's own __init__ is bypassed, so that this is about these modules alone.
    script = """
import importlib.util, sys
spec = importlib.util.find_spec("fedfusion_jax")
sys.modules["fedfusion_jax"] = importlib.util.module_from_spec(spec)
from fedfusion_jax.results import writer
from fedfusion_jax.reporting import tables
from fedfusion_jax.engine import tensorboard
tables.closing_table(sys.argv[1])
print([m for m in ("jax", "matplotlib", "scipy.stats", "tensorboardX") if m in sys.modules])
"""
    write_run(tmp_path, flat({"fedavg": [0.5, 0.6], "fedprox": [0.6, 0.8]}))
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "[]\n"
