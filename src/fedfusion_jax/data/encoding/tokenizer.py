"""Text as a pretrained model's token ids. 0 is padding, and its own token 0 follows its last."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedfusion_jax.data.checks import check_size, listed
from fedfusion_jax.data.study import NEXT_TOKEN, Study
from fedfusion_jax.errors import InputError

RESPONSE = "\x1f"
"""Stands between a prompt and its response, so that the two are one example."""
_MOST_TOKENS, _PRIVATE_TOKENS = 512, 128  # unless the length is given
_WHOLE = 0.99  # the share of the training texts that are not cut
_AT_ONCE = 1024

Text = str | Sequence[str] | Mapping[str, str]
"""One text, a pair of texts, or a table row's texts by column."""
Texts = Sequence[Any] | np.ndarray


@functools.lru_cache(2)
def _parsed(definition: str) -> Any:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    tokenizer.no_padding()
    return tokenizer


@functools.lru_cache(2)
def _tokens(definition: str, size: int) -> tuple[str, ...]:
    ids = [[id] for id in (*range(1, size), 0)]
    return ("<padding>", *_parsed(definition).decode_batch(ids, skip_special_tokens=False))


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """Gives each text's first `length` ids, with its special tokens, padded at the end with 0.

    A pair of texts is encoded with the tokeniser's pair template. With `token_types`, its row has
    one more column, for a 0 before the first token of type 1.
    """

    definition: str = dataclasses.field(repr=False)  # the text of a tokenizer.json
    size: int  # the model's own ids are below this
    longest: int  # the most tokens that the model takes
    end: int | None = None  # the token that ends a text
    length: int = 0  # until it is `sized`
    # The defaults below describe the tokenisers that format 3 stored, which joined text columns.
    segments: Literal["joined", "single", "pair"] = "joined"
    token_types: bool = False  # whether the model embeds the token types of a pair
    truncation_side: str = "right"

    @classmethod
    def read(cls, path: Path, size: int, longest: int, end: int | None) -> "Tokenizer":
        try:
            tokenizer = _parsed(definition := path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises no narrower class
            raise InputError(
                f"{path} is truncated or damaged ({error}). Download or save it again."
            ) from None
        if (tokens := tokenizer.get_vocab_size()) > size:
            raise InputError(
                f"{path} has {tokens} tokens, and the model only {size}. Use the model's own."
            )
        return cls(definition, size, longest, end if end in range(size) else None, 0, "single")

    @property
    def names(self) -> tuple[str, ...]:
        """What each id stands for."""
        return _tokens(self.definition, self.size)

    def describe(self) -> str:
        subject = "Each pair of texts" if self.segments == "pair" else "Text"
        return (
            f"{subject} is read by the model's tokeniser, and cut to {self.length} tokens. "
            f"--sequence-length changes that."
        )

    def sized(self, texts: Iterable[Text], study: Study) -> "Tokenizer":
        """With the study's length, or its own, or one that holds nearly all of `texts` whole."""
        texts = list(texts)
        if self.segments == "joined" or not texts:
            return self._fit_length(texts, study)
        is_single = isinstance(texts[0], str)
        tokenizer = dataclasses.replace(self, segments="single" if is_single else "pair")
        return tokenizer._fit_length(texts, study)

    def _fit_length(self, texts: Texts, study: Study) -> "Tokenizer":
        length = study.sequence_length or self.length
        if not length and study.private:
            length = min(_PRIVATE_TOKENS, self.longest)
        elif not length:
            counts = [len(ids) - ids.count(0) for ids in self._ids(texts)]
            length = int(np.quantile(counts, _WHOLE, method="higher"))
            length = min(length + (study.task == NEXT_TOKEN), _MOST_TOKENS, self.longest)
            length = max(length, self._special + 1)
        if not self._special < length <= self.longest:
            raise InputError(
                f"sequence_length is {length}, but this model takes from {self._special + 1} to "
                f"{self.longest} tokens. Change it, or leave it out."
            )
        return dataclasses.replace(self, length=length)

    @property
    def _special(self) -> int:
        return _parsed(self.definition).num_special_tokens_to_add(self.segments == "pair")

    def _to_input(self, text: Any) -> str | tuple[str, ...]:
        """Return one example as the `tokenizers` library takes it: a string, or a pair."""
        is_pair = self.segments == "pair"
        if isinstance(text, Mapping):
            if self.segments != "joined" and len(text) > 2:
                raise InputError(
                    f"The tokeniser takes one text or a pair, but there are {len(text)} text "
                    f"columns: {listed(list(text))}. Name all but two in --ignore-columns, choose "
                    f"one with --text-column, or join columns in the file."
                )
            text = tuple(text.values()) if is_pair else " ".join(text.values())
        parts = list(text) if isinstance(text, tuple | list | np.ndarray) and is_pair else [text]
        if len(parts) != 1 + is_pair or not all(isinstance(part, str) for part in parts):
            raise InputError(
                "The examples are pairs of texts. Give a table with both columns, or two strings "
                "for each."
                if is_pair
                else "The examples are text. Give a list with a string for each."
            )
        parts = [part.replace(RESPONSE, "\n") for part in parts]
        return tuple(parts) if is_pair else parts[0]

    @property
    def _marks_types(self) -> bool:
        return self.token_types and self.segments == "pair"

    def _to_ids(self, encoding: Any) -> list[int]:
        """Return the model's ids for one of the library's encodings."""
        ids = [id or self.size for id in encoding.ids]
        if self._marks_types and any(types := encoding.type_ids):
            start = types.count(0)
            if not start or set(types[start:]) != {1}:
                raise InputError(
                    "The pair template in tokenizer.json must give token type 0 and then token "
                    "type 1. Choose one text with --text-column, or another model."
                )
            ids.insert(start, 0)
        return ids

    def _ids(self, texts: Texts, most: int | None = None, special: bool = True) -> list[list[int]]:
        tokenizer, rows = _parsed(self.definition), list[list[int]]()
        if most:
            tokenizer.enable_truncation(most, direction=self.truncation_side)
        else:
            tokenizer.no_truncation()
        for start in range(0, len(texts), _AT_ONCE):
            batch = list(map(self._to_input, texts[start : start + _AT_ONCE]))
            encoded = tokenizer.encode_batch_fast(batch, add_special_tokens=special)
            rows += map(self._to_ids, encoded)
        return rows

    @property
    def _ending(self) -> list[int]:
        return [] if self.end is None else [self.end or self.size]

    def _padded(self, rows: list[list[int]], width: int) -> np.ndarray:
        check_size("The token ids", 4 * len(rows) * width)
        padded = np.zeros((len(rows), width), np.int32)
        for place, row in zip(padded, rows, strict=True):
            row = row[:width] or self._ending  # so that an empty text is not all padding
            place[: len(row)] = row
        return padded

    def __call__(self, texts: Texts) -> np.ndarray:
        texts = [texts] if isinstance(texts, str) else texts
        return self._padded(self._ids(texts, self.length), self.length + self._marks_types)

    def whole(self, texts: Texts) -> np.ndarray:
        """`(texts, length + 1)` for next-token, with the end token. A prompt's ids are negative.

        A long prompt loses its start, so that its response keeps at least half of the row.
        """
        width, rows = self.length + 1, []
        parts = [text.partition(RESPONSE) for text in texts]
        firsts = self._ids([first + mark for first, mark, _ in parts])
        responses = self._ids([response for *_, response in parts], special=False)
        for (_, paired, _), first, response in zip(parts, firsts, responses, strict=True):
            response += self._ending if response or not paired else []
            if paired:
                room = max(width - len(response), width // 2)
                first = [-id for id in self._last(first, room)]
            rows.append(first + response)
        return self._padded(rows, width)

    def _last(self, ids: list[int], count: int) -> list[int]:
        """The last `count` of a text's ids, but for any special token that opens it."""
        kept = min(self._special, count - 1)
        return ids if len(ids) <= count else ids[:kept] + ids[kept - count :]

    def endings(self, texts: Texts) -> np.ndarray:
        """The inputs up to the end of each text, or of its prompt."""
        rows = self._ids(["".join(text.partition(RESPONSE)[:2]) for text in texts])
        return self._padded([self._last(row, self.length) for row in rows], self.length)

    def windows(self, text: str, length: int) -> list[str]:
        """Pieces of a long text that each fill a row of `length` inputs and one more token."""
        tokenizer, step = _parsed(self.definition), max(length - self._special, 1)
        tokenizer.no_truncation()
        spans = tokenizer.encode(text, add_special_tokens=False).offsets
        pieces = (spans[start : start + step + 1] for start in range(0, len(spans) - 1, step))
        return [text[piece[0][0] : piece[-1][1]] for piece in pieces]


def tokenizer_of(study: Study) -> Tokenizer | None:
    """The one in the study's encoding, or else its preprocessor if that is one."""
    inputs = study.encoding and study.encoding.inputs
    offered = getattr(inputs, "text", inputs), study.preprocessor  # a table has one inside it
    return next((each for each in offered if isinstance(each, Tokenizer)), None)
