"""Account for every field of a checkpoint's config.json.

A field is read by its family's builder, restricted to one value, or listed as having no effect
on the forward pass. The tests check that this covers every field that `transformers` reads.
"""

import collections
import fnmatch
import re
from collections.abc import Mapping
from typing import Any

from fedfusion_jax.errors import InputError, warn

VERIFIED_VERSION = (5, 27)
"""The release of `transformers` against which these tables were checked."""

REQUIRED_VALUES: dict[str, Any] = {
    "position_embedding_type": "absolute",
    "scale_attn_weights": True,
    "partial_rotary_factor": 1,
    "pruned_heads": {},
    **dict.fromkeys(["is_decoder", "is_encoder_decoder", "add_cross_attention"], False),
    **dict.fromkeys(["scale_attn_by_inverse_layer_idx", "rope_interleaved"], False),
    **dict.fromkeys(["do_center_crop", "do_pad"], False),
    **dict.fromkeys(["quantization_config", "auto_map", "per_layer_config", "fusion_config"]),
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "layer_types"]),
    **dict.fromkeys(["num_kv_shared_layers", "transformers_weights", "configuration_files"]),
    **dict.fromkeys(["decoder", "generator", "text_config", "text_encoder", "kv_sharing_modes"]),
}
"""Fields that change the computation, with the only value that is implemented."""

_METADATA = """
    _* architectures model_type transformers_version transformers.js_config name_or_path
    finetuning_task task_specific_params id2label label2id num_labels problem_type prefix
    *_token_id tokenizer_class sbert_ce_* sentence_transformers is_llama_config unsloth_* n_ctx
    n_special directionality image_processor_type feature_extractor_type processor_class
"""
_EXECUTION = """
    dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss return_dict output_* use_cache
    gradient_checkpointing chunk_size_feed_forward pretraining_tp reorder_and_upcast_attn
    attn_implementation experts_implementation data_format input_data_format device
    return_tensors disable_grouping default_to_square
"""
_INITIALISATION_AND_OTHER_HEADS = """
    initializer_range sinusoidal_pos_embds tie_word_embeddings tie_weights_ tie_encoder_decoder
    qa_dropout summary_* pooler_* encoder_stride predict_special_tokens vision_*
"""
_GENERATION = """
    max_length min_length do_sample early_stopping num_beams num_beam_groups temperature top_k
    top_p typical_p *_penalty *no_repeat_ngram_size bad_words_ids num_return_sequences
    return_dict_in_generate remove_invalid_values *suppress_tokens
"""
_IMAGE_ENCODER = "do_resize size resample do_convert_rgb crop_size"
_INERT_PATTERNS = (
    _METADATA + _EXECUTION + _INITIALISATION_AND_OTHER_HEADS + _GENERATION + _IMAGE_ENCODER
).split()


class TrackedConfig(collections.UserDict[str, Any]):
    """A checkpoint's non-null fields, which records the names that are looked up."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__({name: value for name, value in fields.items() if value is not None})
        self.accessed_names: set[str] = set()

    def __contains__(self, name: object) -> bool:
        self.accessed_names.add(str(name))
        return super().__contains__(name)

    def __getitem__(self, name: str) -> Any:
        self.accessed_names.add(name)
        return super().__getitem__(name)

    def is_known(self, name: str) -> bool:
        """Return whether the field has been read, is restricted, or has no effect."""
        is_inert = any(fnmatch.fnmatchcase(name, pattern) for pattern in _INERT_PATTERNS)
        return is_inert or name in self.accessed_names or name in REQUIRED_VALUES


def make_unsupported_error(name: str, value: Any) -> InputError:
    """Return the error for a field whose value is not implemented."""
    return InputError(f"its {name} is {value!r:.60}, which is not supported. Choose another model.")


def check_required_values(config: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    """Raise `InputError` for the first field that is present with another value than required."""
    for name, expected in required.items():
        if config.get(name, expected) != expected:
            raise make_unsupported_error(name, config[name])


def check_unknown_fields(config: TrackedConfig, source: object) -> None:
    """Report the fields that are not known after a family's builder has read `config`.

    `transformers` up to `VERIFIED_VERSION` ignores them too, so they only get a warning.

    Raises:
      InputError: if a later release wrote the checkpoint, as it may read these fields.
    """
    if not (unknown := ", ".join(name for name in config if not config.is_known(name))):
        return
    version = str(config.get("transformers_version", ""))
    verified = ".".join(map(str, VERIFIED_VERSION))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) > VERIFIED_VERSION:
        raise InputError(
            f"transformers {version} wrote its config.json with fields that {verified} does not "
            f"have: {unknown}. Upgrade fedfusion-jax, or if they do not affect the forward pass, "
            f"remove them from a local copy."
        )
    warn(
        f"The config.json of {source} has fields that neither fedfusion-jax nor transformers "
        f"{verified} reads for this model_type: {unknown}. Check that no custom code needs them."
    )
