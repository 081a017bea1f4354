"""A table's text for a pretrained language model: one column, or a prompt and its response."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from fedfusion_jax import defaults
from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.encoding.tokenizer import RESPONSE, tokenizer_of
from fedfusion_jax.data.options import TableOptions
from fedfusion_jax.data.study import NEXT_TOKEN, Study
from fedfusion_jax.data.tables.cells import Table, clean
from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations import pretrained_3
from fedfusion_jax.textfiles import key

PROMPT = "prompt"
_RESPONSES = ("response", "completion")
# The start of a list of chat messages, written as JSON or by Python's repr.
_SERIALISED_CHAT = re.compile(
    r"""\[\s*\{(?=.*?["'](role|from)["']\s*:)(?=.*?["'](content|value)["']\s*:)"""
)


def reads_prompts(study: Study) -> bool:
    return study.task == NEXT_TOKEN and tokenizer_of(study) is not None


def _reject_chat_columns(table: Table, options: TableOptions) -> None:
    """Raise `InputError` if the prompt, the response or the text is a list of chat messages."""
    prompt = options.text_column or table.find(PROMPT) or "text"
    has_label = options.label_column != defaults.LABEL_COLUMN
    names = [prompt, *([options.label_column] if has_label else _RESPONSES)]
    keys = set(map(key, names if options.text_column else [PROMPT, *names]))
    columns = [name for file in table.files for name in file.nested if key(name) in keys]
    for column in filter(None, map(table.find, names)):
        cells = list(filter(None, table.cells(column).values))
        if cells and all(map(_SERIALISED_CHAT.match, cells)):
            columns.append(column)
    if columns:
        raise InputError(
            f"{table.source} has chat messages or other nested records in "
            f"{listed(list(dict.fromkeys(columns)))}, and no chat template is applied. Write the "
            f"prompt and the response as plain text, in the columns prompt and completion."
        )


def with_prompt(table: Table, options: TableOptions) -> tuple[TableOptions, list[str]]:
    """`options` with any prompt as their text column, and the column of its response."""
    if not pretrained_3.is_active():
        _reject_chat_columns(table, options)
    if options.label_column != defaults.LABEL_COLUMN:
        response: str | None = table.require(options.label_column)
    else:
        response = next(filter(None, map(table.find, _RESPONSES)), None)
    usual = table.find(PROMPT) or "text"
    prompt = table.find(options.text_column or usual)
    if not response or prompt in (None, response):
        return options, []
    return dataclasses.replace(options, text_column=prompt), [response]


def as_written(table: Table, column: str, responses: Sequence[str]) -> np.ndarray:
    """Each row's text with its line breaks and indents, and then its response if there is one."""

    def texts(name: str | None) -> list[str]:
        cells = table.columns[name].to_pylist() if name else [""] * len(table)
        plain = (cell if isinstance(cell, str) else clean(cell) for cell in cells)
        composed = (unicodedata.normalize("NFC", text) for text in plain)
        return [text.replace("\r\n", "\n").replace(RESPONSE, " ").strip() for text in composed]

    rows = zip(texts(column), *(texts(table.find(name)) for name in responses), strict=True)
    return np.array(list(map(RESPONSE.join, rows)), object)
