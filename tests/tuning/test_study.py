"""Whole studies, on a few rows and a linear model."""

import json
import shutil

import filelock
import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.results.statistics import score
from fedfusion_jax.tuning import tuner
from tests.test_docs import blocks

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
STUDY = """
dataset = "rows.npz"
model = "linear"
partition = ["iid", "shards:2"]
clients = 4
examples_per_client = 12
rounds = 8
lr = 0.001
algorithm = ["fedavg:client={folder}/own.py:brittle,label=mine", "fedavg"]

[tune]
trials = 8
metric = "loss"
validation = 30
stops = [0.25]
on = {{ partition = "iid" }}
"""
OWN = """
import jax.numpy as jnp
import fedfusion_jax as ff

@ff.tunable(mu=(0.001, 1))
def brittle(mu=0.01):
    return ff.clients.proximal(jnp.where(mu > 0.3, jnp.nan, mu))
"""


def write_rows(folder, shift=0):
    rng, y = np.random.default_rng(0), np.arange(160) % 4
    x = (rng.normal(size=(160, 4)) + 2 * np.eye(4)[y]).astype("f")
    np.savez(folder / "rows.npz", x=x[40:], y=y[40:], x_test=x[:40], y_test=(y[:40] + shift) % 4)


def tune(folder, out, *flags):
    return main(["tune", str(folder / "study.toml"), "--out", str(out), "--devices", "2", *flags])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    (folder / "study.toml").write_text(STUDY.format(folder=folder))
    (folder / "own.py").write_text(OWN)
    write_rows(folder)
    assert tune(folder, folder / "out") == 0
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return json.loads((folder / "out" / "tuning.json").read_text())


@pytest.fixture
def trials_alone(monkeypatch):
    monkeypatch.setattr(tuner.runner, "run", lambda *_: [])
    monkeypatch.setattr("fedfusion_jax.reporting.report.write_report", lambda *_: None)


def test_every_algorithm_gets_the_same_budget_with_its_diverged_trials(folder, found):
    trials = pd.read_csv(folder / "out" / "trials.csv")
    assert [list(own.trial) for _, own in trials.groupby("algorithm")] == [[*range(8)]] * 2
    assert ((trials.state == "diverged") == (trials.mu > 0.3)).all()
    assert set(trials.state) == {"complete", "pruned", "diverged"}
    for spec, own in trials[trials.state == "complete"].groupby("algorithm"):
        assert found["algorithms"][spec]["trial"] == own.trial[own.score.idxmin()]
    assert found["rival"] == "fedavg"


def test_a_winner_on_the_edge_widens_the_range_for_all(found):
    mine, fedavg = found["algorithms"].values()
    assert mine["ranges"]["lr"] == fedavg["ranges"]["lr"] and "lr" in fedavg["widened"]
    assert fedavg["winner"]["lr"] > 0.01  # where the first range ended


def test_a_trial_scores_as_a_run_on_held_out_data_and_its_winner_is_tested(folder, found, tmp_path):
    fedavg, reported = found["algorithms"]["fedavg"], folder / "out" / "partition=iid"
    flags = f"--algorithm fedavg:lr={fedavg['winner']['lr']} --validation 30 --seeds 1000"
    settings = "--model linear --clients 4 --examples-per-client 12 --rounds 8 --devices 1"
    data = ["--dataset", str(folder / "rows.npz"), "--out", str(tmp_path)]
    assert main(["run", *flags.split(), *settings.split(), *data]) == 0
    assert score(read_run(tmp_path).records[0], "test_loss") == pytest.approx(fedavg["score"], 1e-4)

    run = read_run(reported)
    assert run.summary["scored_on"] == "test" and {record.seed for record in run.records} == {0}
    assert run.config["options"]["fedavg"]["lr"] == fedavg["winner"]["lr"]
    assert "mine" in (folder / "out" / "table.tex").read_text()


def test_neither_the_test_labels_nor_a_kill_change_a_trial_or_a_winner(
    folder, tmp_path, monkeypatch, trials_alone
):
    write_rows(tmp_path, shift=1)
    out, flags = tmp_path / "out", ["--dataset", str(tmp_path / "rows.npz"), "--resume"]
    journal, add = out / "tuning" / "journal.log", tuner.Storage.add

    def die_in_the_second_batch(self, spec, trials, ranges):
        if spec == "fedavg":
            with journal.open("a") as file:
                file.write('{"op_code":4,"wor')
            raise KeyboardInterrupt
        add(self, spec, trials, ranges)

    with monkeypatch.context() as patch:
        patch.setattr(tuner.Storage, "add", die_in_the_second_batch)
        assert tune(folder, out, *flags) == 130
    assert len(pd.read_csv(out / "trials.csv")) == 4

    other = filelock.SoftFileLease(out / "tuning" / "algorithm-1.lease")  # another process's
    other.acquire()
    monkeypatch.setattr(tuner, "_wait", other.release)
    assert tune(folder, out, *flags) == 0 and not other.is_locked
    for name in ("trials.csv", "tuning.json"):
        assert (out / name).read_text() == (folder / "out" / name).read_text()


@pytest.mark.parametrize("stored_count", [2, 9])
def test_a_kill_inside_a_batch_resumes_to_the_same_trials(
    folder, tmp_path, trials_alone, stored_count
):
    out = shutil.copytree(folder / "out" / "tuning", tmp_path / "tuning").parent
    journal = out / "tuning" / "journal.log"
    lines = journal.read_text().splitlines(keepends=True)
    trial_indices = [index for index, line in enumerate(lines) if '"by_point"' in line]
    journal.write_text("".join(lines[: trial_indices[stored_count]]))
    assert tune(folder, out, "--resume") == 0
    assert (out / "trials.csv").read_text() == (folder / "out" / "trials.csv").read_text()


def test_a_finished_study_resumes_only_as_it_was(folder, found, tmp_path, trials_alone):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    tuned = ff.tune(folder / "study.toml", out, resume=True)
    assert tuned.winners == {spec: own["winner"] for spec, own in found["algorithms"].items()}
    with pytest.raises(ff.InputError, match="began with other rounds"):
        ff.tune(folder / "study.toml", out, resume=True, rounds=9)
    with pytest.raises(ff.InputError, match="Add --resume"):
        ff.tune(folder / "study.toml", out)


def test_choices_a_deadline_and_several_partitions_are_tuned_by_the_clock(tmp_path, trials_alone):
    write_rows(tmp_path)
    ranges = {"deadline": [0.2, 2], "lr": [], "local": ["none", "output"]}
    study = {
        **{"dataset": tmp_path / "rows.npz", "model": "linear", "clients": 4, "seconds": 3},
        **{"examples_per_client": 12, "partition": ["iid", "shards:2"]},
        "algorithm": "fedavg:timing=deadline",
        "tune": {"trials": 3, "stops": [], "ranges": ranges, "metric": "client_accuracy_mean"},
    }
    ff.tune(study, tmp_path / "out")
    (own,) = json.loads((tmp_path / "out" / "tuning.json").read_text())["algorithms"].values()
    assert len(own["scores"]) == 2 and own["score"] == np.mean(list(own["scores"].values())) > 0.4
    assert len(set(pd.read_csv(tmp_path / "out" / "trials.csv").local)) == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[tune]\ntrails = 3", "Did you mean trials"),
        ("[tune]\nlr = [0.1, 1]", "under [tune.ranges]"),
        ("lr = [0.1, 1]", "under [tune.ranges]"),
        ("[tune]\nseeds = [0]", "both tuned on and reported"),
        ("[tune]\nstops = [4, 10]", "shares of a run"),
        ("[tune]\nmetric = 'acuracy'", "Did you mean accuracy"),
        ("[tune]\nuntuned = ['fedvg']", "Did you mean fedavg"),
        ("[tune.ranges]\nlr = [1, 0.1]", "lower end first"),
        ("[tune.ranges]\nlr = 0.1", "must be a list"),
        ("[tune.ranges]\nmomentum = [0.5, 1]", "below 1"),
        ("[tune.ranges]\nmu = [0.1, 1]", "No algorithm has"),
        ("[tune.ranges]\nlocal = ['none', 'body']", "matches none"),
        ("algorithm = 'fedavg:lr=0.1'", "nothing to tune"),
        ("algorithm = 'dp-fedavg:noise=1'", "spends privacy"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(tmp_path, capsys, text, cause):
    (tmp_path / "study.toml").write_text(f"model = 'linear'\n{text}")
    assert tune(tmp_path, tmp_path / "out") == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_the_manuals_example_ends_in_a_latex_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, study, command = (blocks("docs/tuning.md", x)[0] for x in ("python", "toml", "sh"))
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "study.toml").write_text(study)
    smaller = "--model linear --rounds 2 --examples-per-client 20 --seeds 0 --devices 1"
    assert main([*command.split()[1:], *smaller.split()]) == 0
    trials = pd.read_csv("runs/study/trials.csv")
    assert len(trials) == 48 and trials.strength.count() == trials.mu.count() == 16
    table = (tmp_path / "runs/study/table.tex").read_text()
    assert all(name in table for name in ("Mine", "fedavg", "fedprox"))
