"""The clock's settings on the command line."""

import shutil

import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import layout, memory
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.settings.grid import expand
from tests.engine.launching import run

TIMED = """
clients = 6
examples_per_client = 12
clients_per_round = 2
model = "linear"
algorithm = "fedavg"
concurrency = 4
profiles = "devices.csv"
seeds = [0, 1]
eval_every = 20
"""
SPEEDS = "seconds_per_example\n0.01\n0.02\n0.03\n0.07\n"  # each seed deals them at random


def timed(folder, out, *flags):
    command = ["run", str(folder / "timed.toml"), "--out", str(folder / out), "--devices", "1"]
    return main([*command, *flags])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clock")
    (folder / "timed.toml").write_text(TIMED)
    (folder / "devices.csv").write_text(SPEEDS)
    assert timed(folder, "whole", "--seconds", "16") == 0
    return folder


@pytest.mark.filterwarnings("error::fedfusion_jax.InputWarning")
def test_each_seed_ends_with_the_first_round_that_reaches_the_seconds(folder):
    finished, digits = read_run(folder / "whole"), ff.load("digits")
    records = finished.records
    assert records[0].rounds != records[1].rounds and max(r.rounds for r in records) > 40
    for record in records:
        assert record.history["seconds"][-2] < 16 <= record.history["seconds"][-1]
        rounds, scores = record.evaluations()
        assert rounds.tolist() == [*range(20, record.rounds, 20), record.rounds]
        model = ff.load_model(folder / "whole", seed=record.seed)
        right = model.predict(digits.x_test) == digits.y_test.astype(str)
        assert right.mean() == pytest.approx(scores[-1])

    data = ff.federate(digits, "iid", 6, 12, seed=1, profiles=folder / "devices.csv")
    timing = ff.timing.asynchronous(4)
    algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.01, 0.9), timing=timing)
    state = ff.init(jax.random.key(1), algorithm, data)
    _, history = ff.simulate(algorithm, state, data, records[1].rounds, clients_per_round=2)
    np.testing.assert_allclose(records[1].history["seconds"], history.seconds, rtol=1e-6)
    np.testing.assert_allclose(records[1].history["test_loss"][-1], history.test_loss[-1], 1e-4)


def test_a_run_that_is_extended_equals_an_unbroken_one(folder):
    assert timed(folder, "parts", "--seconds", "5", "--checkpoint-every", "7") == 0
    again = ["run", "--out", str(folder / "parts"), "--resume", "--devices", "1"]
    assert main([*again, "--seconds", "16"]) == 0
    for name in ("metrics.csv", "rounds.csv", "weights.csv", "clients.csv"):
        assert (folder / "parts" / name).read_text() == (folder / "whole" / name).read_text()


def test_other_devices_or_fewer_seconds_refuse_a_resume(folder, tmp_path, capsys):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "devices.csv").write_text(SPEEDS.replace("0.07", "0.08"))
    assert timed(tmp_path, "whole", "--seconds", "15", "--resume") == 2
    message = capsys.readouterr().err
    assert "seconds was 16" in message and "the clients' devices" in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--deadline 2 --concurrency 3", "has no deadline"),
        ("--deadline 2 --algorithm fedavg:concurrency=3", "has no deadline"),
        ("--seconds 5 --algorithm centralized", "no clock"),
        ("--seconds 5 --algorithm dp-fedavg:noise=1", "privacy guarantee"),
        ("--algorithm fedavg:deadline=2,concurrency=3", "has no deadline"),
        ("--seconds 0", "above 0"),
        ("--algorithm fedavg:sampler=clustered", "--clients-per-round"),
        ("--algorithm fedavg:sampler=power-of-choice,oversample=3", "oversample has nothing"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, flags, cause):
    assert run(tmp_path / "run", flags) == 2
    assert cause in capsys.readouterr().err


def test_a_deadline_that_nobody_meets_is_remarked(tmp_path, capsys):
    flags = "--algorithm fedavg --model linear --rounds 3 --seeds 0 --deadline 0.01"
    assert run(tmp_path / "run", flags) == 0
    assert "3 rounds had no reply in time" in capsys.readouterr().out


def job_of(**settings):
    return plan_jobs(load_points(expand({"algorithm": "fedavg", **settings})))[0]


def test_an_algorithms_own_timing_is_completed_by_the_runs():
    job = job_of(algorithm="fedavg:over_select=1.5", deadline=2, seconds=9, clients_per_round=2)
    assert job.algorithm().timing == ff.timing.deadline(2, 1.5)
    assert job.config.profiles == "equal"


def test_the_memory_estimate_counts_a_model_for_each_client_at_work(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda devices: 2 * 10**7)
    few, many = (job_of(clients=100, clients_per_round=2, concurrency=n) for n in (2, 100))
    layout.lay_out(few, jax.devices()[:1], None)
    with pytest.raises(ff.InputError, match="--concurrency"):
        layout.lay_out(many, jax.devices()[:1], None)
