"""The fields of config.json and tokenizer_config.json, against `transformers`."""

import dataclasses
import json
import string

import jax
import numpy as np
import pytest
import tokenizers

pytest.importorskip("peft")

import torch
import transformers

import fedfusion_jax as ff
from fedfusion_jax.data.study import Study
from fedfusion_jax.integrations.huggingface import fields
from fedfusion_jax.integrations.huggingface.families import FAMILIES, architecture_of
from scripts.check_transformers import TOLERANCE, compare
from tests.integrations.library_checkpoints import CONFIGS, get_auto_class, write_checkpoint
from tests.models.tiny_checkpoints import LLAMA, TEXTS, write_llama

LLAMA_3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", CONFIGS)
def test_every_field_that_transformers_reads_is_accounted_for(family, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, family)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config_class, names = type(config), set()
    get_attribute = config_class.__getattribute__

    def record_attribute(self, name):
        names.add(name)
        return get_attribute(self, name)

    inputs = torch.ones(1, 3, 8, 8) if family == "vit" else torch.tensor([[0, 4, 5]])
    with monkeypatch.context() as patch:
        patch.setattr(config_class, "__getattribute__", record_attribute)
        get_auto_class(family).from_pretrained(tmp_path, config=config)(inputs)
    assert {"is_causal", "num_attention_heads"} & names
    declared = {field.name for field in dataclasses.fields(config)}
    names = {name for name in names if not hasattr(config_class, name)} | declared
    tracked = fields.TrackedConfig(json.loads((tmp_path / "config.json").read_text()))
    FAMILIES[family](tracked)
    assert not " ".join(name for name in names - {"is_causal"} if not tracked.is_known(name))


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        {"rope_parameters": LLAMA_3 | {"rope_theta": 50.0}, "rope_theta": 7.0},
        {"rope_parameters": LLAMA_3, "rope_theta": 7.0, "original_max_position_embeddings": 8},
    ],
)
def test_rotary_frequencies_are_those_of_transformers(changes):
    values = LLAMA | {"head_dim": 16, "rope_parameters": {"rope_theta": 50.0}} | changes
    actual = architecture_of(values, "base").frequencies
    config = transformers.LlamaConfig.from_dict(json.loads(json.dumps(values)))
    expected = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("family", "task", "changes"),
    [
        ("gpt2", "classification", {"num_attention_heads": 4, "pad_token_id": 2}),
        ("llama", "next-token", {"tie_word_embeddings": True}),  # but lm_head differs
    ],
)
def test_edited_fields_give_the_logits_of_transformers(family, task, changes, tmp_path):
    write_checkpoint(tmp_path, family, ["a", "b", "c"], task)
    update_json(tmp_path / "config.json", **changes)
    assert compare(tmp_path, task, TEXTS)[0] < TOLERANCE


def test_embd_pdrop_is_the_embeddings_dropout_rate(tmp_path):
    rates = {"embd_pdrop": 1.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0}
    base = ff.load_pretrained(write_checkpoint(tmp_path, "gpt2", **rates))
    data = ff.from_arrays(TEXTS * 2, ["no", "yes"] * 3, preprocessor=base.preprocessor)
    module, variables = base.network(data)
    rngs = {"dropout": jax.random.key(0)}
    actual = jax.jit(lambda x: module.apply(variables, x, True, rngs=rngs))(data.x)
    model = get_auto_class("gpt2").from_pretrained(tmp_path).train()
    expected = model(torch.tensor([[0, 4, 2]])).logits.detach().numpy()
    np.testing.assert_allclose(actual, np.tile(expected, (len(actual), 1)), atol=1e-5)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"attention_factor": 2.0}}, "attention_factor"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"logit_cap": 30, "transformers_version": "6.1.0"}, "logit_cap"),
    ],
)
def test_a_field_that_is_not_implemented_is_rejected_by_name(changes, name):
    with pytest.raises(ff.InputError, match=name):
        architecture_of(LLAMA | changes, "base")


def test_a_field_that_transformers_ignores_is_named_and_has_no_effect():
    with pytest.warns(ff.InputWarning, match="hidden_dropout_prob, lab_note"):
        actual = architecture_of(LLAMA | {"hidden_dropout_prob": 0.5, "lab_note": "x"}, "base")
    assert actual == architecture_of(LLAMA, "base")


def write_vocabulary(directory, algorithm):
    """Write a tokenizer.json of single characters, without a normaliser or a template."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
    special += ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
    letters = [*string.ascii_letters, *"é漢,▁ĠÃ©"]
    tokens = [*special, *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    models = {
        "WordPiece": lambda: tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"),
        "BPE": lambda: tokenizers.models.BPE(vocabulary, []),
        "Unigram": lambda: tokenizers.models.Unigram([(token, -1.0) for token in tokens], 3),
    }
    tokenizers.Tokenizer(models[algorithm]()).save(str(directory / "tokenizer.json"))


@pytest.mark.parametrize(
    ("algorithm", "class_name", "options"),
    [
        ("WordPiece", "BertTokenizer", {}),
        ("WordPiece", "BertTokenizerFast", {"do_lower_case": False, "strip_accents": True}),
        ("WordPiece", "DistilBertTokenizer", {"tokenize_chinese_chars": False}),
        ("WordPiece", "BertTokenizer", {"truncation_side": "left", "sep_token": "</s>"}),
        ("BPE", "GPT2Tokenizer", {"add_prefix_space": True}),
        ("BPE", "RobertaTokenizer", {"add_prefix_space": True}),
        ("BPE", "LlamaTokenizer", {"add_prefix_space": False}),
        ("BPE", "LlamaTokenizerFast", {"legacy": True}),
        ("Unigram", "XLMRobertaTokenizer", {}),
        ("BPE", "GPT2Tokenizer", {"added_tokens_decoder": {"129": {"content": "Big"}}}),
    ],
)
def test_token_ids_are_those_of_auto_tokenizer(algorithm, class_name, options, tmp_path):
    write_llama(tmp_path, vocab_size=200)
    write_vocabulary(tmp_path, algorithm)
    update_json(tmp_path / "tokenizer_config.json", tokenizer_class=class_name, **options)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = dataclasses.replace(ff.load_pretrained(tmp_path).preprocessor, length=16)
    texts = ["Café a漢b, Big", "a</s>b [SEP] c", "Why not a much longer Sentence"]
    for columns in ([texts], [texts, texts[::-1]]):
        examples = list(zip(*columns, strict=True)) if columns[1:] else texts
        rows = tokenizer.sized(examples, Study())(examples).tolist()
        actual = [[token_id % 200 for token_id in row if token_id] for row in rows]
        assert actual == reference(*columns, truncation=True, max_length=16)["input_ids"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "tokenizer_class is 'BertJapanese"),
        ({"tokenizer_class": "BertTokenizer"}, "holds a WordLevel model"),
        ({"split_special_tokens": True}, "split_special_tokens"),
        ({"added_tokens_decoder": {"14": {"content": "<new>"}}}, "added tokens make 15"),
        ({"added_tokens_decoder": [1]}, "is damaged"),
    ],
)
def test_a_tokeniser_option_that_is_not_implemented_is_rejected(options, cause, tmp_path):
    update_json(write_llama(tmp_path) / "tokenizer_config.json", **options)
    with pytest.raises(ff.InputError, match=rf"tokenizer_config\.json.*{cause}"):
        _ = ff.load_pretrained(tmp_path).preprocessor
