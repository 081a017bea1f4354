"""When a private run may treat its first model as public, and what earlier releases' runs claim."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.data.similarity import has_shared_examples
from fedfusion_jax.engine import runner
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.reporting.tables import closing_table
from fedfusion_jax.settings.grid import expand
from tests.engine.launching import rows

pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
FEATURES, OTHER_FEATURES, THIRD_FEATURES = np.random.default_rng(0).normal(size=(3, 400, 2))
PRIVATE = {"algorithm": "dp-fedavg:noise=2", "model": "linear", "rounds": 1}


def write_table(path, features, decimal_count=4):
    lines = (
        f"{a:.{decimal_count}f},{b:.{decimal_count}f},{int(a > 0)},c{index % 10}"
        for index, (a, b) in enumerate(features)
    )
    path.write_text("\n".join(["a,b,label,client", *lines]))
    return str(path)


def train_run(output_directory, resume=False, **settings):
    runner.run(PRIVATE | settings, runner.Execution(output_directory, resume, devices=1))
    return output_directory


def plan_mechanism(first_model, dataset, **settings):
    settings = PRIVATE | {"dataset": dataset, "init_from": str(first_model)} | settings
    (job,) = plan_jobs(load_points(expand(settings)))
    return job.get_mechanism()


@pytest.fixture(scope="module")
def open_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("open")
    dataset = write_table(directory / "data.csv", FEATURES)
    return train_run(directory / "run", dataset=dataset, algorithm="fedavg")


@pytest.mark.parametrize(
    ("features", "decimal_count", "is_private"),
    [
        pytest.param(OTHER_FEATURES, 4, True, id="other rows"),
        pytest.param(FEATURES, 4, False, id="copied"),
        pytest.param(FEATURES[::-1], 4, False, id="reordered"),
        pytest.param(FEATURES[100:160], 4, False, id="subset"),
        pytest.param(FEATURES, 2, False, id="rounded"),
        pytest.param(FEATURES, 12, False, id="more digits"),
        pytest.param(np.vstack([OTHER_FEATURES, FEATURES[:1]]), 4, False, id="one shared row"),
    ],
)
def test_an_open_model_is_public_only_for_other_examples(
    open_run, tmp_path, features, decimal_count, is_private
):
    dataset = write_table(tmp_path / "later.csv", features, decimal_count)
    assert plan_mechanism(open_run, dataset).is_private == is_private


@pytest.mark.parametrize("change", ["moved", "overwritten", "model copied"])
def test_an_open_model_whose_data_is_unknown_leaves_no_guarantee(open_run, tmp_path, change):
    first_model = Path(shutil.copytree(open_run, tmp_path / "first"))
    config = first_model / "config.toml"
    config.write_text(config.read_text().replace(str(open_run.parent), str(tmp_path)))
    if change != "moved":
        write_table(tmp_path / "data.csv", FEATURES if change == "model copied" else THIRD_FEATURES)
    if change == "model copied":
        first_model = shutil.copy(*first_model.glob("models/*"), tmp_path)
    with pytest.warns(ff.InputWarning, match="not private.*(moved or changed|not inside)"):
        mechanism = plan_mechanism(first_model, write_table(tmp_path / "b.csv", OTHER_FEATURES))
    assert not mechanism.is_private
    assert plan_mechanism(first_model, str(tmp_path / "b.csv"), init_data="public").is_private


def test_a_guarantee_survives_a_resume_but_not_a_return_to_the_open_data(open_run, tmp_path):
    first_model = Path(shutil.copytree(open_run, tmp_path / "first"))
    dataset = write_table(tmp_path / "other.csv", OTHER_FEATURES)
    settings = {"dataset": dataset, "init_from": str(first_model)}
    second = train_run(tmp_path / "second", **settings)
    (first_model / "summary.json").unlink()
    train_run(second, resume=True, rounds=2, **settings)
    assert ff.load_model(second).privacy["private"]
    assert plan_mechanism(second, dataset).is_private
    assert not plan_mechanism(second, str(open_run.parent / "data.csv")).is_private


def test_an_open_model_does_not_hide_the_model_that_it_began_from(open_run, tmp_path):
    dataset = write_table(tmp_path / "other.csv", OTHER_FEATURES)
    settings = {"dataset": dataset, "init_from": str(open_run), "algorithm": "fedavg"}
    second = train_run(tmp_path / "second", **settings)
    assert not plan_mechanism(second, str(open_run.parent / "data.csv")).is_private


def test_perturbed_images_are_recognised_and_other_images_are_not():
    digits, rng = ff.load("digits"), np.random.default_rng(0)
    first = ff.from_arrays(digits.x[:700], digits.y[:700])
    perturbed = digits.x[:100] + rng.normal(0, 0.02, digits.x[:100].shape)
    assert has_shared_examples(first, ff.from_arrays(perturbed, digits.y[:100]))
    assert not has_shared_examples(first, ff.from_arrays(digits.x[700:], digits.y[700:]))


def test_a_run_with_truncated_noise_resumes_and_claims_no_privacy(tmp_path):
    """Commit 08d4820 wrote the directory and marked it as private. Never regenerate it."""
    run = Path(shutil.copytree(Path(__file__).parent / "private_format_3", tmp_path / "run"))
    assert [row["private"] for row in rows(run / "rounds.csv")] == ["1", "1"]
    assert "(not private)" in closing_table(run) and not ff.load_model(run).privacy["private"]
    assert not plan_mechanism(run, "digits", init_data="public").is_private
    for round_count in (2, 3):
        flags = f"run --resume --devices 1 --rounds {round_count} --out".split()
        assert main([*flags, str(run)]) == 0
        assert [row["private"] for row in rows(run / "rounds.csv")] == ["0"] * round_count
        assert ff.load_model(run).header["privacy"]["private"] is False
        assert "Covered by ε:\n  none" in (run / "PRIVACY.txt").read_text()
    assert "truncated at 5.42" in str(json.loads((run / "summary.json").read_text())["warnings"])
