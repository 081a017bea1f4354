"""Starting from a trained model, and training only a part of it."""

import re
import runpy
import shlex
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from tests.models import timm_case
from tests.support import KEY, Tiny, assert_close, blobs

ROOT = Path(__file__).parents[2]
DATA = blobs([8, 8])
FEDAVG = ff.fedavg(Tiny(), optax.sgd(0.1))
START = ff.init(jax.random.key(1), FEDAVG, DATA).variables
FLAT = jax.device_get(flatten_dict(START, sep="/"))


def started(tensors, folder):
    save_file(tensors, folder / "start.safetensors")
    return ff.init(KEY, FEDAVG, DATA, ff.read_variables(folder / "start.safetensors")).variables


def test_the_resnets_logits_are_timms():
    pytest.importorskip("huggingface_hub")
    variables = ff.read_variables(f"hf://timm/{timm_case.MODEL}")
    module = ff.models.ImageNetResNet18(1000)
    logits = jax.jit(module.apply)(variables, timm_case.images())
    np.testing.assert_allclose(logits, np.load(timm_case.LOGITS), atol=1e-4, rtol=0)
    shapes = jax.eval_shape(module.init, KEY, timm_case.images())
    assert flatten_dict(shapes).keys() == flatten_dict(variables).keys()


@pytest.mark.parametrize(("separator", "dtype"), [("/", "float32"), (".", "float64")])
def test_a_file_gives_the_first_model(separator, dtype, tmp_path):
    tensors = {name.replace("/", separator): x.astype(dtype) for name, x in FLAT.items()}
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a, b, strict=True),
        started(tensors, tmp_path),
        START,
    )


def test_an_output_layer_of_another_width_starts_fresh(tmp_path):
    wide = {"params/output/kernel": np.ones((5, 9), "f"), "params/output/bias": np.ones(9, "f")}
    with pytest.warns(ff.InputWarning, match="output starts fresh"):
        params = started(FLAT | wide, tmp_path)["params"]
    assert_close(params["output"], ff.init(KEY, FEDAVG, DATA).variables["params"]["output"])
    assert_close(params["Dense_0"], START["params"]["Dense_0"])


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({k: v for k, v in FLAT.items() if "mean" not in k}, "lacks batch_stats/odd/mean"),
        (FLAT | {"params/more": np.ones(1)}, "has the extra params/more"),
        (FLAT | {"params/odd/bias": np.ones(1)}, r"odd/bias has shape \(1,\)"),
        (FLAT | {"params/odd/bias": np.full(5, np.nan)}, "odd/bias' holds NaN"),
        (FLAT | {"params/odd": np.ones(1)}, "inside another array"),
        ({"0.weight": np.ones((5, 4))}, "PyTorch's names"),
    ],
)
def test_a_first_model_that_does_not_fit_is_refused(tensors, message, tmp_path):
    with pytest.raises(ff.InputError, match=message):
        started(tensors, tmp_path)


def test_a_run_folder_gives_its_lowest_seed_or_asks_for_a_file(tmp_path):
    for source, message in ((tmp_path, "no trained model"), (tmp_path / "x", "no first model")):
        with pytest.raises(ff.InputError, match=message):
            ff.read_variables(source)
    (folder := tmp_path / "models").mkdir()
    for number, name in enumerate(["seed10", "seed2", "seed2-clients"]):
        save_file({"params/w": np.array([number])}, folder / f"fedavg-{name}.safetensors")
    assert ff.read_variables(tmp_path)["params"]["w"] == 1
    (folder / "krum-seed2.safetensors").touch()
    with pytest.raises(ff.InputError, match=r"several algorithms.*fedavg-seed2"):
        ff.read_variables(tmp_path)


def test_a_runs_model_says_when_the_new_data_means_something_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, header in {"a": "age,weight", "b": "weight,age"}.items():
        rows = (f"{i},{i % 3},{name}{i % 2}" for i in range(10))
        Path(f"{name}.csv").write_text("\n".join([f"{header},label", *rows]))
    run = "run --dataset a.csv --clients 2 --model linear --algorithm local --rounds 1 --out run"
    assert main([*run.split(), "--devices", "1"]) == 0

    def warnings(name):
        with pytest.warns(ff.InputWarning) as heard:
            ff.read_variables("run/models", ff.load(name))
        return [str(warning.message) for warning in heard]

    (untrained,) = warnings("a.csv")
    assert "may not have trained at all" in untrained
    _, inputs, outputs = warnings("b.csv")
    assert "input 0 was 'age', and is 'weight' here" in inputs
    assert "output 0 was 'a0', and is 'b0' here" in outputs


def test_the_page_runs_and_a_changed_first_model_is_noticed(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shell, python = re.findall(
        r"```\w+\n(.*?)```", (ROOT / "docs/pretrained.md").read_text("utf-8"), re.S
    )
    commands = [shlex.split(line)[1:] for line in shell.replace("\\\n", "").splitlines()]
    commands = [[*command, "--devices", "1", "--weight-decay", "0.01"] for command in commands]
    assert [main(command) for command in commands] == [0, 0]
    exec(python, names := {})
    first = flatten_dict(ff.load_model("runs/first").variables, sep="/")
    assert_close(flatten_dict(names["state"].variables, sep="/"), first, 0)

    (file,) = Path("runs/first/models").iterdir()
    save_file(first | {"params/output/bias": np.ones(10, "f")}, file)
    assert main([*commands[1], "--resume"]) == 2
    assert "not the one that the run began with" in capsys.readouterr().err
    file.unlink()
    second = flatten_dict(ff.load_model("runs/second").variables, sep="/")
    moved = {name for name in first if not np.array_equal(first[name], second[name])}
    assert moved == {"params/output/bias", "params/output/kernel"}


def test_frozen_arrays_are_stored_once():
    algorithm = ff.scaffold(Tiny(), optax.sgd(0.1), trainable="output", smoothing=0.5)
    state = jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(state)]
    assert sum("Dense_0" in name for name in names) == 1
    assert sum("'output'" in name for name in names) > 2


def test_in_the_example_only_lora_adapters_train():
    names = runpy.run_path(str(ROOT / "examples" / "lora.py"))
    pretrained, last = (flatten_dict(names[name].variables) for name in ("pretrained", "last"))
    assert set(names["last"].anatomy.fixed) == pretrained.keys()
    assert {path[-1] for path in last.keys() - pretrained.keys()} == {"lora_a", "lora_b"}
    for path, array in pretrained.items():
        np.testing.assert_array_equal(last[path], array)
    assert names["before"] < 0.6 < 0.8 < names["history"].test_accuracy[-1]
