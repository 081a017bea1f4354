"""Runs that fine-tune a checkpoint, and checkpoints that cannot be used."""

import contextlib
import json
import shutil
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import optax
import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.integrations.huggingface import hub
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.settings.building import build_optimizer
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.toml import read_settings, to_toml
from tests.models.tiny_checkpoints import TEXTS, llama_tensors, write_llama, write_table
from tests.support import KEY, assert_close

RUN = "run --dataset table.csv --text-column prompt --label-column response --model llama --lora 2"
RUN += " --algorithm fedex-lora --seeds 0 1 --clients 2 --batch-size 8 --lr 0.03 --devices 1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    with contextlib.chdir(folder := tmp_path_factory.mktemp("fine-tuning")):
        write_llama(folder / "llama")
        write_table(folder / "table.csv")
        assert main(f"{RUN} --rounds 8 --out run".split()) == 0
    return folder


@pytest.fixture
def here(finished, monkeypatch):
    monkeypatch.chdir(finished)


def test_a_run_learns_and_its_files_hold_no_frozen_array(here):
    assert min(record.history["test_accuracy"][-1] for record in read_run("run").records) > 0.9
    (checkpoint,) = Path("run/checkpoints").glob("*/*.safetensors")
    for file in (checkpoint, *Path("run/models").iterdir()):
        names = " ".join(load_file(file))
        assert "lora_a" in names and "embedding" not in names and "scale" not in names
    table = ff.load_model("run").variables["params"]["tokens"]["embedding"]
    np.testing.assert_array_equal(table[:-1], llama_tensors()["model.embed_tokens.weight"])


def test_the_run_and_its_adapter_predict_what_was_tested(here, tmp_path):
    assert main(["export", "run", "--seed", "1", "--out", str(tmp_path / "adapter")]) == 0
    assert main(["predict", str(tmp_path / "adapter"), "table.csv", "--out", "found.csv"]) == 0
    model = ff.load_model("run", seed=1)
    expected = jax.nn.softmax(model.logits("table.csv"))
    assert_close(pd.read_csv("found.csv").filter(like="p_").to_numpy(), expected)
    data = ff.load(
        "table.csv", text_column="prompt", label_column="response", encoding=model.encoding
    )
    loss = optax.softmax_cross_entropy_with_integer_labels(model.logits(data.x_test), data.y_test)
    assert_close(loss.mean(), read_run("run").record("fedex-lora", 1).history["test_loss"][-1])


def test_a_later_run_starts_from_the_model(here):
    settings = read_settings(Path("run/config.toml")) | {"init_from": "run", "sequence_length": 9}
    (point,) = load_points(expand(settings))
    assert point.dataset.x.shape[1] == 9
    trained = ff.load_model("run").variables
    assert_close(point.start, trained, 0)
    with pytest.warns(ff.InputWarning, match="output layer of run does not suit"):
        (point,) = load_points(expand(settings | {"task": "next-token"}))
    assert_close(point.start["params"]["block0"], trained["params"]["block0"], 0)
    assert "output" not in point.start["params"]


def test_other_weights_are_noticed_and_the_same_ones_resume(here, capsys):
    weights = Path("llama/model.safetensors")
    save_file(llama_tensors(seed=1), weights)
    try:
        with pytest.raises(ff.InputError, match="not those that the model was trained on"):
            ff.load_model("run")
        assert main(["run", "--resume", "--out", "run", "--devices", "1"]) == 2
        assert "not the one that the run began with" in capsys.readouterr().err
    finally:
        save_file(llama_tensors(), weights)
    shutil.copytree("run", "longer")
    assert main(["run", "--resume", "--out", "longer", "--rounds", "9", "--devices", "1"]) == 0
    losses = read_run("longer").records[0].history["train_loss"]
    assert len(losses) == 9 and losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("task", "labels", "shape"),
    [("multilabel", [[0, 1], [1, 1], [1, 0]], (2,)), ("regression", [0.5, 1.5, 4], (1,))],
)
def test_padding_at_either_end_changes_no_output(task, labels, shape, here):
    base = ff.load_pretrained("llama")
    data = ff.from_arrays(
        TEXTS, labels, ["dog is"], labels[:1], task=task, preprocessor=base.preprocessor
    )
    module, variables = base.network(data)
    rows = np.concatenate([np.roll(data.x_test, shift, 1) for shift in (0, 4)])
    alone = jax.jit(module.apply)(variables, data.x_test[:, :3])
    assert alone.shape[1:] == shape and rows[1, 0] == 0
    assert_close(jax.jit(module.apply)(variables, rows), np.tile(alone, (2, 1)))
    federation, algorithm = ff.federate(data, "iid", 1), ff.fedavg(module, optax.adamw(1e-3))
    jax.eval_shape(lambda: ff.init(KEY, algorithm, federation, variables))  # which checks the loss


def test_a_checkpoints_head_is_kept_and_its_classes_are_found_by_name(tmp_path):
    write_llama(tmp_path, id2label={"0": "YES", "1": "NO"})
    head = np.arange(16, dtype="f").reshape(2, 8)
    save_file(llama_tensors() | {"score.weight": head}, tmp_path / "model.safetensors")
    base = ff.load_pretrained(tmp_path)
    data = ff.from_arrays(TEXTS * 2, ["no", "yes"] * 3, preprocessor=base.preprocessor)
    assert_close(base.network(data)[1]["params"]["output"]["kernel"], head[::-1].T, 0)


def test_each_point_of_a_sweep_has_its_own_defaults_also_when_resumed(tmp_path):
    settings = {"model": ["mlp", "hf://owner/name"]}
    (tmp_path / "config.toml").write_text(to_toml(settings))
    for given in (settings, read_settings(tmp_path / "config.toml")):
        found = [(config.optimizer, config.lr) for config in expand(given).values()]
        assert found == [("sgd", 0.01), ("adamw", 5e-5)]
    assert expand({"model": "hf://owner/name", "lora": 4})[""].lr == 1e-3


def test_adamw_decays_the_weights_and_not_the_gradient():
    optimizer = build_optimizer("adamw", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.5})
    step, _ = optimizer.update(np.float32(-3), optimizer.init(np.float32(4)), np.float32(4))
    assert_close(step, 0.1 - 0.1 * 0.5 * 4)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def in_shards(folder, *files):
    (folder / "model.safetensors").rename(folder / "model-1-of-2.safetensors")
    index = {"weight_map": dict(enumerate(["model-1-of-2.safetensors", *files]))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("damage", "settings", "cause"),
    [
        (lambda f: write_llama(f, model_type="t5"), {}, "model_type is t5. Choose one of bert"),
        (lambda f: write_llama(f, rope_scaling={"type": "yarn"}), {}, "rope_type is 'yarn'"),
        (lambda f: write_llama(f, quantization_config={"bits": 4}), {}, "quantization_config"),
        (lambda f: write_llama(f, hidden_size=None), {}, "incomplete or damaged.*hidden_size"),
        (lambda f: write_llama(f, vocab_size="N/A"), {}, "damaged.*vocabulary is 'N/A'"),
        (lambda f: write_llama(f, num_hidden_layers=2), {}, r"layers\.1\..* is missing"),
        (lambda f: write_llama(f, intermediate_size=9), {}, "has another shape"),
        (lambda f: write_llama(f, vocab_size=9), {}, "14 tokens, and the model only 9"),
        (lambda f: cut(f / "model.safetensors"), {}, "safetensors is truncated"),
        (lambda f: cut(f / "config.json"), {}, "config.json is truncated"),
        (lambda f: cut(f / "tokenizer.json"), {}, "tokenizer.json is truncated"),
        (lambda f: (f / "tokenizer.json").unlink(), {}, "has no tokenizer.json"),
        (lambda f: in_shards(f, "model-2-of-2.safetensors"), {}, "Cannot read .*2-of-2"),
        (lambda f: in_shards(f, "../other.safetensors"), {}, "does not list files beside it"),
        (as_pickle, {}, "is a pickle, and is never read"),
        (shutil.rmtree, {}, "not a folder with a config.json"),
        (id, {"norm": "group"}, "Leave out --norm"),
        (id, {"dataset": "digits", "task": "classification"}, "needs text"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_cause(damage, settings, cause, here, tmp_path):
    damage(write_llama(tmp_path))
    usual = {"dataset": "table.csv", "task": "next-token", "algorithm": "fedavg"}
    with pytest.raises(ff.InputError, match=cause):
        plan_jobs(load_points(expand(usual | {"model": str(tmp_path)} | settings)))


def test_the_hub_is_asked_for_the_revision_and_a_run_keeps_the_commit(tmp_path, monkeypatch):
    folder, asked = write_llama(tmp_path / ("c0ffee" * 6 + "0123")), []

    def download(repository, name="", *, revision, **options):
        asked.append((repository, revision))
        if repository == "owner/cut" and not name:
            raise RuntimeError("peer closed connection without sending complete message body")
        return folder / name

    for function in ("hf_hub_download", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, function, download)
    assert ff.load_pretrained("hf://owner/whole@v2").source == f"hf://owner/whole@{folder.name}"
    assert asked == [("owner/whole", "v2"), ("owner/whole", folder.name)]
    with pytest.raises(ff.InputError, match=r"Cannot download .*owner/cut.*peer closed"):
        ff.load_pretrained("hf://owner/cut")
    assert hub.Address.of("hf://a/b@refs/pr/3/c/d.npz") == ("a/b", "refs/pr/3", "c/d.npz")


def test_the_built_in_transformer_classifies_whatever_the_padding():
    module, rows = ff.models.Transformer(9, classes=3), np.array([[4, 5, 6, 0, 0], [0, 0, 4, 5, 6]])
    logits = jax.jit(lambda x: module.init_with_output(KEY, x)[0])(rows)
    assert logits.shape == (2, 3)
    assert_close(logits[0], logits[1])
