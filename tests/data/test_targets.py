"""The data of the tasks other than classification."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError

PLAY = """\
A PLAY

Ann:
Who goes there?
Speak.

Old Bob:
A friend: Bob.

ANN:
Come in, then.
"""


@pytest.mark.parametrize("shape", [(), (1,), (3,)])
def test_regression_targets_keep_their_shape_and_units(shape):
    x, slope = np.arange(50.0), np.full(shape, -100.5)
    data = from_arrays(x, np.multiply.outer(x, slope), client=x % 5, task="regression")
    tuning = data.validation_split(10)
    for rows, y in ((data.x, data.y), (data.x_test, data.y_test), (tuning.x, tuning.y)):
        expected = np.multiply.outer(rows[:, 0], slope).astype(np.float32)
        np.testing.assert_array_equal(y, expected, strict=True)
    assert (data.task, data.classes) == ("regression", slope.size)
    assert np.bincount(data.client_test).tolist() == [2] * 5


def test_regression_columns_of_a_table(read):
    table = "a;price;tax\n" + "".join(f"{i};{i}.000,5 €;{i}\n" for i in range(1, 11))
    data = read(table, task="regression", label_column="Price, tax")
    assert (data.class_names, data.x.shape) == (("price", "tax"), (8, 1))
    np.testing.assert_array_equal(data.y[:, 0], 1000 * data.y[:, 1] + 0.5)
    assert read(table, task="regression", label_column="price").y.shape == (8,)
    with pytest.raises(InputError, match=r"could be 1200 or 1\.2"):
        read('a,label\n1,"1,200"\n2,"3,400"\n', task="regression")


def test_multilabel_from_columns_from_lists_and_from_arrays(read):
    y = [[1, 1], [0, 1], [0, 0], [1, 0], [1, 1]]
    columns = "a,cough,fever\n1,yes,1\n2,No,1.0\n3,no,0\n4,TRUE,0\n5,1,1\n"
    lists = "a,label\n1,cough|fever\n2,Fever\n3,\n4,['cough']\n5,\"fever, cough\"\n"
    data = read(columns, task="multilabel", label_column="cough,fever")
    assert data.class_names == ("cough", "fever")
    assert read(lists, task="multilabel").fingerprint() == data.fingerprint()
    arrays = from_arrays(np.arange(5.0), y, task="multilabel")
    np.testing.assert_array_equal(arrays.y, np.float32(y)[arrays.x[:, 0].astype(int)], strict=True)
    np.testing.assert_array_equal(data.y, arrays.y, strict=True)
    with pytest.raises(InputError, match="line 3, column 'cough': 'maybe' is not 0 or 1"):
        read(columns.replace("No", "maybe"), task="multilabel", label_column="cough,fever")
    with pytest.raises(InputError, match="lists of 0 and 1, of different lengths"):
        read("a,label\n1,0|1|0\n2,\n3,1|1|0\n", task="multilabel")


@pytest.mark.parametrize(
    ("suffix", "row"),
    [(".csv", list), (".csv", np.float32), (".parquet", list), (".parquet", np.flatnonzero)],
)
def test_a_data_frames_lists_are_a_0_or_1_for_each_label_or_the_labels_numbers(
    suffix, row, tmp_path
):
    y = [[1, 1, 0], [0, 1, 0], [0, 0, 0], [1, 0, 1], [1, 1, 1]]
    frame, path = pd.DataFrame({"a": range(5), "label": map(row, y)}), tmp_path / f"data{suffix}"
    getattr(frame, f"to_{suffix[1:]}")(path, index=False)
    expected = from_arrays(np.arange(5.0), y, task="multilabel")
    data = load(path, task="multilabel")
    assert (data.y.tolist(), data.class_names) == (expected.y.tolist(), ("0", "1", "2"))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ([[3, 4, 5, 6], [7, 8, 0, 0]], None),
        ([[3, 4, 5, 6], [7, 8]], None),
        ([[3, 4, 5], [7, 8, 0]], [[4, 5, 6], [8, 0, 0]]),
        ([[3, 4, 5], [7, 8, 0]], [[4, 5, 6], [8, -100, -100]]),
        ([[3, 4, 5, 6], [7, 8, 0, 0]], [[3, 4, 5, 6], [7, 8, -100, -100]]),
        ([[3, 4, 5], [7, 0, 0]], [6, 8]),
    ],
)
def test_token_ids_in_each_usual_form(x, y):
    data = from_arrays(x, y, [[9, 3]], task="next-token")
    np.testing.assert_array_equal(data.x, np.int32([[3, 4, 5], [7, 8, 0]]), strict=True)
    np.testing.assert_array_equal(data.y, np.int32([[4, 5, 6], [8, 0, 0]]), strict=True)
    assert (data.y_test.tolist(), data.vocabulary_size, data.classes) == ([[3, 0, 0]], 10, 10)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(22, 200), st.integers(1, 20))
def test_every_token_of_a_stream_is_a_target_once(tokens, length):
    data = from_arrays(np.arange(1, tokens + 1), None, task="next-token", sequence_length=length)
    x, y = np.concatenate([data.x, data.x_test]), np.concatenate([data.y, data.y_test])
    assert sorted(y[y > 0]) == list(range(2, tokens + 1))
    assert x.shape[1] == length and (x[y > 0] == y[y > 0] - 1).all()


def test_0_inside_a_sequence_is_a_token():
    data = from_arrays([[1, 0, 2]], None, [[2, 1, 1]], task="next-token")
    assert [data.class_names[token] for token in data.y[0]] == ["0", "2"]


def test_sentences_use_the_words_of_the_training_set(read):
    data = from_arrays(["a b c", "b a"], None, ["a z b"], task="next-token")
    assert data.class_names == ("<padding>", "<unknown>", "a", "b", "c")
    assert (data.x.tolist(), data.y.tolist()) == ([[2, 3], [3, 2]], [[3, 4], [2, 0]])
    assert (data.y_test.tolist(), data.encode(["c"]).tolist()) == ([[1, 3]], [[4, 0]])
    table = read("client,text\n" + "ann,a b c\nbob,b a\n" * 5, task="next-token")
    assert {(k, *y) for k, y in zip(table.client, table.y, strict=True)} == {(0, 3, 4), (1, 2, 0)}


@pytest.mark.parametrize(
    "content",
    [
        PLAY,
        PLAY.replace(" ", "\xa0"),
        PLAY.replace("\n", " \r\n").encode("utf-16"),
        PLAY.replace(":\n", ": ").replace("\n\n", "\n"),
    ],
)
def test_a_play_is_split_by_speaker_into_characters(read, content):
    data = read(content, "play.txt", task="next-token", sequence_length=20, test_fraction=0.01)
    assert data.client_names == ("Ann", "Old Bob")
    said = [(0, "Who goes there?\nSpeak"), (0, "k.\nCome in, then."), (1, "A friend: Bob.")]
    ids = {character: at for at, character in enumerate(data.class_names)}
    expected = {
        (k, *[ids.get(c, 1) for c in text[1:]], *[0] * (21 - len(text))) for k, text in said
    }
    rows = np.column_stack([[*data.client, *data.client_test], [*data.y, *data.y_test]])
    assert set(map(tuple, rows.tolist())) == expected


def test_prose_has_no_clients_but_a_folder_has_one_for_each_file(read, tmp_path):
    assert (
        read("It was late.\n\nNote: dark.\n\nThe end." * 9, "a.txt", task="next-token").client
        is None
    )
    read(PLAY * 3, "b.txt", task="next-token")
    assert load(tmp_path, task="next-token").client_names == ("a", "b")


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        ([1, 2], [0.5, np.nan], {"task": "regression"}, r"y\[1\] is nan"),
        ([1, 2], ["a", "b"], {"task": "regression"}, "not all numbers"),
        ([1, 2], [[0, 1], [-1, 1]], {"task": "multilabel"}, r"y\[1, 0\] is -1, not 0 or 1"),
        ([1, 2], [0, 1], {"task": "multilabel"}, "a column for each"),
        ([[1, 2], [3, -4]], None, {"task": "next-token"}, r"x\[1, 1\] is -4"),
        ([[1, 2], [3, 4]], [[5, 5], [5, 5]], {"task": "next-token"}, "not x shifted"),
        (["a b", "c d"], [0, 1], {"task": "next-token"}, "follow from the text"),
        (["a", "c"], None, {"task": "next-token"}, "second token"),
        ([1, 2], None, {}, "needs y"),
        ([1, 2], [0, 1], {"task": "regresion"}, "Did you mean regression"),
        ([1, 2], [0, 1], {"sequence_length": 3}, "needs the task next-token"),
        ([1, 2], [0, 1], {"holdout_clients": ["a"]}, "names its clients"),
    ],
)
def test_bad_targets_are_explained(x, y, options, message):
    with pytest.raises(InputError, match=message):
        from_arrays(x, y, **options)
