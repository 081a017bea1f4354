"""Text, prompts and responses as a pretrained model's token ids."""

import dataclasses
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given, strategies as st

import fedfusion_jax as ff
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.encoding.tokenizer import RESPONSE, Tokenizer
from tests.models.tiny_checkpoints import WORDS, write_table, write_tokenizer

START, END = len(WORDS), 2  # the start token's own id is 0
RED, GREEN, BLUE, CAT, DOG = range(4, 9)


def read(folder, template):
    write_tokenizer(folder, template)
    return Tokenizer.read(folder / "tokenizer.json", len(WORDS), 32, END)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read(tmp_path_factory.mktemp("tokenizer"), "<s> $A")


def test_a_cut_text_keeps_its_special_tokens(tmp_path):
    encoder = dataclasses.replace(read(tmp_path, "<s> $A </s>"), length=4)
    rows = [[START, RED, GREEN, END], [START, CAT, END, 0], [START, END, 0, 0]]
    assert encoder(["red green blue", "cat", ""]).tolist() == rows
    assert [encoder.names[id] for id in (0, RED, START)] == ["<padding>", "red", "<s>"]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("prompt,response", {}),
        ("Prompt,Completion", {}),
        ("question,answer", {"text_column": "question", "label_column": "answer"}),
    ],
)
def test_only_the_response_and_its_end_are_targets(header, columns, tokenizer, tmp_path):
    (tmp_path / "train.csv").write_text(f'{header}\n"red\ngreen",cat dog\nblue,\nblue,dog\n')
    (tmp_path / "test.csv").write_text(f"{header}\nred red green green blue blue,cat\n")
    data = ff.load(
        tmp_path, task="next-token", preprocessor=tokenizer, sequence_length=5, **columns
    )
    assert data.x.tolist() == [[START, RED, GREEN, CAT, DOG], [START, BLUE, DOG, END, 0]]
    assert data.y.tolist() == [[0, 0, CAT, DOG, END], [0, DOG, END, 0, 0]]
    assert data.x_test.tolist() == [[START, GREEN, BLUE, BLUE, CAT]]
    assert data.y_test.tolist() == [[0, 0, 0, CAT, END]]

    stored = Encoding.from_json(json.loads(json.dumps(data.encoding.to_json())))
    np.testing.assert_array_equal(stored.read(tmp_path / "test.csv").y, data.y_test)
    for prompts in (["red"], [{header.partition(",")[0]: "red"}]):
        rows = stored.read(prompts)
        assert (rows.endings.tolist(), rows.labelled.any()) == ([[START, RED, 0, 0, 0]], False)


@pytest.mark.parametrize(
    ("content", "task", "cause"),
    [
        ("prompt,response\nred,cat\nred, blue,dog\n", "next-token", "line 3: the row has 3 cells"),
        ("text,id\nred,1\nred, blue,2\n", "next-token", "line 3: the row has 3 cells"),
        ("question,answer\nred,cat\n", "next-token", "no column 'text'"),
        ("prompt,response\nred,cat\n", "classification", "use --task next-token"),
    ],
)
def test_a_table_of_prompts_is_refused_with_its_cause(content, task, cause, tokenizer, tmp_path):
    (path := tmp_path / "table.csv").write_text(content)
    with pytest.raises(ff.InputError, match=cause):
        ff.load(path, task=task, preprocessor=tokenizer)


def test_a_tables_text_reaches_the_tokeniser_as_written(tmp_path):
    texts = ["a\n  b", "a\uff0cb", "a, b"]
    letters = {letter: id for id, letter in enumerate(["?", *sorted(set("".join(texts)))])}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])).save(str(tmp_path / "letters.json"))
    tokenizer = Tokenizer.read(tmp_path / "letters.json", len(letters), 32, None)
    rows = "".join(f'"{text}",{label}\n' for text, label in zip(texts, "xyx", strict=True))
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).write_text(f"text,label\n{rows}", "utf-8")
    data = ff.load(tmp_path, text_column="text", preprocessor=tokenizer)
    assert ["".join(tokenizer.names[id] for id in row if id) for row in data.x] == texts
    for raw in (texts, tmp_path / "test.csv"):
        np.testing.assert_array_equal(data.encoding.read(raw).x, data.x)


TEXT = st.lists(st.sampled_from(WORDS[4:]), min_size=1, max_size=12)


@given(TEXT, TEXT, st.integers(2, 16))
def test_a_long_prompt_never_crowds_out_its_response(tokenizer, prompt, response, length):
    text = " ".join(prompt) + RESPONSE + " ".join(response)
    (row,) = dataclasses.replace(tokenizer, length=length).whole([text])
    targets, wanted = row[row > 0].tolist(), [*map(WORDS.index, response), END]
    assert targets == wanted[: len(targets)]
    assert len(targets) >= min(len(wanted), (length + 1) // 2)
    assert -row[row < 0][-1] == WORDS.index(prompt[-1])


def test_each_token_of_a_plain_text_is_a_target(tokenizer, tmp_path):
    ids = np.random.default_rng(0).integers(4, len(WORDS), 200)
    for name, part in {"train": ids[:150], "test": ids[150:]}.items():
        (tmp_path / f"{name}.txt").write_text(" ".join(WORDS[id] for id in part))
    data = ff.load(tmp_path, task="next-token", preprocessor=tokenizer, sequence_length=16)
    later = data.y[:, 1:]  # a row's first token ended the row before
    assert later[later > 0].tolist() == [*ids[1:150], END]


def test_under_privacy_no_example_sets_the_length(tokenizer, tmp_path):
    options = {"text_column": "prompt", "label_column": "response", "preprocessor": tokenizer}
    options |= {"classes": ["cat", "dog", "bird"]}
    path = write_table(tmp_path / "table.csv")
    assert [ff.load(path, **options, private=p).x.shape[1] for p in (False, True)] == [6, 32]
    with pytest.raises(ff.InputError, match="takes from 2 to 32 tokens"):
        ff.load(path, **options, sequence_length=33)
