"""Run directories that commit 08d4820 wrote, with `generate_format_3.py`. Never regenerate them.

For each run, `format_3/expected/` has that release's predictions, and its metrics.csv after
resuming from round 2 to round 4.
"""

import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.runs.results import read_run

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
FIXTURES = Path(__file__).parent / "format_3"
RUNS = ["plain", "private", "asynchronous", "tuned", "table", "regression", "lora"]
REPORTED_IN_CI = ["private", "tuned", "regression"]
LOSS_COLUMNS = ["test_loss", "train_loss"]  # unlike accuracies, these are continuous in the weights
FIRST_CHANGED_ROUNDS = {
    # The noise that a secret yields is no part of the format. Round 3 trains before any is added.
    "dp-fedavg:clip=0.5,noise=1": {"test_loss": 3, "train_loss": 4},
    # Its screening and its target have changed. Round 3 trains before either is applied.
    "fedfusion-auto": {"test_loss": 3, "train_loss": 4},
}
"""By algorithm and column, the first resumed round that may differ from the release's."""


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "format_3"))
    monkeypatch.setattr("fedfusion_jax.reporting.plots.save_plots", lambda *_: None)


def read_expected(name):
    return json.loads(Path(f"expected/{name}.json").read_text())


def assert_same_predictions(actual_file, name):
    expected = pd.read_csv(f"expected/{name}-predictions.csv")
    actual = pd.read_csv(actual_file)[expected.columns]
    pd.testing.assert_frame_equal(actual, expected, check_exact=False, rtol=1e-4, atol=1.1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_loads_and_predicts(name):
    expected = read_expected(name)
    for algorithm, logits in expected["logits"].items():
        model = ff.load_model(name, algorithm, client=expected["client"])
        actual = model.logits(expected["input_file"]).ravel()
        np.testing.assert_allclose(actual, logits, rtol=1e-4, atol=1e-5, err_msg=algorithm)
    command = f"predict {name} {expected['input_file']} {expected['flags']} --out predictions.csv"
    assert main(shlex.split(command)) == 0
    assert_same_predictions("predictions.csv", name)


def test_the_released_adapter_and_a_new_export_predict_as_their_run_does():
    assert main(["export", "lora", "--out", "exported"]) == 0
    for directory in ("adapter", "exported"):
        assert main(["predict", directory, "new_sentences.csv", "--out", f"{directory}.csv"]) == 0
        assert_same_predictions(f"{directory}.csv", "lora")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in REPORTED_IN_CI else pytest.mark.thorough)
        for name in RUNS
    ],
)
def test_a_run_reports_its_released_scores(name):
    assert main(["report", name]) == 0
    summary, table = read_run(name).summary, Path(name, "table.tex").read_text()
    for scores in summary["scores"].values():
        mean = scores["mean"]
        assert (f"{100 * mean:.1f}" if summary["metric"] == "accuracy" else f"{mean:.3g}") in table


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_to_the_released_metrics(name):
    before = pd.read_csv(f"{name}/metrics.csv")
    assert main(["run", "--resume", "--rounds", "4", "--devices", "1", "--out", name]) == 0
    expected = pd.read_csv(f"expected/{name}-resumed.csv")
    actual = pd.read_csv(f"{name}/metrics.csv")[expected.columns]
    pd.testing.assert_frame_equal(actual[actual["round"] <= 2].reset_index(drop=True), before)
    pd.testing.assert_frame_equal(actual[["algorithm", "round"]], expected[["algorithm", "round"]])
    assert np.isfinite(actual[LOSS_COLUMNS]).all(axis=None)
    for algorithm, rows in expected.groupby("algorithm"):
        for column in LOSS_COLUMNS:
            end_round = FIRST_CHANGED_ROUNDS.get(algorithm, {}).get(column, 5)
            losses = rows[column][rows["round"] < end_round]
            np.testing.assert_allclose(
                actual[column][losses.index], losses, rtol=5e-4, err_msg=f"{algorithm}: {column}"
            )
    if column := {"private": "epsilon", "asynchronous": "seconds"}.get(name):
        expected_values = pd.read_csv(f"expected/{name}-rounds.csv")[column]
        actual_values = pd.read_csv(f"{name}/rounds.csv")[column]
        np.testing.assert_allclose(actual_values, expected_values, rtol=5e-4)


def test_a_study_resumes_with_its_trials_and_winners():
    trials = pd.read_csv("tuned/trials.csv")
    options = read_run("tuned").config["options"]
    assert main(shlex.split("tune study.toml --rounds 2 --devices 1 --resume --out tuned")) == 0
    pd.testing.assert_frame_equal(pd.read_csv("tuned/trials.csv")[trials.columns], trials)
    assert options["fedprox"].items() <= read_run("tuned").config["options"]["fedprox"].items()
