import json
import shutil
from pathlib import Path

import filelock
import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import memory
from fedfusion_jax.results.reader import read_run
from tests.engine.launching import assert_same_losses, rows, run

PAIR = "--algorithm fedavg scaffold --seeds 0 1 --eval-every 3 --clients-per-round 3"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    assert run(out, PAIR) == 0
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "[2026] thesis" / r"exp[1]\a *?"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_run_folder_holds_what_the_library_computes(finished):
    data = ff.federate(ff.load("digits"), "mixture:0.5", 5, 12, seed=1)
    algorithm = ff.scaffold(ff.models.MLP(10), optax.sgd(0.01, 0.9), batch_size=6)
    state = ff.init(jax.random.key(1), algorithm, data)
    _, history = ff.simulate(algorithm, state, data, 4, clients_per_round=3)
    record = read_run(finished).record("scaffold", 1).history
    np.testing.assert_allclose(record["test_loss"][2:], history.test_loss[2:], rtol=1e-4)
    np.testing.assert_array_equal(record["clients"], history.clients)
    assert [row["round"] for row in rows(finished / "metrics.csv")] == ["3", "4"] * 4
    summary = json.loads((finished / "summary.json").read_text())
    assert summary["versions"]["jax"] == jax.__version__ and summary["training_seconds"] > 0
    assert (finished / "curves.png").exists()


def test_a_final_model_loads_and_predicts_names(finished):
    digits, model = ff.load("digits"), ff.load_model(finished, "scaffold", seed=1)
    right = model.predict(digits.x_test) == digits.y_test.astype(str)
    assert right.mean() == pytest.approx(float(rows(finished / "metrics.csv")[-1]["test_accuracy"]))
    with pytest.raises(ff.InputError, match="Choose one of the algorithms"):
        ff.load_model(finished)
    with pytest.raises(ff.InputError, match=r"\(examples, 8, 8, 1\)"):
        model.predict(np.zeros((3, 64)))


def test_extending_a_run_equals_a_longer_one_from_its_config(copy, tmp_path):
    longer = tmp_path / "longer"
    flags = ["--rounds", "7", "--devices", "1", "--out"]
    assert main(["run", str(copy / "config.toml"), *flags, str(longer)]) == 0
    assert main(["run", "--resume", *flags, str(copy)]) == 0
    for name in ("metrics.csv", "weights.csv", "partition.csv", "config.toml"):
        assert (copy / name).read_text() == (longer / name).read_text()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("", "already holds a run"),
        ("--resume --lr 0.5", "lr was 0.01, and is now 0.5"),
        ("--resume --rounds 2", "it can only grow"),
        ("--resume --validation 100", "are not those that the run began with"),
    ],
)
def test_a_run_is_never_overwritten_or_resumed_with_changes(copy, capsys, extra, message):
    before = contents(copy)
    assert run(copy, f"{PAIR} {extra}") == 2
    assert message in capsys.readouterr().err
    assert contents(copy) == before


def test_a_second_writer_is_refused(copy, capsys):
    with filelock.FileLock(copy / ".lock"):
        assert run(copy, f"{PAIR} --resume") == 2
    assert "Another process is writing" in capsys.readouterr().err


def test_a_flipped_bit_in_a_checkpoint_is_named_and_the_results_stay(copy, capsys):
    path = min(copy.glob("checkpoints/*/4.safetensors"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    before = (copy / "metrics.csv").read_text()
    assert run(copy, f"{PAIR} --resume") == 2
    assert f"{path} is damaged" in capsys.readouterr().err
    assert (copy / "metrics.csv").read_text() == before


@pytest.mark.parametrize("devices", ["2", "4 --chunk 2"], ids=["by seed", "by client"])
def test_other_device_layouts_agree_and_resume_each_other(finished, tmp_path, devices):
    assert run(tmp_path / "run", f"{PAIR} --rounds 2 --devices {devices}") == 0
    assert run(tmp_path / "run", f"{PAIR} --resume") == 0
    assert_same_losses(tmp_path / "run", finished)


def test_a_sweep_shares_a_program_resumes_and_outlives_a_diverged_point(finished, tmp_path, capsys):
    sweep, out = tmp_path / "sweep.toml", tmp_path / "out"
    sweep.write_text("lr = [0.01, 1e30]\n")
    assert run(out, f"{PAIR} --algorithm fedavg --rounds 3 --tensorboard {sweep}") == 0
    assert run(out, f"{PAIR} --algorithm fedavg --resume") == 0
    assert "diverged" in capsys.readouterr().out
    assert len(list(out.glob("checkpoints/*/"))) == 1
    good, bad = read_run(out / "lr=0.01"), read_run(out / "lr=1e+30")
    assert [record.diverged_round for record in bad.records] == [1, 1]
    expected = read_run(finished).record("fedavg", 1).history["test_loss"]
    np.testing.assert_allclose(good.record("fedavg", 1).history["test_loss"], expected, rtol=1e-4)
    assert list(out.glob("lr=0.01/tensorboard/fedavg/seed-1/events*"))
    assert main(["report", str(out)]) == 0
    assert "lr=0.01" in (out / "report.html").read_text()


def test_a_run_that_cannot_fit_names_the_setting_before_it_starts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 10**7)
    assert run(tmp_path / "run", "--clients 100 --algorithm median") == 2
    assert "lower --clients-per-round" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_parts_report_and_empty_places_reach_the_folder_and_the_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rules.py").write_text("""
import fedfusion_jax as ff

def counting():
    def update(cohort, state, key):
        report = {"heads": cohort.present.sum(), "sizes": cohort.sizes, "seed": 0.5}
        return ff.Aggregate(cohort.shares, report), state
    return ff.Aggregator(lambda setup: (), update)
""")
    assert (
        run("run", "--algorithm fedavg:aggregator=rules.py:counting --online 0.25 --rounds 8") == 0
    )
    history = read_run("run").records[0].history
    present = history["clients"] < 5
    assert {0, 1} < set(present.sum(axis=1))
    np.testing.assert_array_equal(history["heads"], present.sum(axis=1))
    np.testing.assert_array_equal(history["sizes"], 12 * present)
    header = [*rows(Path("run/rounds.csv"))[0]]
    assert header[3:] == [
        "train_loss",
        "dropped",
        "bytes_down",
        "bytes_up",
        "heads",
        "reported_seed",
    ]
    assert main(["report", "run"]) == 0
    assert "counting: heads" in Path("run/report.html").read_text()


def test_a_users_model_loss_rules_and_table_plug_in(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("""
import jax, fedfusion_jax as ff
from flax import nnx

class Net(nnx.Module):
    def __init__(self, classes, rngs):
        self.norm, self.out = nnx.BatchNorm(2, rngs=rngs), nnx.Linear(2, classes, rngs=rngs)
    def __call__(self, x):
        return self.out(self.norm(x))

def brier(logits, y):
    return ((jax.nn.softmax(logits) - jax.nn.one_hot(y, 2)) ** 2).sum(1)

def by_id(cohort):
    return cohort.ids + 1

def scaled(factor=1.0):
    return ff.ClientRule(gradient=lambda g, p, local: jax.tree.map(lambda x: factor * x, g))

def broken(cohort):
    return cohort.size
""")
    table = [f"{i % 2 + i / 400},{i % 7},{['=1+1', 'dog'][i % 2]},s{i % 3}" for i in range(120)]
    Path("pets.csv").write_text("\n".join(["a,b,label,client", *table]))
    common = (
        "run --dataset pets.csv --model mine.py:Net --loss mine.py:brier --devices 1 --algorithm"
    )
    spec = "fedavg:aggregator=mine.py:by_id,client=mine.py:scaled,factor=20"
    assert main(f"{common} {spec} --out run".split()) == 0
    first = rows(Path("run/weights.csv"))[:3]
    assert [row["client"] for row in first] == ["s0", "s1", "s2"]
    np.testing.assert_allclose([float(row["weight"]) for row in first], [1 / 6, 2 / 6, 3 / 6], 1e-5)
    x = ff.load("pets.csv").encode([{"a": 0.1, "b": 3}, {"a": 1.2, "b": 3}])
    assert ff.load_model("run").predict(x).tolist() == ["=1+1", "dog"]

    assert main(f"{common} fedavg:aggregator=mine.py:broken --out other".split()) == 2
    assert "mine.py, line 21: AttributeError" in capsys.readouterr().err
    assert not Path("other").exists()


def test_a_run_whose_every_seed_diverged_fails(tmp_path, capsys):
    assert run(tmp_path, "--lr 1e30") == 3
    assert "Every seed of fedavg diverged" in capsys.readouterr().err
    assert read_run(tmp_path).records[0].diverged_round == 1
