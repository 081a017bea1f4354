"""Tiny checkpoints that `transformers` itself writes, and tables of text for them."""

import numpy as np
import pandas as pd
import tokenizers
import torch
import transformers

from tests.models.tiny_checkpoints import WORDS, write_tokenizer

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT_SIZES = SIZES | {"vocab_size": len(WORDS), "max_position_embeddings": 32}
CONFIGS = {
    "bert": TEXT_SIZES | {"intermediate_size": 12, "pad_token_id": 1},
    "distilbert": TEXT_SIZES | {"hidden_dim": 12, "pad_token_id": 1},
    "roberta": TEXT_SIZES | {"intermediate_size": 12, "type_vocab_size": 1},
    "gpt2": TEXT_SIZES | {"bos_token_id": 0, "eos_token_id": 2},
    "llama": TEXT_SIZES | {"intermediate_size": 12, "bos_token_id": 0},
    "vit": SIZES | {"intermediate_size": 12, "image_size": 8, "patch_size": 4},
}


def get_auto_class(family, task="classification"):
    if task == "next-token":
        return transformers.AutoModelForCausalLM
    if family == "vit":
        return transformers.AutoModelForImageClassification
    return transformers.AutoModelForSequenceClassification


def write_checkpoint(directory, family, labels=None, task="classification", **fields):
    """Write a model with random weights. Its tokeniser ends each text with the end token."""
    if labels:
        fields["id2label"] = dict(enumerate(labels))
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | fields)
    torch.manual_seed(0)
    model = get_auto_class(family, task).from_config(config)
    for weights in model.parameters():
        weights.data += 0.3 * torch.randn_like(weights)
    model.save_pretrained(directory)
    if family == "vit":
        transformers.ViTImageProcessorPil(size=8, resample=3).save_pretrained(directory)
        return directory
    write_tokenizer(directory)
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    if task != "next-token":
        tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(directory / "tokenizer.json"))
    return directory


def make_text_table(text_columns, row_count=48):
    """Return random sentences of 3 to 8 words from two clients."""
    rng = np.random.default_rng(0)
    texts = {
        column: [" ".join(rng.choice(WORDS[4:], rng.integers(3, 9))) for _ in range(row_count)]
        for column in text_columns
    }
    return pd.DataFrame(texts).assign(client=np.repeat(["a", "b"], row_count // 2))
