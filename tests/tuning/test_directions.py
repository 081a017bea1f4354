"""Nothing is ranked by a user's metric unless its direction is declared."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.reporting import comparison
from fedfusion_jax.reporting.conclusion import lead_of
from fedfusion_jax.results.reader import read_runs
from fedfusion_jax.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
METRICS = """
import fedfusion_jax as ff

def error(outputs, y):
    return abs(outputs - y)

auc = error
wrapped = ff.Metric(error)
declared = ff.Metric(error, lower_is_better=True)
negated = ff.Metric(lambda outputs, y: -abs(outputs - y), lower_is_better=False)
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    directory = tmp_path_factory.mktemp("directions")
    x = np.random.default_rng(0).normal(size=(100, 2)).astype("f")
    np.savez(directory / "rows.npz", x=x, y=x @ [2, -1])
    (directory / "metrics.py").write_text(METRICS)
    names = "error", "auc", "wrapped", "declared", "negated"
    return {
        **{"dataset": str(directory / "rows.npz"), "task": "regression", "model": "linear"},
        **{"clients": 2, "rounds": 2, "algorithm": ["fedavg", "fedavg:lr=0.0001,label=slow"]},
        "metric": [f"{directory}/metrics.py:{name}" for name in names],
    }


def run_study(settings, output_directory, resume=False, **table):
    table = {"trials": 2, "stops": [], "untuned": ["slow"], **table}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedfusion_jax.reporting.report.write_report", lambda *_: None)
        return ff.tune(settings | {"tune": table}, output_directory, resume=resume)


@pytest.fixture(scope="module")
def study_directory(settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("minimized") / "study"
    run_study(settings, directory, metric="error", direction="minimize")
    return directory


def test_a_study_minimizes_a_metric_if_told_to(study_directory):
    scores = pd.read_csv(study_directory / "trials.csv").score
    outcome = json.loads((study_directory / "tuning.json").read_text())["algorithms"]["fedavg"]
    assert outcome["trial"] == scores.idxmin() != scores.idxmax()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"metric": "error"}, "error has no direction"),
        ({"metric": "wrapped"}, "wrapped has no direction"),
        ({"metric": "declared", "direction": "maximize"}, "lower is better"),
        ({"metric": "r2", "direction": "minimize"}, "higher is better"),
        ({"metric": "error", "direction": "down"}, "minimize or maximize"),
    ],
)
def test_a_study_without_one_direction_is_rejected(settings, tmp_path, table, message):
    with pytest.raises(ff.InputError, match=message):
        run_study(settings, tmp_path / "study", **table)
    assert not (tmp_path / "study").exists()


def test_a_study_that_an_earlier_release_maximized_resumes(settings, study_directory, tmp_path):
    directory = shutil.copytree(study_directory / "tuning", tmp_path / "tuning")
    protocol = json.loads((directory / "study.json").read_text())
    del protocol["[tune] direction"]
    (directory / "study.json").write_text(json.dumps(protocol))
    with pytest.raises(ff.InputError, match="opposite direction"):
        run_study(settings, tmp_path, True, metric="error")
    journal = directory / "journal.log"
    journal.write_text(journal.read_text().replace('"directions":[1]', '"directions":[2]'))
    with pytest.MonkeyPatch.context() as patch, pytest.warns(ff.InputWarning, match="maximized"):
        patch.setattr("fedfusion_jax.engine.runner.run", lambda *_: [])
        tuned = run_study(settings, tmp_path, True, metric="error")
    assert tuned.scores["fedavg"] == pytest.approx(pd.read_csv(tmp_path / "trials.csv").score.max())


@pytest.mark.parametrize(
    ("metric", "direction", "expected_label"),
    [
        ("error", "minimize", "fedavg"),
        ("error", "maximize", "slow"),
        ("declared", None, "fedavg"),
        ("negated", None, "fedavg"),
        ("r2", None, "fedavg"),
    ],
)
def test_a_report_ranks_in_the_declared_direction(
    study_directory, metric, direction, expected_label
):
    runs = comparison.ranked_by(read_runs(study_directory), metric, direction)
    assert lead_of(comparison.list_series(runs), 1).series.label == expected_label


@pytest.mark.parametrize("metric", ["error", "wrapped", "auc"])
def test_a_report_by_a_metric_without_a_direction_is_rejected(study_directory, metric, capsys):
    assert main(["report", str(study_directory), "--metric", metric]) == 2
    assert "Add --direction minimize or --direction maximize" in capsys.readouterr().err


def test_every_built_in_metric_has_a_direction_that_reports_know():
    metrics = [pair for task in TASKS.values() for pair in task.metrics.items()]
    assert all(metric.lower_is_better is not None for _, metric in metrics)
    maximized = {name for name, metric in metrics if not metric.lower_is_better}
    assert maximized == set(comparison._MAXIMIZED_METRICS)
