"""Runs on three sites' tables, one of them held out: their clients, models and warnings."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import client_models, guessing
from fedfusion_jax.results.records import Record, Scoring
from fedfusion_jax.runs.results import read_frame, read_run

SITES = {"east": 60, "north": 40, "west": 20}
NET = """
import os
from flax import linen as nn
from fedfusion_jax.errors import warn

class Net(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x, train):
        if "NET_IS_SILENT" not in os.environ:
            warn("Mind the net. Do this.")
        x = nn.BatchNorm(not train, momentum=0.5, name="norm")(nn.Dense(4)(x))
        return nn.Dense(self.classes)(nn.tanh(x))
"""
COMMON = "--holdout-clients west --devices 1 --batch-size 16 --rounds 5 --eval-every 2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    (root / "sites").mkdir()
    (root / "net.py").write_text(NET)
    for shift, (site, size) in enumerate(SITES.items()):
        a, b = rng.normal(size=(2, size))
        table = pd.DataFrame({"a": a + shift, "b": b, "label": 3 * a + 1})
        table.to_csv(root / "sites" / f"{site}.csv", index=False)
    return root


def run(root, name, flags):
    return main(f"run --dataset {root}/sites --out {root}/{name} {COMMON} {flags}".split())


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_saved_models_give_each_clients_row_and_warnings_outlive_a_resume(
    root, capsys, monkeypatch
):
    flags = f"--label-threshold 1 --model {root}/net.py:Net --clients-per-round 2 --lr 0.1"
    assert run(root, "own", f"{flags} --algorithm fedbn:calibrate=head") == 0
    folder, (output, errors) = root / "own", capsys.readouterr()
    assert errors.count("fedfusion: warning: Mind the net. Do this.\n") == 1
    assert "Note: calibrate=head discloses" in errors and "west (unseen)" in output
    assert summary(folder)["warnings"] == ["Mind the net. Do this."]

    data = ff.load(root / "sites", label_threshold=1, holdout_clients=["west"])
    clients = pd.read_csv(folder / "clients.csv")
    assert [*clients][:6] == [
        "algorithm",
        "seed",
        "client",
        "site",
        "rounds_trained",
        "test_examples",
    ]
    assert clients.client.tolist() == clients.site.tolist() == list(SITES)
    assert clients.unseen.tolist() == [0, 0, 1]
    chosen = read_frame(folder, "weights").query("weight > 0").client.value_counts()
    assert clients.rounds_trained.tolist() == [chosen["east"], chosen["north"], 0]

    def loss(rows, **client):
        with pytest.warns(ff.InputWarning, match="Mind the net"):
            logits = ff.load_model(folder, **client).logits(data.x_test[rows]).astype(float)
        return metrics.log_loss(
            data.y_test[rows], 1 / (1 + np.exp(-np.diff(logits)[:, 0])), labels=[0, 1]
        )

    own = [loss(data.client_test == at, client=site) for at, site in enumerate(SITES)]
    np.testing.assert_allclose(clients.test_loss, own, rtol=1e-3, atol=1e-5)
    assert [loss(data.client_test == at) for at in range(3)] != pytest.approx(own, rel=1e-2)
    reported = read_frame(folder).test_loss.iloc[-1]
    assert loss(data.client_test < 2) == pytest.approx(reported, rel=1e-3)
    with pytest.raises(ff.InputError, match="Did you mean north"):
        ff.load_model(folder, client="nort")

    with monkeypatch.context() as patch:
        patch.setenv("NET_IS_SILENT", "1")
        patch.setattr(client_models, "MAX_SHARD_BYTES", 10)
        assert main(["run", "--resume", "--devices", "1", "--out", str(folder)]) == 0
    assert capsys.readouterr().err.count("Mind the net") == 1
    assert summary(folder)["warnings"] == ["Mind the net. Do this."]
    assert len(list(folder.glob("models/*-clients*"))) == len(SITES)
    losses = [loss(data.client_test == at, client=site) for at, site in enumerate(SITES)]
    assert losses == own


def test_a_regression_is_scored_by_rmse_and_warns_if_it_learned_nothing(root, capsys):
    (root / "rates.toml").write_text("lr = [0.0, 0.02]\n")
    flags = f"--task regression --model linear --algorithm fedavg --validation 20 {root}/rates.toml"
    assert run(root, "values", flags) == 0
    output, errors = capsys.readouterr()
    assert "Validation RMSE" in output and "Lower is better" in output
    assert (
        errors.count("warning")
        == errors.count("lr=0.0: fedavg ends hardly better than guessing")
        == 1
    )
    idle, trained = root / "values" / "lr=0.0", root / "values" / "lr=0.02"
    assert (len(summary(idle)["warnings"]), summary(trained)["warnings"]) == (1, [])
    assert [summary(trained)[key] for key in ("metric", "scored_on")] == ["rmse", "validation"]

    data = ff.load(root / "sites", task="regression", holdout_clients=["west"]).validation_split(20)
    rmse = metrics.root_mean_squared_error(data.y_test, ff.load_model(trained).predict(data.x_test))
    assert read_run(trained).records[0].history["test_rmse"][-1] == pytest.approx(rmse, rel=1e-4)
    assert (
        read_frame(root / "values").groupby("lr")["round"].apply(list).tolist() == [[2, 4, 5]] * 2
    )

    stopped = shutil.copytree(trained, root / "stopped")  # while it was being extended
    config = stopped / "config.toml"
    config.write_text(config.read_text().replace("rounds = 5", "rounds = 9"))
    with pytest.warns(ff.InputWarning, match="model of round 5, not of round 9"):
        ff.load_model(stopped)


@pytest.mark.parametrize(
    ("task", "last", "own", "warned"),
    [
        ("classification", {"class_accuracy": [0.117] * 10}, None, True),
        ("classification", {"class_accuracy": [0.2] * 10}, None, False),
        ("classification", {"class_accuracy": [1, 0]}, None, True),  # always the commoner class
        ("classification", {"class_accuracy": [0.9, 0.4, np.nan]}, None, False),
        ("classification", {"class_accuracy": [0.02] * 1000}, None, False),
        ("classification", {"class_accuracy": [1, np.nan]}, None, False),  # nothing to guess
        ("classification", {"class_accuracy": [0.5, 0.5]}, [0.9, 0.8], False),
        ("multilabel", {"test_auc": 0.51}, None, True),
        ("multilabel", {"test_auc": 0.6}, None, False),
        ("next-token", {"test_perplexity": 4.5}, None, True),  # 4 tokens, equally frequent
        ("next-token", {"test_perplexity": 3.0}, None, False),
    ],
)
def test_what_counts_as_chance(task, last, own, warned):
    y = np.arange(360) % 5
    history = {name: np.array([value]) for name, value in last.items()}
    scoring = Scoring(models="both" if own else "global")
    record = Record("mine", 3, history, scoring=scoring, by_client={"test_accuracy": own})
    text = guessing.warning([record], ff.Dataset(y, y, y, y, (), task=task))
    assert (text or "").startswith("mine ends hardly better than guessing under seed 3:") == warned
