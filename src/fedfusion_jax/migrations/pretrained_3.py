"""Compatibility mode for runs that release 08d4820 (format 3) began on a pretrained transformer.

That release ignored some fields of config.json and all of tokenizer_config.json, and joined text
columns with a space. Its models were trained that way, so they load and resume that way.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any

_active = contextvars.ContextVar("pretrained_3", default=False)
_ROPE_FIELDS = ("rope_type", "type", "rope_theta", "factor", "low_freq_factor", "high_freq_factor")
_CONTEXT_LENGTH = "original_max_position_embeddings"


def is_active() -> bool:
    """Return whether checkpoints are being read as format 3 read them."""
    return _active.get()


@contextlib.contextmanager
def set_active(active: bool) -> Iterator[None]:
    """Turn the compatibility mode on or off inside a `with` block."""
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


def convert_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config that yields the architecture which format 3 built from `config`."""
    config = {name: value for name, value in config.items() if value is not None}
    converted = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} | config
    ignored = {"rope_scaling", "partial_rotary_factor", _CONTEXT_LENGTH}
    if config.get("model_type") in ("gpt2", "distilbert"):
        ignored |= {"hidden_size", "num_attention_heads", "num_hidden_layers"}
    if config.get("model_type") == "gpt2":
        ignored.add("max_position_embeddings")
        converted["embd_pdrop"] = config.get("resid_pdrop", 0.1)
    rope = config | config.get("rope_scaling", {}) | config.get("rope_parameters", {})
    converted["rope_parameters"] = {
        name: rope[name] for name in (*_ROPE_FIELDS, _CONTEXT_LENGTH) if name in rope
    }
    return {name: value for name, value in converted.items() if name not in ignored}
