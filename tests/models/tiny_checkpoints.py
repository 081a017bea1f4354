"""Checkpoints of a few thousand random weights, and texts for them."""

import csv
import json

import numpy as np
import tokenizers
from safetensors.numpy import save_file

WORDS = ["<s>", "<pad>", "</s>", "<unk>", "red", "green", "blue", "cat", "dog", "bird"]
WORDS += ["is", "not", "very", "big"]
TEXTS = ["red cat is very big", "dog", "blue bird is not a cat"]
LLAMA = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}


def write_tokenizer(folder, template="<s> $A"):
    """One token for each of `WORDS`. As in RoBERTa, the id 0 is a real token."""
    model = tokenizers.models.WordLevel({word: id for id, word in enumerate(WORDS)}, "<unk>")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, None, special)
    tokenizer.save(str(folder / "tokenizer.json"))
    about = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))


def llama_tensors(seed=0):
    shapes = {f"self_attn.{part}_proj": (8, 8) for part in "qkvo"}
    shapes |= {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "mlp.down_proj": (8, 12)}
    shapes |= {"input_layernorm": (8,), "post_attention_layernorm": (8,)}
    shapes = {f"layers.0.{name}": shape for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (len(WORDS), 8), "norm": (8,)}
    rng = np.random.default_rng(seed)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype("f")
        for name, shape in shapes.items()
    }


def write_llama(folder, **config):
    """A checkpoint that takes no library to write."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(LLAMA | config))
    save_file(llama_tensors(), folder / "model.safetensors")
    write_tokenizer(folder)
    return folder


def write_table(path, rows=60):
    """Sentences whose label, and whose response, is their animal."""
    rng = np.random.default_rng(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "response"])
        for _ in range(rows):
            animal = rng.choice(WORDS[7:10])
            words = rng.choice(WORDS[4:7] + WORDS[10:], rng.integers(2, 5))
            writer.writerow([" ".join([*words, animal]), animal])
    return path


def write_format_3_inputs(directory):
    """Write a checkpoint and a table of pairs that format 3 read differently from today."""
    rope = {"rope_parameters": {"rope_theta": 50.0}, "rope_scaling": {"rope_theta": 2.0}}
    write_llama(directory / "base", is_causal=False, pad_token_id=7, **rope)
    sentences = [f"{a} {b} is {c}" for a in WORDS[4:7] for b in WORDS[7:10] for c in WORDS[7:11]]
    rows = zip(sentences, sentences[::-1], ["yes", "no"] * 18, strict=True)
    lines = ["premise,hypothesis,label", *map(",".join, rows)]
    (directory / "table.csv").write_text("\n".join(lines) + "\n")
