"""Several text columns, and chat-format columns, for a pretrained model's tokeniser."""

import json

import pandas as pd
import pytest

import fedfusion_jax as ff
from tests.models.tiny_checkpoints import WORDS, write_llama

SENTENCES = [f"{a} {b} is very {c}" for a in WORDS[4:7] for b in WORDS[7:10] for c in WORDS[10:]]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return ff.load_pretrained(write_llama(tmp_path_factory.mktemp("llama"))).preprocessor


def make_chats(role):
    return [[{"role": role, "content": sentence}] for sentence in SENTENCES]


def test_three_text_columns_are_rejected_and_two_are_found_by_name(tokenizer, tmp_path):
    columns = {"context": SENTENCES, "question": SENTENCES[::-1], "answer": sorted(SENTENCES)}
    table = pd.DataFrame(columns).assign(label=["yes", "no"] * 18)
    table.to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(ff.InputError, match=r"context.*question.*answer.*--ignore-columns"):
        ff.load(path, preprocessor=tokenizer)
    data = ff.load(path, preprocessor=tokenizer, ignore_columns=["context"])
    (row,) = data.encode([{"answer": "dog", "question": "red cat"}])
    assert [tokenizer.names[token_id] for token_id in row if token_id] == ["red", "cat", "dog"]


@pytest.mark.parametrize(
    ("columns", "options", "name"),
    [
        ({"prompt": make_chats("user"), "completion": make_chats("assistant")}, {}, "prompt"),
        ({"prompt": make_chats("user"), "text": SENTENCES}, {}, "prompt"),
        ({"prompt": SENTENCES, "completion": make_chats("assistant")}, {}, "completion"),
        (
            {"question": SENTENCES, "response": make_chats("assistant")},
            {"text_column": "question"},
            "response",
        ),
        ({"messages": make_chats("user")}, {}, "messages"),
        (
            {"messages": make_chats("user"), "label": [0, 1] * 18},
            {"task": "classification"},
            "messages",
        ),
        (
            {"prompt": SENTENCES, "completion": list(map(json.dumps, make_chats("assistant")))},
            {},
            "completion",
        ),
        (
            {"messages": list(map(repr, make_chats("user")))},
            {"text_column": "messages"},
            "messages",
        ),
    ],
)
def test_chat_columns_are_rejected_by_name(columns, options, name, tokenizer, tmp_path):
    pd.DataFrame(columns).to_parquet(path := tmp_path / "table.parquet")
    with pytest.raises(ff.InputError, match=rf"(?=.*'{name}')(?=.*chat messages)"):
        ff.load(path, preprocessor=tokenizer, **{"task": "next-token"} | options)
