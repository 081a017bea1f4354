import dataclasses

import numpy as np
import pytest
from hypothesis import given, strategies as st

from fedfusion_jax import InputError
from fedfusion_jax.settings.building import build_schedule
from fedfusion_jax.settings.config import Config
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.toml import read_settings, to_toml


def test_lists_make_a_grid_with_safe_distinct_names():
    grid = expand({"lr": [0.1, 1], "dataset": ["a/x.csv", "b/x.csv"], "seeds": [1, 2]})
    assert list(grid) == [f"dataset=x.csv_lr={lr}{mark}" for mark in ("", "+") for lr in (0.1, 1.0)]
    assert grid["dataset=x.csv_lr=1.0+"] == Config(dataset="b/x.csv", lr=1.0, seeds=(1, 2))


@given(label=st.text(st.characters(codec="utf-8"), min_size=1), lr=st.floats(0, 1e9))
def test_settings_survive_being_written(tmp_path_factory, label, lr):
    path = tmp_path_factory.getbasetemp() / "settings.toml"
    config = Config(label_column=label, lr=lr, ignore_columns=(label,), clients=3)
    path.write_bytes(to_toml(dataclasses.asdict(config)).encode())
    assert expand(read_settings(path)) == {"": config}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_editors_save_them_and_paths_beside_them(tmp_path, encoding):
    (tmp_path / "d.csv").touch()
    text = 'Batch-Size = 8\r\nalgorithm = "krum"\r\ndataset = "d.csv"\r\n'
    (tmp_path / "a.toml").write_bytes(text.encode(encoding))
    expected = Config(batch_size=8, algorithm=("krum",), dataset=str(tmp_path / "d.csv"))
    assert expand(read_settings(tmp_path / "a.toml")) == {"": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        ("round = 3", "Did you mean rounds"),
        ("rounds = 2.5", "whole number"),
        ("rounds = true", "whole number"),
        ('lr = "0.1"', "must be a number"),
        ("lr = nan", "must be a number"),
        ("momentum = 1", "below 1"),
        ("seeds = [1, 1]", "twice"),
        ("seeds = []", "empty list"),
        ("lr = 0,1", "line 1"),
        (r'dataset = "C:\data"', "C:.*single quotes"),
        ("seeds = [1,", r"The line is .seeds = \[1,"),
        ("format_version = 99", "Upgrade"),
        (f"rounds = {list(range(1, 1002))}", "limit is 1000"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_settings_are_named(tmp_path, text, message):
    (tmp_path / "a.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        expand(read_settings(tmp_path / "a.toml"))


@pytest.mark.parametrize(
    ("spec", "factors"),
    [("cosine:2", [1, 0.5, 0]), ("exponential:0.5", [1, 0.5, 0.25]), ("step:2,0.1", [1, 1, 0.1])],
)
def test_schedules(spec, factors):
    np.testing.assert_allclose([build_schedule(spec)(r) for r in range(3)], factors, atol=1e-6)
