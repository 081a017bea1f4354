"""Sentences as rows of token ids."""

import collections
import dataclasses
import re
import unicodedata
import zlib
from collections.abc import Iterable, Sequence

import numpy as np

from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.encoding.tokenizer import Tokenizer, tokenizer_of
from fedfusion_jax.data.study import Study
from fedfusion_jax.errors import InputError

UNKNOWN = 1
RESERVED = ("<padding>", "<unknown>")
MAX_VOCABULARY = 20_000
MAX_TOKENS = 256
PRIVATE_TOKEN_IDS = 2**16  # the vocabulary that ready token ids are taken to have under privacy
_HASHED_TOKENS = 8192
_PRIVATE_LENGTH = 64
_ALPHABET = ("\n", *map(chr, [*range(32, 127), *range(161, 256)]))  # Latin-1

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Han: each character is a token
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # not in \w
_WORD = rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])+"
_TOKEN = re.compile(rf"{_WORD}(?:'{_WORD})*|\S")


def tokenize(sentence: str) -> list[str]:
    """Lower-case words and single punctuation marks."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", sentence).casefold().replace("’", "'"))


def bucket(text: str, buckets: int) -> int:
    """A number below `buckets` for `text`, the same in every process and release."""
    return zlib.crc32(text.encode(errors="replace")) % buckets


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """Gives each sentence's first `length` token ids, padded at the end with 0."""

    vocabulary: tuple[str, ...] = dataclasses.field(repr=False)  # a token's id is its position
    length: int
    characters: bool = False  # whether the tokens are characters, and not words
    hashed: bool = False  # whether a token's id is its hash, and `vocabulary` only numbers the ids

    @classmethod
    def fit(cls, sentences: Iterable[str], characters: bool = False) -> "TextEncoder":
        """Keep the commonest tokens, and a length that holds 95% of the sentences whole."""
        counts: collections.Counter[str] = collections.Counter()
        lengths = []
        for sentence in sentences:
            tokens = sentence if characters else tokenize(sentence)
            counts.update(tokens)
            lengths.append(len(tokens))
        ranked = sorted(counts, key=lambda token: (-counts[token], token))
        length = int(np.clip(np.quantile(lengths, 0.95, method="higher"), 1, MAX_TOKENS))
        return cls((*RESERVED, *ranked)[:MAX_VOCABULARY], length, characters)

    def __call__(self, sentences: Sequence[str] | np.ndarray) -> np.ndarray:
        if isinstance(sentences, str):
            sentences = [sentences]
        if not all(isinstance(sentence, str) for sentence in sentences):
            raise InputError("The examples are text. Give a list with a string for each.")
        check_size("The token ids", 4 * len(sentences) * self.length)
        ids = {token: index for index, token in enumerate(self.vocabulary)}
        rows = np.zeros((len(sentences), self.length), np.int32)
        for row, sentence in zip(rows, sentences, strict=True):
            # An empty sentence is one unknown token, so that no row is all padding.
            tokens = (sentence if self.characters else tokenize(sentence))[: self.length] or [""]
            row[: len(tokens)] = [
                self._hash(token) if self.hashed and token else ids.get(token, UNKNOWN)
                for token in tokens
            ]
        return rows

    def _hash(self, token: str) -> int:
        return len(RESERVED) + bucket(token, len(self.vocabulary) - len(RESERVED))

    @property
    def names(self) -> tuple[str, ...]:
        """What each input stands for."""
        return self.vocabulary

    def describe(self) -> str:
        if self.characters:
            return (
                f"An example is up to {self.length} characters, "
                f"from a vocabulary of {len(self.vocabulary)}."
            )
        return (
            f"Text is cut to its first {self.length} tokens, "
            f"{'hashed into' if self.hashed else 'from'} a vocabulary of {len(self.vocabulary)}."
        )


def text_encoder(
    study: Study, sentences: Iterable[str], characters: bool = False
) -> TextEncoder | Tokenizer:
    """The study's own encoder, or under privacy a fixed one, or else one fitted here."""
    if tokenizer := tokenizer_of(study):
        return tokenizer.sized(sentences, study)
    inputs = study.encoding and study.encoding.inputs
    stored = getattr(inputs, "text", inputs)  # a table of text has one inside it
    if isinstance(stored, TextEncoder) and stored.characters == characters:
        return stored
    if not study.private:
        return TextEncoder.fit(sentences, characters)
    if characters:
        return TextEncoder((*RESERVED, *_ALPHABET), _PRIVATE_LENGTH, characters=True)
    numbers = (f"<{id}>" for id in range(len(RESERVED), _HASHED_TOKENS))
    return TextEncoder((*RESERVED, *numbers), _PRIVATE_LENGTH, hashed=True)
