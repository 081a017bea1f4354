import json
import shutil

import pytest
from flax import linen as nn

import fedfusion_jax as ff
from experiments.study import __main__ as study
from fedfusion_jax.settings.building import algorithm_for
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.toml import read_settings
from fedfusion_jax.tuning.ranges import given_ranges
from fedfusion_jax.tuning.study import read_study


@pytest.mark.parametrize(
    "path", sorted(study.ROOT.glob("experiments/study/*.toml")), ids=lambda path: path.stem
)
def test_a_file_of_the_study_is_valid_and_names_its_command(path, monkeypatch):
    monkeypatch.chdir(study.ROOT)
    settings = read_settings(path)
    command = "tune" if "tune" in settings else "run"
    assert f"fedfusion {command} experiments/study/{path.name}" in path.read_text("utf-8")
    if command == "tune":
        given_ranges(own := read_study(settings))
        settings = own.settings
    config = next(iter(expand(settings).values()))
    assert config.dataset == "digits"  # the data's path is given on the command line
    for spec in config.algorithm:
        algorithm_for(config, spec, ff.adapt(nn.Dense(2)))


def test_the_best_rival_is_the_one_with_the_best_held_out_score(tmp_path):
    folder = shutil.copytree(study.ROOT / "tests/released/stateful", tmp_path / "small-more")
    tested = {
        k: x["mean"] for k, x in json.loads((folder / "summary.json").read_text())["scores"].items()
    }
    worst = min(tested, key=tested.get)
    held_out = {spec: {"score": 1 - score, "winner": {"lr": 0.1}} for spec, score in tested.items()}
    tuning = {"format_version": 3, "algorithms": held_out, "rivals": [*tested]}
    tuning |= {"trials": 2, "metric": "accuracy", "validation": 9, "seeds": [1000]}
    (folder / "tuning.json").write_text(json.dumps(tuning))
    results = study.collect(tmp_path).fillna("")
    assert study.table(results, "accuracy; small/*; best rival, absent").splitlines()[2:] == [
        f"| best rival | {100 * tested[worst]:.1f} |",
        "| absent | not run |",
    ]
    assert worst in study.table(results, "name; small/*; best rival")


def test_the_manuals_tables_are_those_of_the_committed_results():
    for page in study.PAGES:
        text = page.read_text("utf-8")
        assert study.filled(text, study.read_results()) == text, "run python -m experiments.study"
