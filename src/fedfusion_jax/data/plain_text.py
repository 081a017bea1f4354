"""Plain text for predicting the next character or token, with a client for each speaker or file."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fedfusion_jax.data.checks import read_text
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.encoding.tokenizer import tokenizer_of
from fedfusion_jax.data.examples import Arrays, labelled
from fedfusion_jax.data.folders import DataFile
from fedfusion_jax.data.sequences import next_token, windows
from fedfusion_jax.data.study import SEQUENCE_LENGTH, Study
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import split_lines

_SPACES = str.maketrans("\xa0\u202f", "  ", "\u200b\ufeff")
_SPEECH = re.compile(r"\s*([^\s:][^\n:]{0,39}):(?:\s|$)(.*)", re.DOTALL)


def load_plain_text(files: Sequence[DataFile], study: Study) -> Dataset:
    length = study.sequence_length or SEQUENCE_LENGTH
    cut = tokenizer.windows if (tokenizer := tokenizer_of(study)) else windows
    notes: list[str] = []
    pieces: dict[str, list[tuple[str | None, str]]] = {}
    spellings: dict[str, str] = {}
    for file in files:
        text = _tidy(read_text(file.path, notes))
        parts = (not file.site and _by_speaker(text, spellings)) or {file.site: text}
        found = [(name, piece) for name, part in parts.items() for piece in cut(part, length)]
        if not found:
            raise InputError(f"{file.path} holds no text to predict. Add some, or remove the file.")
        pieces.setdefault("_test" if file.test else "", []).extend(found)
    if spellings:
        notes.append("Each speaker, named before a colon at the start of a speech, is a client.")
    arrays: Arrays = {}
    for suffix, found in pieces.items():
        arrays[f"x{suffix}"] = np.array([piece for _, piece in found], object)
        arrays[f"y{suffix}"] = np.zeros(len(found), np.int32)
        if all(name for name, _ in found):
            arrays[f"client{suffix}"] = np.array([name for name, _ in found], object)
    data = next_token(
        labelled(arrays, study), dataclasses.replace(study, sequence_length=length), characters=True
    )
    return data.with_features(data.x, data.x_test, notes)


def normalise_characters(text: str) -> str:
    """Return `text` with composed accents, plain spaces and no zero-width characters."""
    return unicodedata.normalize("NFC", text).translate(_SPACES)


def _tidy(text: str) -> str:
    """Text without what an editor may change: line ends, kinds of space, the form of accents."""
    lines = split_lines(normalise_characters(text))
    return "\n".join(map(str.rstrip, lines)).strip("\n")


def _by_speaker(text: str, spellings: dict[str, str]) -> dict[str | None, str]:
    """All that each speaker says, if most paragraphs or else most lines open with a name."""
    lines = [line for line in text.split("\n") if line]
    inline = sum(bool((match := _SPEECH.match(line)) and match[2]) for line in lines)
    units = lines if 2 * inline > len(lines) else re.split(r"\n{2,}", text)
    matches = [_SPEECH.match(unit) for unit in units]
    if len(units) < 2 or 2 * sum(map(bool, matches)) <= len(units):
        return {}
    speeches: dict[str | None, list[str]] = {}
    speaker = None
    for unit, match in zip(units, matches, strict=True):
        if match:
            speaker = spellings.setdefault(match[1].strip().casefold(), match[1].strip())
        if speaker and (words := (match[2] if match else unit).strip()):  # a title has no speaker
            speeches.setdefault(speaker, []).append(words)
    return {name: "\n".join(said) for name, said in speeches.items()}
