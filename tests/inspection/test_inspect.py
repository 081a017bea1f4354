"""`fedfusion inspect` on three made-up sites, of which one has opposite labels."""

import jax
import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine.references import References
from fedfusion_jax.inspection import sites
from fedfusion_jax.reporting import tables
from fedfusion_jax.reporting.comparison import list_series
from fedfusion_jax.reporting.conclusion import conclusion
from fedfusion_jax.runs.results import read_frame, read_run

SIZES = {"<b>big": 200, "odd": 100, "small": 100}


@pytest.fixture
def table(tmp_path):
    rng, site = np.random.default_rng(0), np.repeat(list(SIZES), list(SIZES.values()))
    frame = pd.DataFrame({"client": site, "a": rng.normal(size=400), "b": rng.normal(size=400)})
    frame["label"] = np.where((frame.a > 0) ^ (site == "odd"), "ill", "well")
    frame.loc[site == "small", "b"] += 3
    frame.loc[(site == "odd") & (frame.index % 2 == 0), "b"] = np.nan
    frame.to_csv(tmp_path / "sites.csv", index=False)
    return tmp_path / "sites.csv"


def test_each_site_gets_its_answer_over_folds(table, capsys):
    out = table.parent / "out"
    flags = "--model linear --folds 2 --seeds 0 --rounds 6 --lr 0.1 --devices 1"
    assert main(["inspect", "--dataset", str(table), "--out", str(out), *flags.split()]) == 0
    assert "odd. No: its accuracy is" in capsys.readouterr().out
    page = (out / "inspect.html").read_text("utf-8")
    assert "hurts 1" in page and "&lt;b&gt;big" in page and "<b>" not in page

    clients = pd.read_csv(out / "clients.csv", index_col="client")
    assert clients.test_examples.to_dict() == SIZES
    assert clients.component.min() == 0 and clients.worth_it["odd"] == "no"
    folds = read_frame(out / "run", "clients").query("algorithm == 'local'")
    hits = (folds.test_accuracy * folds.test_examples).groupby(folds.client).sum()
    np.testing.assert_allclose(clients.alone, hits / clients.test_examples, rtol=1e-5)
    assert (clients.gain_low < clients.federated - clients.alone).all()

    run = read_run(out / "run")
    assert "It differs from local by -" in conclusion(list_series([run]), 2)
    assert len(run.records[0].influence.overall) == 400
    assert "only the sampling of the test examples (with the folds'" in tables.closing_table(run)


def test_gaps_and_shift_are_those_of_the_table(table):
    dataset = ff.load(table)
    found = sites.features(dataset, ff.federate(dataset, "natural"))
    np.testing.assert_allclose(found.gaps, [0, 0.25, 0], atol=0.03)  # half of one of two columns
    assert found.most_gaps[1].startswith("b (") and not found.most_gaps[0]
    spread = np.sqrt(1 + 9 * (2 / 7) * (5 / 7))  # two in seven of the values are moved by 3
    assert found["shift"][2] == pytest.approx(3 / spread / np.sqrt(2), rel=0.1)
    assert found.most_shifted[2].startswith("b (+1.")


@pytest.mark.parametrize(
    ("task", "y", "y_test", "overall", "by_client"),
    [
        ("classification", [0, 1, 1, 0, 0], [0, 1, 1, 1], {"test_accuracy": 0.25}, [0.5, 0]),
        ("regression", [0, 1, 2, 6, 6], [1, 1, 3, 9], {"test_rmse": 11**0.5}, [0, 3]),
    ],
)
def test_guessing_knows_only_the_training_labels(task, y, y_test, overall, by_client):
    x, client = np.arange(9.0)[:, None], [0, 0, 0, 1, 1]
    given = {"client": client, "client_test": [0, 0, 1, 1], "task": task}
    dataset = ff.from_arrays(x[:5], y, x[5:], y_test, **given)
    found = References(dataset, jax.device_get(ff.federate(dataset, "natural")))
    assert {name: found.guessing[name] for name in overall} == pytest.approx(overall)
    assert found.by_client({})["guessing"] == pytest.approx(by_client)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--algorithm fedavg fedprox", "one federated --algorithm"),
        ("--folds 3 --validation 20", "folds cannot go with validation"),
        ("--out {}", "not an empty folder"),
    ],
)
def test_a_mistake_is_explained(table, capsys, flags, message):
    words = ["inspect", "--out", str(table.parent / "out"), *flags.format(table.parent).split()]
    assert main(words) == 2 and message in capsys.readouterr().err
