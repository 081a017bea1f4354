"""Each export, loaded by `transformers` and PEFT, against `predict` on raw inputs."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("peft")

import torch
import transformers
from peft import PeftModel
from PIL import Image
from scipy import special

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.data.encoding.target import TargetScale
from fedfusion_jax.integrations.huggingface import head
from tests.integrations.library_checkpoints import (
    get_auto_class,
    make_text_table,
    write_checkpoint,
)
from tests.models.tiny_checkpoints import write_llama

SENTIMENTS = ["positive", "negative", "neutral"]


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(flags="", dataset="table.csv"):
    common = "--model base --lora 2 --rounds 1 --local-epochs 1 --lr 0.05 --devices 1 --out run"
    assert main(f"run --dataset {dataset} --algorithm fedavg {common} {flags}".split()) == 0


def export(flags=""):
    return main(f"export run --out adapter {flags}".split())


def predict(source="run", flags="", dataset="table.csv"):
    assert main(f"predict {source} {dataset} --out out.csv --overwrite {flags}".split()) == 0
    return pd.read_csv("out.csv")


def run_peft(family, *inputs, task="classification"):
    """Return the logits by label name, with the calls that docs/pretrained.md shows."""
    config = transformers.AutoConfig.from_pretrained("adapter/base_config")
    base = get_auto_class(family, task).from_pretrained(
        "base", config=config, ignore_mismatched_sizes=True
    )
    model = PeftModel.from_pretrained(base, "adapter").eval()
    if family == "vit":
        batch = transformers.ViTImageProcessorPil.from_pretrained("adapter")(
            *inputs, return_tensors="pt"
        )
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
        batch = tokenizer(*map(list, inputs), padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**batch).logits.numpy()
    if task == "next-token":
        return logits[np.arange(len(logits)), batch["attention_mask"].sum(1) - 1]
    return pd.DataFrame(logits, columns=list(config.id2label.values()))


def assert_same_probabilities(logits, predictions):
    expected = predictions[logits.add_prefix("p_").columns]
    np.testing.assert_allclose(special.softmax(logits.to_numpy(float), 1), expected, atol=1e-4)


def test_truncated_pairs_keep_token_types_and_the_checkpoints_label_order():
    write_checkpoint(Path("base"), "bert", SENTIMENTS)
    table = make_text_table(["premise", "hypothesis"]).assign(label=SENTIMENTS * 16)
    table.loc[0, "premise"] = "red </s> cat <pad> dog"  # a separator inside the first text
    table.to_csv("table.csv", index=False)
    train("--sequence-length 14")
    assert export() == 0
    logits, expected = run_peft("bert", table.premise, table.hypothesis), predict()
    assert list(logits) == SENTIMENTS
    assert_same_probabilities(logits, expected)
    pd.testing.assert_frame_equal(predict("adapter"), expected, atol=1e-5)

    model = ff.load_model("run")
    pairs = list(zip(table.premise, table.hypothesis, strict=True))
    assert model.predict(pairs).tolist() == expected.prediction.tolist()
    with pytest.raises(ff.InputError, match="pairs of texts"):
        model.predict(["red cat"])
    config = json.loads(Path("base/config.json").read_text())
    Path("base/config.json").write_text(json.dumps(config | {"num_attention_heads": 4}))
    for source in ("run", "adapter"):
        with pytest.raises(ff.InputError, match=r"base/config\.json has changed"):
            ff.load_model(source)


@pytest.mark.parametrize("family", ["gpt2", "distilbert"])
def test_a_regression_is_exported_in_the_targets_units(family):
    write_checkpoint(Path("base"), family)
    table = make_text_table(["text"]).assign(label=np.linspace(50, 90, 48))
    table.to_csv("table.csv", index=False)
    train("--task regression")
    assert export() == 0
    expected = predict().prediction
    np.testing.assert_allclose(run_peft(family, table.text).label, expected, rtol=1e-4)
    np.testing.assert_allclose(predict("adapter").prediction, expected, rtol=1e-4)


def test_a_llama_regression_needs_the_standardised_flag(capsys):
    write_checkpoint(Path("base"), "llama")
    table = make_text_table(["text"]).assign(label=np.linspace(50, 90, 48))
    table.to_csv("table.csv", index=False)
    train("--task regression")
    assert export() == 2 and not Path("adapter").exists()
    assert "--standardised" in capsys.readouterr().err
    assert export("--standardised") == 0
    target = ff.load_model("run").encoding.target
    assert f"output * {list(target.scale)} + {list(target.mean)}" in capsys.readouterr().out
    actual = run_peft("llama", table.text).label * target.scale[0] + target.mean[0]
    np.testing.assert_allclose(actual, predict().prediction, rtol=1e-4)


def test_a_scale_that_no_parameter_can_represent_is_rejected():
    kernel = {("output", "kernel"): np.ones((4, 1), "f")}
    with pytest.raises(ff.InputError, match=r"no bias.*mean \(70\)"):
        head.fold_target_scale(kernel, TargetScale((70.0,), (10.0,)))
    with pytest.raises(ff.InputError, match="asinh"):
        head.fold_target_scale(kernel, TargetScale(squashed=True))
    (actual,) = head.fold_target_scale(kernel, TargetScale((0.0,), (10.0,))).values()
    np.testing.assert_array_equal(actual, np.full((4, 1), 10))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("NEGATIVE", "NEUTRAL", "POSITIVE"), ["POSITIVE", "NEGATIVE", "NEUTRAL"]),
        (("mixed", "negative", "positive"), ["positive", "negative", "mixed"]),
        (("negative", "positive"), ["positive", "negative"]),
        (("a", "b", "negative", "neutral"), ["a", "negative", "neutral", "b"]),
        (("0", "1", "2"), ["0", "1", "2"]),
    ],
)
def test_a_class_that_the_checkpoint_names_keeps_its_index(classes, expected):
    base = ff.load_pretrained(write_llama(Path("base"), id2label=dict(enumerate(SENTIMENTS))))
    assert [classes[index] for index in head.choose_output_order(base, classes)] == expected


def test_a_multilabel_export_with_another_label_count(capsys):
    write_checkpoint(Path("base"), "roberta", ["toxic", "spam"])
    table = make_text_table(["text"]).assign(label=["spam|toxic", "toxic", "ad|spam"] * 16)
    table.loc[0, "text"] = "red <pad> cat dog"  # RoBERTa's positions skip this token
    table.to_csv("table.csv", index=False)
    train("--task multilabel")
    assert export() == 0
    assert "id2label" in capsys.readouterr().err
    logits = run_peft("roberta", table.text)
    assert list(logits) == ["toxic", "spam", "ad"]
    expected = predict()[["p_toxic", "p_spam", "p_ad"]]
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("algorithm", "flags"),
    [
        ("fedfusion-auto", ""),
        ("fedper", "--client b"),
        # A random model's features are nearly constant. Less shrinkage gives logits near 1e5.
        ("fedavg:calibrate=head,shrinkage=1000", ""),
    ],
    ids=["target", "personal", "calibrated"],
)
def test_the_exported_model_is_the_one_that_predicts(algorithm, flags):
    write_checkpoint(Path("base"), "bert", SENTIMENTS)
    labels = SENTIMENTS * 8 + ["neutral", "neutral", "positive"] * 8
    table = make_text_table(["text"]).assign(label=labels)
    table.to_csv("table.csv", index=False)
    train(f"--algorithm {algorithm}")
    assert export(flags) == 0
    assert_same_probabilities(run_peft("bert", table.text), predict(flags=flags))


def test_a_language_models_export_has_the_checkpoints_token_ids():
    write_checkpoint(Path("base"), "gpt2", task="next-token")
    table = make_text_table(["prompt", "completion"])
    table.to_csv("table.csv", index=False)
    train("--task next-token")
    assert export() == 0
    logits = run_peft("gpt2", table.prompt + "\n", task="next-token")
    tokenizer = transformers.AutoTokenizer.from_pretrained("adapter")
    names = tokenizer.convert_ids_to_tokens(range(logits.shape[1]))
    assert_same_probabilities(pd.DataFrame(logits, columns=names), predict())


def test_an_image_classifiers_export():
    write_checkpoint(Path("base"), "vit", ["dog", "cat"])
    rng = np.random.default_rng(0)
    for index in range(20):
        (directory := Path("images", ["cat", "dog"][index % 2])).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(12, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    train("--clients 2", "images")
    assert export() == 0
    expected = predict(dataset="images")
    logits = run_peft("vit", [f"images/{file}" for file in expected.file])
    assert list(logits) == ["dog", "cat"]
    assert_same_probabilities(logits, expected)
