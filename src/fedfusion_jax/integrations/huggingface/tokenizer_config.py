"""Build a checkpoint's tokeniser as `transformers.AutoTokenizer` does.

The classes that tokenizer_config.json can name take only the vocabulary from tokenizer.json. They
rebuild the normaliser, the pre-tokeniser and the template from their own options.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedfusion_jax.data.encoding.tokenizer import Tokenizer
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.huggingface.fields import (
    check_required_values,
    make_unsupported_error,
)
from fedfusion_jax.integrations.huggingface.shards import read_json

CONFIG, SPECIAL_TOKENS, ADDED_TOKENS = FILE_NAMES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_REQUIRED_VALUES = {"split_special_tokens": False, "fix_mistral_regex": False, "auto_map": None}
_BERT_TOKENS = {
    f"{name}_token": f"[{name.upper()}]" for name in ["unk", "sep", "pad", "cls", "mask"]
}
_LLAMA_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_ROBERTA_TOKENS = _LLAMA_TOKENS | {"cls_token": "<s>", "sep_token": "</s>"}
_ROBERTA_TOKENS |= {"pad_token": "<pad>", "mask_token": "<mask>"}

Options = Mapping[str, Any]


def _get_content(token: Any) -> str:
    return token["content"] if isinstance(token, dict) else token


def _set_template(backend: Any, options: Options, first: str, last: str, pair: str) -> None:
    """Enclose texts in the tokens that the options `first` and `last` name."""
    from tokenizers import processors

    tokens = [_get_content(options[name]) for name in (first, last)]
    for name, token in zip((first, last), tokens, strict=True):
        if backend.token_to_id(token) is None:
            raise InputError(f"its {name} {token!r} is not in tokenizer.json. Save both again.")
    backend.post_processor = processors.TemplateProcessing(
        "{} $A {}".format(*tokens),
        pair.format(*tokens),
        [(token, backend.token_to_id(token)) for token in tokens],
    )


def _configure_bert(backend: Any, options: Options) -> None:
    from tokenizers import normalizers, pre_tokenizers

    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=options.get("tokenize_chinese_chars", True),
        strip_accents=options.get("strip_accents"),
        lowercase=options.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    _set_template(backend, options, "cls_token", "sep_token", "{0} $A {1} $B:1 {1}:1")


def _configure_gpt2(backend: Any, options: Options) -> None:
    from tokenizers import pre_tokenizers

    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(options.get("add_prefix_space", False))


def _configure_roberta(backend: Any, options: Options) -> None:
    _configure_gpt2(backend, options)
    _set_template(backend, options, "cls_token", "sep_token", "{0} $A {1} {1} $B {1}")


def _configure_xlm_roberta(backend: Any, options: Options) -> None:
    from tokenizers import normalizers, pre_tokenizers

    is_sequence = isinstance(backend.normalizer, normalizers.Sequence)
    steps = backend.normalizer if is_sequence else [backend.normalizer]
    precompiled = (step for step in steps if isinstance(step, normalizers.Precompiled))
    backend.normalizer = next(precompiled, None)
    scheme = "always" if options.get("add_prefix_space", True) else "never"
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    _set_template(backend, options, "bos_token", "eos_token", "{0} $A {1} {1} $B {1}")


def _configure_llama(backend: Any, options: Options) -> None:
    from tokenizers import pre_tokenizers

    if "ByteLevel" in str(backend.pre_tokenizer):  # Llama 3 keeps its tokenizer.json
        return
    scheme = "always" if options.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme if options.get("add_prefix_space", True) else "never", split=False
    )


@dataclasses.dataclass(frozen=True)
class _TokenizerClass:
    algorithm: str | None = None  # the `model` that tokenizer.json must have
    configure: Callable[[Any, Options], None] = lambda backend, options: None
    default_tokens: Mapping[str, str] = dataclasses.field(default_factory=dict)


_CLASSES = {
    "PreTrainedTokenizer": _TokenizerClass(),
    "TokenizersBackend": _TokenizerClass(),
    "BertTokenizer": _TokenizerClass("WordPiece", _configure_bert, _BERT_TOKENS),
    "DistilBertTokenizer": _TokenizerClass("WordPiece", _configure_bert, _BERT_TOKENS),
    "RobertaTokenizer": _TokenizerClass("BPE", _configure_roberta, _ROBERTA_TOKENS),
    "XLMRobertaTokenizer": _TokenizerClass("Unigram", _configure_xlm_roberta, _ROBERTA_TOKENS),
    "GPT2Tokenizer": _TokenizerClass("BPE", _configure_gpt2, {"eos_token": "<|endoftext|>"}),
    "LlamaTokenizer": _TokenizerClass("BPE", _configure_llama, _LLAMA_TOKENS),
}
_DEFAULT_CLASSES = {
    **dict.fromkeys(["bert", "distilbert"], "BertTokenizer"),
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "llama": "TokenizersBackend",
}


def _read_options(directory: Path) -> dict[str, Any]:
    """Return the non-null options, including those that older releases kept in separate files."""
    options = read_json(directory / CONFIG)
    if "added_tokens_decoder" not in options:
        special, added = (
            read_json(path) if path.is_file() else {}
            for path in (directory / SPECIAL_TOKENS, directory / ADDED_TOKENS)
        )
        options |= special
        options["added_tokens_decoder"] = {
            token_id: {"content": content} for content, token_id in added.items()
        }
    return {name: value for name, value in options.items() if value is not None}


def _add_tokens(backend: Any, options: Options) -> None:
    """Register the added and special tokens that tokenizer.json does not list as such."""
    from tokenizers import AddedToken

    def is_new(content: str) -> bool:
        return content not in registered

    registered = {token.content for token in backend.get_added_tokens_decoder().values()}
    added = sorted(options["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    backend.add_tokens([AddedToken(**token) for _, token in added if is_new(token["content"])])
    registered |= {token["content"] for _, token in added}
    special = [value for name, value in options.items() if name.endswith("_token")]
    extra = options.get("extra_special_tokens") or options.get("additional_special_tokens", [])
    special += extra.values() if isinstance(extra, dict) else extra
    contents = [_get_content(token) for token in special if isinstance(token, str | dict)]
    in_vocabulary = [content for content in contents if backend.token_to_id(content) is not None]
    backend.add_special_tokens(list(filter(is_new, in_vocabulary)))


def apply_tokenizer_config(tokenizer: Tokenizer, directory: Path, config: Options) -> Tokenizer:
    """Apply the checkpoint's tokenizer_config.json, if it has one.

    Args:
      tokenizer: as read from tokenizer.json.
      directory: the checkpoint's directory.
      config: the fields of its config.json.

    Returns:
      A tokeniser that gives the same ids as `AutoTokenizer.from_pretrained(directory)`.

    Raises:
      InputError: if the file is corrupt, or names a class or an option that is not implemented.
    """
    import tokenizers

    if not (directory / CONFIG).is_file():
        return tokenizer
    options = _read_options(directory)
    backend = tokenizers.Tokenizer.from_str(tokenizer.definition)
    class_name = options.get("tokenizer_class") or config.get("tokenizer_class")
    class_name = str(class_name or _DEFAULT_CLASSES[config["model_type"]])
    try:
        check_required_values(options, _REQUIRED_VALUES)
        if not (tokenizer_class := _CLASSES.get(class_name.removesuffix("Fast"))):
            raise make_unsupported_error("tokenizer_class", class_name)
        if tokenizer_class.algorithm not in (None, algorithm := type(backend.model).__name__):
            raise InputError(
                f"its tokenizer_class is {class_name}, but tokenizer.json holds a {algorithm} "
                f"model. Set tokenizer_class to PreTrainedTokenizerFast."
            )
        options = {**tokenizer_class.default_tokens, **options}
        _add_tokens(backend, options)
        tokenizer_class.configure(backend, options)
        side = options.get("truncation_side") or (backend.truncation or {}).get("direction")
        if side not in (None, "left", "right"):
            raise make_unsupported_error("truncation_side", side)
        if (token_count := backend.get_vocab_size()) > tokenizer.size:
            raise InputError(
                f"its added tokens make {token_count} tokens, and the model has only "
                f"{tokenizer.size}. Use the model's own tokeniser files."
            )
        uses_types = "token_type_ids" in options.get("model_input_names", ["token_type_ids"])
    except InputError as error:
        raise InputError(f"Cannot use {directory / CONFIG}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{directory / CONFIG} is damaged ({error!r}). Save it again.") from None
    return dataclasses.replace(
        tokenizer,
        definition=backend.to_str(),
        truncation_side=side or "right",
        token_types=tokenizer.token_types and uses_types,
    )
