"""An adapter's files that make `transformers` read inputs and name outputs as the run did."""

import json
from collections.abc import Sequence
from typing import Any

from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.encoding.images import ImageEncoder
from fedfusion_jax.data.encoding.tokenizer import Tokenizer
from fedfusion_jax.data.study import CLASSIFICATION, MULTILABEL, NEXT_TOKEN, REGRESSION
from fedfusion_jax.integrations.huggingface.shards import read_json
from fedfusion_jax.integrations.huggingface.transformers import Pretrained

MODEL_CONFIG = "base_config/config.json"
"""A config.json beside the adapter would make `transformers` look for the base's weights there."""
_PROBLEM_TYPES = {
    CLASSIFICATION: "single_label_classification",
    MULTILABEL: "multi_label_classification",
    REGRESSION: "regression",
}


def _choose_padding_id(base: Pretrained, tokenizer: Tokenizer, backend: Any) -> int:
    """Return a padding token for batches, which a decoder checkpoint often lacks.

    `transformers` pools a decoder's last token that is not padding, so it must not end each text.
    """
    if (padding_id := base.architecture.padding_id) is not None:
        return padding_id
    if not base.architecture.causal:
        return base.config.get("pad_token_id") or 0
    last_ids = backend.encode("a").ids[-1:]
    candidates: list[Any] = [tokenizer.end, *backend.get_added_tokens_decoder(), 0, 1]
    return next(token_id for token_id in candidates if token_id not in (None, *last_ids))


def _describe_tokenizer(
    base: Pretrained, tokenizer: Tokenizer, task: str
) -> tuple[dict[str, Any], int]:
    """Return the tokeniser's files by name, and its padding id."""
    import tokenizers

    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    backend.no_padding()
    backend.no_truncation()
    padding_id = _choose_padding_id(base, tokenizer, backend)
    input_names = ["input_ids", *["token_type_ids"] * tokenizer.token_types, "attention_mask"]
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # which uses tokenizer.json unchanged
        "model_input_names": input_names,
        "model_max_length": tokenizer.longest if task == NEXT_TOKEN else tokenizer.length,
        "padding_side": "right",
        "truncation_side": tokenizer.truncation_side,
        "pad_token": backend.id_to_token(padding_id),
        "eos_token": None if tokenizer.end is None else backend.id_to_token(tokenizer.end),
    }
    files = {"tokenizer.json": json.loads(backend.to_str()), "tokenizer_config.json": options}
    return files, padding_id


def build_companion_files(
    base: Pretrained, encoding: Encoding, labels: Sequence[str]
) -> dict[str, Any]:
    """Return the JSON content of the model's config and of its preprocessor, by relative path.

    Args:
      base: the checkpoint that was fine-tuned.
      encoding: the exported model's encoding.
      labels: the name of each exported output.
    """
    config = read_json(base.folder / "config.json")
    files: dict[str, Any] = {}
    if encoding.task != NEXT_TOKEN:
        config = {name: x for name, x in config.items() if name.lstrip("_") != "num_labels"}
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        config["problem_type"] = _PROBLEM_TYPES[encoding.task]
    if patches := base.architecture.patches:
        name, (height, width, _) = "preprocessor_config.json", patches.shape
        files[name] = read_json(base.folder / name) | {
            "do_resize": True,
            "size": {"height": height, "width": width},
            # The network itself resizes arrays, with bilinear interpolation.
            "resample": getattr(encoding.inputs, "resample", ImageEncoder.resample),
        }
    else:
        tokenizer = getattr(encoding.inputs, "text", encoding.inputs)
        files, config["pad_token_id"] = _describe_tokenizer(base, tokenizer, encoding.task)
    return files | {MODEL_CONFIG: config}
