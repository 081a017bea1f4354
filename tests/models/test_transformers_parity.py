"""Every family against the `transformers` library, and its exported adapter against PEFT."""

import json

import jax
import numpy as np
import pytest
from flax import traverse_util
from PIL import Image
from safetensors.numpy import save_file

import fedfusion_jax as ff
from fedfusion_jax.integrations.huggingface.peft import CONFIG, WEIGHTS, from_peft, to_peft
from tests.models.tiny_checkpoints import TEXTS, WORDS, write_tokenizer

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
USUAL = SIZES | {"intermediate_size": 24, "vocab_size": len(WORDS), "pad_token_id": 1}
ROPE = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
ENDS = {"bos_token_id": 0, "eos_token_id": 2}
CASES = {
    "BertForMaskedLM": (USUAL, "classification"),  # which has no pooler
    "BertModel": (USUAL, "classification"),
    "DistilBertForSequenceClassification": (
        SIZES | {"hidden_dim": 24, "vocab_size": len(WORDS), "pad_token_id": 1, "num_labels": 3},
        "classification",
    ),
    "RobertaForMaskedLM": (USUAL, "classification"),
    "GPT2LMHeadModel": (USUAL | ENDS, "next-token"),
    "GPT2Model": (USUAL | ENDS, "classification"),
    "LlamaForCausalLM": (
        USUAL | {"num_key_value_heads": 2, "head_dim": 8, "rope_parameters": ROPE},
        "next-token",
    ),
    "ViTForImageClassification": (USUAL | {"image_size": 8, "patch_size": 4}, "classification"),
}


@pytest.fixture(scope="module")
def check():
    pytest.importorskip("peft")
    return pytest.importorskip("scripts.check_transformers")


@pytest.fixture(scope="module", params=CASES)
def case(request, check, tmp_path_factory):
    """A folder that the library wrote in shards, its task, and examples of several sizes."""
    (settings, task), folder = CASES[request.param], tmp_path_factory.mktemp("checkpoint")
    kind = getattr(check.transformers, request.param)
    model = kind(kind.config_class(**settings))
    check.torch.manual_seed(0)
    for weights in model.parameters():  # as biases and scales would otherwise be 0 and 1
        weights.data += 0.2 * check.torch.randn_like(weights)
    model.save_pretrained(folder, max_shard_size="8KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    if "ViT" not in request.param:
        write_tokenizer(folder, "<s> $A" if task == "next-token" else "<s> $A </s>")
        return folder, task, TEXTS
    options = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3, 0.2, 0.1], "resample": 3}
    check.transformers.ViTImageProcessorPil(size=8, **options).save_pretrained(folder)
    rng, files = np.random.default_rng(0), [folder / "colour.png", folder / "grey.png"]
    for file, shape in zip(files, [(20, 13, 3), (5, 6)], strict=True):
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(file)
    return folder, task, files


def test_the_outputs_are_the_librarys(case, check):
    assert check.compare(*case)[0] < check.TOLERANCE


def test_peft_loads_an_adapter_and_gives_our_logits(case, check, tmp_path):
    """One kernel has changed, as under FedEx-LoRA, and so have a norm and any bias beside it."""
    from peft import PeftModel

    (folder, task, examples), rng = case, np.random.default_rng(0)
    base = ff.load_pretrained(folder)
    x, module, variables = check.our_model(base, task, examples, 3)
    params = traverse_util.flatten_dict(variables["params"])
    for path in [p for p in params if p[-1] == "kernel" and not p[0].startswith("output")]:
        for name, shape in {"a": (len(params[path]), 2), "b": (2, params[path].shape[1])}.items():
            params[*path[:-1], f"lora_{name}"] = rng.normal(0, 0.2, shape).astype("f")
    changed = [("block0", "wide", "kernel"), ("block0", "narrow", "kernel")]
    changed += [("block1", "dense_norm", "scale"), ("block1", "narrow", "bias")]
    for path in params.keys() & changed:
        params[path] = params[path] + rng.normal(0, 0.2, params[path].shape).astype("f")
    predict = jax.jit(ff.lora(ff.adapt(module, logits=False), 2).predict)
    ours = np.asarray(predict({"params": traverse_util.unflatten_dict(params)}, x))

    config, tensors = to_peft(base, params)
    (tmp_path / CONFIG).write_text(json.dumps(config))
    save_file(tensors, tmp_path / WEIGHTS)
    theirs = check.their_model(folder, task, 3)
    assert check.gap(theirs, folder, examples, ours) > 0.01
    assert check.gap(PeftModel.from_pretrained(theirs, tmp_path), folder, examples, ours) < 1e-4

    again = from_peft(base, list(base.shapes(module)), tensors)
    config, same = to_peft(base, again)
    jax.tree.map(np.testing.assert_array_equal, same, tensors)
