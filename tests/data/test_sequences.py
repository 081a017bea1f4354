"""Token ids however they are padded, and windows of one text."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, strategies as st

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.windows import separated, windows_of
from fedfusion_jax.errors import InputError, InputWarning

END, WIDTH = 30, 9
SENTENCES = [[4, 5, 6], [7, 0, 8, 9], [0, 3], [1, 2, 3, 4, 5, 6, 7, 8], [9, 8, 7, 6]]


def padded(rows, filler, left=False):
    fill = [[filler] * (WIDTH - len(row)) for row in rows]
    return np.array([f + r if left else r + f for f, r in zip(fill, rows, strict=True)])


def pairs(data):
    """Each row's targets that count, with all the inputs before them, by the file's ids."""
    names = data.class_names
    return [
        ([int(names[token]) for token in x[: at + 1] if token], int(names[y[at]]))
        for x, y in zip(data.x, data.y, strict=True)
        for at in np.flatnonzero(y)
    ]


def expected(rows, first=1):
    return [(row[:at], row[at]) for row in rows for at in range(first, len(row))]


ENDED = [[*row, END] for row in SENTENCES]
IDS, LABELS = padded(ENDED, END), padded(ENDED, -100)


@pytest.mark.parametrize(
    ("x", "y", "targets"),
    [
        (IDS, LABELS, expected(ENDED)),
        (IDS[:, :-1], LABELS[:, 1:], expected(ENDED)),
        (IDS, None, expected(SENTENCES)),
        (IDS, IDS, expected(SENTENCES)),
        (ENDED, None, expected(ENDED)),
        (padded(ENDED, 31), None, expected(ENDED)),
        (padded(ENDED, 31, left=True), None, expected(ENDED)),
        (padded(ENDED, END, left=True), padded(ENDED, -100, left=True), expected(ENDED)),
        (IDS, np.where(np.arange(WIDTH) < 2, -100, LABELS), expected(ENDED, 2)),  # a prompt
        (padded(SENTENCES, 31), [END] * 5, expected(ENDED)),
        (
            padded([[4, 5, 0], [6, 0]], 0),
            padded([[4, 5, 0], [6, 0]], -100),
            expected([[4, 5, 0], [6, 0]]),
        ),
    ],
)
def test_every_real_token_is_a_target_and_no_padding(x, y, targets):
    data = from_arrays(x, y, x, y, task="next-token")
    assert pairs(data) == targets
    assert Encoding.from_json(json.loads(json.dumps(data.encoding.to_json()))) == data.encoding


def test_one_new_row_is_read_as_the_training_rows_were():
    data = from_arrays(padded(ENDED, 31), None, [[1, 2]], task="next-token")
    assert data.encode([[7, 0, 31]]).tolist() == [[7, 31, 0, 0, 0, 0, 0, 0]]
    assert data.class_names[31] == "0"
    with pytest.raises(InputError, match="token id 40"):
        data.encode([[7, 40]])


def test_under_privacy_no_row_decides_the_vocabulary_or_the_length():
    one, other = (
        from_arrays(rows, None, rows[:1], task="next-token", private=True)
        for rows in (SENTENCES[3:], [*SENTENCES[3:], [500, 501] * 99])
    )
    assert one.encoding == other.encoding and one.x.shape[1:] == other.x.shape[1:]


@given(st.integers(1, 12), st.booleans(), st.sampled_from(["ids", "characters", "words"]))
def test_no_place_of_a_text_is_on_two_sides(stride, shuffled, form):
    """Each token is its own place."""
    starts = np.concatenate([first + np.arange(0, 2000, stride) for first in (1000, 4000)])
    starts = np.random.default_rng(0).permutation(starts) if shuffled else starts
    x, y = starts[:, None] + np.arange(20), None
    if form == "characters":
        x, y = ["".join(map(chr, 0x4E00 + row)) for row in x], [*map(chr, 0x4E00 + starts + 20)]
    elif form == "words":
        x = [" ".join(map(str, row)) for row in x]
    data = from_arrays(x, y, client=starts > 3500, task="next-token")
    assert len(data.y_test) == pytest.approx(len(starts) / 5, abs=1)
    assert len(data.y) > 0.75 * len(starts) and set(data.client_test) == {0, 1}
    assert not {*data.y_test.ravel()} & {*data.x.ravel(), *data.y.ravel()} - {1}
    assert form == "ids" or (data.y_test == 1).all()  # no training window held the token
    tuning = data.validation_split(0.1)
    assert not {*tuning.y_test.ravel()} & {*tuning.x.ravel(), *tuning.y.ravel()}


@pytest.mark.parametrize("width", [9, 16])
def test_shuffled_windows_stay_apart_though_phrases_recur(width):
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice([*"abcdefgh"], 5)) + " " for _ in range(40)]
    text, starts = "".join(rng.choice(words, 500)), rng.permutation(2900)
    x = np.array([text[start : start + width] for start in starts], object)
    tested, dropped = separated(x, None, np.arange(2900) % 5 == 0)
    places = [{*(starts[rows, None] + range(width)).flat} for rows in (tested, ~tested & ~dropped)]
    assert all(places) and not places[0] & places[1]


@pytest.mark.parametrize("column", ["labels", "attention_mask"])
def test_a_tokeniser_s_columns_are_read_as_it_wrote_them(read, tmp_path, column):
    beside = LABELS if column == "labels" else (LABELS >= 0).astype(int)
    frame = pd.DataFrame({"input_ids": list(IDS), column: list(beside)})
    for name in ("train", "test"):
        frame.to_parquet(tmp_path / f"{name}.parquet")
    data = load(tmp_path, task="next-token")
    assert pairs(data) == expected(ENDED)
    np.testing.assert_array_equal(data.encoding.read(frame).y[:, :-1], data.y)
    classified = read(frame.assign(label=[0, 1, 0, 1, 0]).to_parquet(), "a.parquet")
    assert classified.x.dtype == np.int32 and classified.x.shape[1] == WIDTH


def test_named_groups_stay_whole_and_under_privacy_no_client_moves_anothers_rows():
    starts = (100 * np.arange(1, 21)[:, None] + np.arange(30)).ravel()
    x, text = starts[:, None] + np.arange(12), starts // 100
    data = from_arrays(x, None, group=text, task="next-token")
    assert (len(data.y), len(data.y_test)) == (480, 120)
    assert not {*data.x[:, 0] // 100} & {*data.x_test[:, 0] // 100}
    one, both = (
        from_arrays(x[:n], None, client=text[:n] > 10, task="next-token", private=True)
        for n in (300, 600)
    )
    np.testing.assert_array_equal(one.x, both.x[both.client == 0])
    assert not {*both.y_test.ravel()} & {*both.x.ravel()}


def test_rows_that_overlap_only_by_chance_are_no_windows():
    assert windows_of(np.random.default_rng(0).integers(1, 5, (600, 6))) is None


def test_a_given_test_set_that_overlaps_the_training_set_is_named():
    x = np.arange(1, 101)[:, None] + np.arange(12)
    with pytest.warns(InputWarning, match="50 of 50 test examples overlap"):
        from_arrays(x[::2], None, x[1::2], task="next-token")


def leaf(path, **texts):
    users = {
        user: {"x": [text[at : at + 20] for at in range(len(text) - 20)], "y": list(text[20:])}
        for user, text in texts.items()
    }
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"user_data": users}))
    return path


TEXT = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 400))


def test_a_speaker_with_too_little_text_only_trains(tmp_path):
    data = load(leaf(tmp_path / "a.json", ann=TEXT[:220], bob=TEXT[370:]), task="next-token")
    assert (np.bincount(data.client).tolist(), data.client_test.tolist()) == ([140, 10], [0] * 40)
    with pytest.raises(InputError, match="overlapping windows"):
        load(leaf(tmp_path / "a.json", bob=TEXT[370:]), task="next-token")


def test_test_users_who_never_train_are_unseen(tmp_path):
    leaf(tmp_path / "train" / "a.json", ann=TEXT[:100])
    leaf(tmp_path / "test" / "a.json", ann=TEXT[120:150], bob=TEXT[200:240])
    data = load(tmp_path, task="next-token")
    assert (data.client_names, data.unseen_clients) == (("ann", "bob"), ("bob",))
    assert data.client_test.tolist() == [0] * 10 + [1] * 20
