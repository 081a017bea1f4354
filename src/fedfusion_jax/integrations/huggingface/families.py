"""What a checkpoint's config.json says of its architecture, for each `model_type`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.huggingface import fields
from fedfusion_jax.migrations import pretrained_3
from fedfusion_jax.models.stock_transformer import ACTIVATIONS, Architecture, Patches

Settings = Mapping[str, Any]

_MOST_BLOCKS = 1000
_ROPE_FIELDS = {"rope_type", "type", "rope_theta", "factor", "partial_rotary_factor"}
_ROPE_FIELDS |= {"low_freq_factor", "high_freq_factor", "original_max_position_embeddings"}


def _sized(config: Settings, **more: Any) -> Architecture:
    """The sizes that most families name alike."""
    width, heads = config["hidden_size"], config["num_attention_heads"]
    usual = {"key_heads": heads, "head_width": width // heads}
    return Architecture(width, config["num_hidden_layers"], heads, **usual | more)


def _build_encoder(config: Settings, default_dropout: float, **more: Any) -> Architecture:
    """Read the fields that BERT, RoBERTa and ViT share."""
    return _sized(
        config,
        hidden=config["intermediate_size"],
        activation=config.get("hidden_act", "gelu"),
        epsilon=config.get("layer_norm_eps", 1e-12),
        dropout=config.get("hidden_dropout_prob", default_dropout),
        attention_dropout=config.get("attention_probs_dropout_prob", default_dropout),
        **more,
    )


def _bert(config: Settings) -> Architecture:
    return _build_encoder(
        config,
        0.1,
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        longest=config["max_position_embeddings"],
        token_types=config.get("type_vocab_size", 2),
        pooler=("pooler", "tanh"),
        output_dropout=config.get("classifier_dropout", config.get("hidden_dropout_prob", 0.1)),
    )


def _roberta(config: Settings) -> Architecture:
    padding_id = config.get("pad_token_id", 1)
    return dataclasses.replace(
        _bert(config),
        first_position=padding_id + 1,
        padding_id=padding_id,
        pooler=("output_hidden", "tanh"),
    )


def _resolve_aliases(config: Settings, **names: str) -> Settings:
    """Return each size under its common name, which overrides the family's name for it."""
    sizes = {common: config.get(common, config.get(name)) for common, name in names.items()}
    return {common: config[names[common]] if x is None else x for common, x in sizes.items()}


def _distilbert(config: Settings) -> Architecture:
    sizes = {"num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    return _sized(
        _resolve_aliases(config, hidden_size="dim", **sizes),
        hidden=config["hidden_dim"],
        activation=config.get("activation", "gelu"),
        epsilon=1e-12,
        vocabulary=config["vocab_size"],
        positions=config["max_position_embeddings"],
        longest=config["max_position_embeddings"],
        pooler=("output_hidden", "relu"),
        dropout=config.get("dropout", 0.1),
        attention_dropout=config.get("attention_dropout", 0.1),
        output_dropout=config.get("seq_classif_dropout", 0.2),
    )


def _get_padding_id(config: Settings) -> int | None:
    """Return `pad_token_id` if it is a valid token id. Some checkpoints have -1."""
    padding_id = config.get("pad_token_id", -1)
    return padding_id if 0 <= padding_id < config["vocab_size"] else None


def _gpt2(config: Settings) -> Architecture:
    names = {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    sizes = _resolve_aliases(
        config, hidden_size="n_embd", max_position_embeddings="n_positions", **names
    )
    return _sized(
        sizes,
        hidden=config.get("n_inner") or 4 * sizes["hidden_size"],
        activation=config.get("activation_function", "gelu_new"),
        epsilon=config.get("layer_norm_epsilon", 1e-5),
        vocabulary=config["vocab_size"],
        positions=sizes["max_position_embeddings"],
        longest=sizes["max_position_embeddings"],
        causal=True,
        norm_first=True,
        fused=True,
        tied=config.get("tie_word_embeddings", True),
        dropout=config.get("resid_pdrop", 0.1),
        attention_dropout=config.get("attn_pdrop", 0.1),
        embedding_dropout=config.get("embd_pdrop", 0.1),
    )


def _frequencies(config: Settings, width: int) -> tuple[float, ...]:
    """Of the rotary positions. Llama 3 slows the slow ones, and blends those in between."""
    rope_parameters = config.get("rope_parameters", {})
    rope = dict(config.get("rope_scaling") or rope_parameters)  # the older name has precedence
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind not in ("default", "linear", "llama3"):
        raise fields.make_unsupported_error("rope_type", kind)
    fields.check_required_values(
        rope, dict.fromkeys(rope.keys() - _ROPE_FIELDS) | {"partial_rotary_factor": 1}
    )
    steps = np.arange(0, width, 2, dtype=np.float32) / width
    plain = 1 / np.float32(rope.get("rope_theta", config.get("rope_theta", 10_000))) ** steps
    if kind == "llama3":
        name, longest = "original_max_position_embeddings", config.get("max_position_embeddings")
        turns = plain * config.get(name, rope.get(name, longest)) / (2 * math.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    else:
        kept = np.array(kind == "default", float)
    return tuple((plain * (kept + (1 - kept) / rope.get("factor", 1))).tolist())


def _llama(config: Settings) -> Architecture:
    bias, heads = config.get("attention_bias", False), config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads
    return _sized(
        config,
        key_heads=config.get("num_key_value_heads") or heads,
        head_width=head_width,
        hidden=config["intermediate_size"],
        activation=config.get("hidden_act", "silu"),
        epsilon=config.get("rms_norm_eps", 1e-6),
        vocabulary=config["vocab_size"],
        longest=config.get("max_position_embeddings", 2048),
        frequencies=_frequencies(config, head_width),
        causal=True,
        norm_first=True,
        rms=True,
        gated=True,
        query_bias=bias,
        attention_bias=bias,
        dense_bias=config.get("mlp_bias", False),
        tied=config.get("tie_word_embeddings", False),
        attention_dropout=config.get("attention_dropout", 0.0),
    )


def _vit(config: Settings) -> Architecture:
    """`config` holds the preprocessor's settings too."""
    height, width = np.broadcast_to(config["image_size"], 2).tolist()
    channels, size = config.get("num_channels", 3), int(config["patch_size"])
    factor = config.get("rescale_factor", 1 / 255)
    scale = 255 * (factor if config.get("do_rescale", True) else 1)
    given = config.get("image_mean", 0.5), config.get("image_std", 0.5)
    mean, deviation = (
        tuple((np.broadcast_to(x, channels) / scale).tolist())
        for x in (given if config.get("do_normalize", True) else (0, 1))
    )
    return _build_encoder(
        config,
        0.0,
        head_width=config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"],
        patches=Patches((height, width, channels), size, mean, deviation),
        positions=(height // size) * (width // size) + 1,
        norm_first=True,
        query_bias=config.get("qkv_bias", True),
    )


FAMILIES: dict[str, Callable[[Settings], Architecture]] = {
    "bert": _bert,
    "distilbert": _distilbert,
    "roberta": _roberta,
    "xlm-roberta": _roberta,
    "gpt2": _gpt2,
    "llama": _llama,
    "vit": _vit,
}


def _check_numbers(found: Architecture) -> None:
    numbers: dict[Any, Any] = {int: int, float: int | float}
    for field in dataclasses.fields(found):
        value, kinds = getattr(found, field.name), numbers.get(field.type)
        least = 1 if field.default is dataclasses.MISSING and kinds is int else 0
        if kinds and not (isinstance(value, kinds) and least <= value < 2**31):
            raise ValueError(f"its {field.name} is {value!r}")
    if found.depth > _MOST_BLOCKS:
        raise fields.make_unsupported_error("number of layers", found.depth)


def architecture_of(config: Settings, source: object) -> Architecture:
    """The architecture, or an error that names `source` and what it has that is not built."""
    is_legacy = pretrained_3.is_active()
    try:
        config = fields.TrackedConfig(pretrained_3.convert_config(config) if is_legacy else config)
        if (family := str(config.get("model_type"))) not in FAMILIES:
            raise InputError(f"its model_type is {family}. Choose one of {', '.join(FAMILIES)}.")
        found = FAMILIES[family](config)
        if found.activation not in ACTIVATIONS:
            raise fields.make_unsupported_error("activation", found.activation)
        _check_numbers(found)
        if is_legacy:
            return dataclasses.replace(found, padding_id=None)
        fields.check_required_values(config, fields.REQUIRED_VALUES | {"is_causal": found.causal})
        fields.check_unknown_fields(config, source)
        if found.causal:
            found = dataclasses.replace(found, padding_id=_get_padding_id(config))
    except InputError as error:
        raise InputError(f"Cannot use {source}: {error}") from None
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The config.json of {source} is incomplete or damaged ({error!r}). Save it again."
        ) from None
    return found
