"""How `fedfusion fuse` matches example counts and classes to its files."""

from pathlib import Path

import numpy as np
import pytest

from fedfusion_jax import InputError
from fedfusion_jax.cli import main
from fedfusion_jax.cli.example_counts import parse_example_counts
from fedfusion_jax.engine import tensors


def parse(files, values):
    return parse_example_counts(values.split(), list(map(Path, files.split())))


@pytest.mark.parametrize(
    ("files", "values", "expected"),
    [
        ("s1.npz s10.npz s2.npz", "s1=1 s2.npz=2 ./s10.npz=10", [1, 10, 2]),
        ("site=a/m.npz site=b/m.npz", "site=b/m.npz=2 site=a/m.npz=1", [1, 2]),
        ("s1.npz s2.npz s10.npz", "1 2 10", [1, 2, 10]),
        ("c.npz a.npz b.npz", "3 1 2", [3, 1, 2]),
        ("s1.npz s10.npz s2.npz", "5 5 5", [5, 5, 5]),
    ],
)
def test_each_file_gets_its_count(files, values, expected):
    assert parse(files, values) == expected


@pytest.mark.parametrize(
    ("files", "values", "cause"),
    [
        ("s1.npz s10.npz s2.npz", "1 2 10", "wildcard's order"),
        ("s10.npz s1.npz s2.npz", "1 2 10", "wildcard's order"),
        ("Zurich.npz bern.npz", "1 2", "wildcard's order"),
        ("a/m.npz b/m.npz", "m=1 b/m.npz=2", "matches 2"),
        ("a.npz b.npz", "a=1", r"no count for b\.npz"),
        ("a.npz b.npz", "a=1 a.npz=2", "two counts"),
        ("a.npz b.npz", "a=1 2", "names no file"),
        ("a.npz b.npz", "1 many", "whole numbers"),
    ],
)
def test_ambiguous_counts_are_rejected(files, values, cause):
    with pytest.raises(InputError, match=cause):
        parse(files, values)


def test_models_with_different_classes_are_not_fused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, classes in {"a": ["cat", "dog"], "b": ["dog", "fox"]}.items():
        tensors.write(Path(f"{name}.safetensors"), {"w": np.ones(2)}, {"class_names": classes})
    assert main(["fuse", "a.safetensors", "b.safetensors", "--out", "out.npz"]) == 2
    assert "['cat', 'dog'], but those of b.safetensors" in capsys.readouterr().err
