"""An encoding is fitted once, and gives new examples what it gave the old."""

import dataclasses
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.errors import InputError

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"r{n}" for n in range(40)],
        "dose": RNG.uniform(1, 3, 40).round(3),
        "weight": np.where(np.arange(40) % 7, RNG.uniform(60, 80, 40).round(1), np.nan),
        "day": pd.date_range("2024-01-01", periods=40).strftime("%d/%m/%Y"),
        "ward": RNG.choice(["day", "night"], 40),
        "label": ["ill", "well"] * 20,
    }
)


def stored(data):
    encoding = Encoding.from_json(json.loads(json.dumps(data.encoding.to_json(), allow_nan=False)))
    assert encoding == data.encoding
    return encoding


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    FRAME[:20].to_csv(folder / "train.csv", index=False, sep=";", decimal=",")
    FRAME[20:].to_csv(folder / "test.csv", index=False)
    data = load(folder)
    return data, stored(data), tmp_path_factory.mktemp("new") / "new.csv"


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.permutations([*FRAME]), st.lists(st.integers(0, 39), min_size=1), st.booleans())
def test_any_rows_in_any_order_of_columns_are_encoded_as_in_the_run(study, order, rows, saved):
    data, encoding, path = study
    frame = FRAME.iloc[rows][order]
    frame.to_csv(path, index=False, sep=";", decimal=",")
    new = encoding.read(path if saved else frame)
    np.testing.assert_array_equal(new.x, np.concatenate([data.x, data.x_test])[rows])
    assert (new.id_name, new.ids.tolist()) == ("id", [f"r{n}" for n in rows])
    assert new.y.tolist() == [n % 2 for n in rows] and new.labelled.all()


def test_what_is_new_in_a_row_is_marked(study):
    changed = {"dose": [2, 2000, 3.2], "ward": ["day", "DAY", "icu"], "label": ["WELL", None, "?!"]}
    new = study[1].read(FRAME[:3].assign(**changed))
    assert {column: rows.tolist() for column, rows in new.outside.items()} == {"dose": [0, 1, 0]}
    assert {column: rows.tolist() for column, rows in new.unknown.items()} == {"ward": [0, 0, 1]}
    assert (new.labelled.tolist(), new.y[0], new.x[2, 3:5].tolist()) == ([1, 0, 0], 1, [0, 0])
    bare = study[1].read(FRAME[:3].drop(columns=["id", "label"]))
    assert (bare.y, bare.id_name, bare.ids.tolist()) == (None, "row", [1, 2, 3])
    for name, title in (("ID", "id"), ("visit_id", "visit_id")):
        renamed = study[1].read(FRAME[:2].rename(columns={"id": name}))
        assert (renamed.id_name, renamed.ids.tolist()) == (title, ["r0", "r1"])
    with pytest.raises(InputError, match="no column 'ward'"):
        study[1].read(FRAME.drop(columns="ward"))


def test_a_later_batch_is_encoded_by_the_earlier_one(study, read):
    first, encoding, _ = study
    later = FRAME[FRAME.columns[::-1]].assign(dose=FRAME.dose + 10, label="well", extra=1)
    data = read(later.to_csv(index=False), encoding=encoding)
    notation = dataclasses.replace(encoding.inputs.notation, decimal=".")  # the later file's
    assert data.encoding.inputs == dataclasses.replace(encoding.inputs, notation=notation)
    assert data.class_names == ("ill", "well")
    dose = np.concatenate([data.x, data.x_test])[:, 0]
    expected = (later.dose - FRAME.dose[:20].mean()) / FRAME.dose[:20].std(ddof=0)
    np.testing.assert_allclose(np.sort(dose), np.sort(expected), rtol=1e-6)
    assert {*data.y} == {1} and data.input_names == first.input_names
    other = read(later.assign(label=[1, 2, 3, 4] * 10).to_csv(index=False), encoding=encoding)
    assert other.class_names == ("1", "2", "3", "4")


def test_a_later_batch_keeps_the_target_s_scale_and_the_vocabulary():
    first = from_arrays(["a b", "b c"], [10, 30], ["a"], [0], task="regression")
    later = from_arrays(["c z"], [50], ["b"], [0], task="regression", encoding=stored(first))
    assert later.x.tolist() == [[4, 1]] and later.target.standardised(later.y).tolist() == [3]


@pytest.mark.parametrize("new", ["7,1,3\n8,2,0\n", "7,1\n8,2\n", "b,a\n1,7\n2,8\n"])
def test_a_new_file_needs_neither_a_header_nor_labels(read, tmp_path, new):
    rows = "".join(f"{n},{n % 3},{n % 4}\n" for n in range(20))
    data = read(rows, columns=["a", "b", "label"], label_threshold=1)
    (tmp_path / "new.csv").write_text(new)
    found = stored(data).read(tmp_path / "new.csv")
    np.testing.assert_array_equal(found.x, data.encode([{"a": 7, "b": 1}, {"a": 8, "b": 2}]))
    assert found.y is None if new.count(",") < 4 else found.y.tolist() == [1, 0]


def test_sentences_arrays_and_images(tmp_path):
    text = stored(from_arrays(["good film", "bad film"], ["up", "down"], ["film"], ["up"]))
    (tmp_path / "a.txt").write_text("Good, film\n\nbad\n")
    for raw in (
        ["Good, film", "bad"],
        tmp_path / "a.txt",
        pd.DataFrame({"text": ["good ,", "bad"]}),
    ):
        assert text.read(raw).x.tolist() == [[4, 1], [3, 0]]
    pixels = RNG.integers(0, 256, (6, 4, 4), np.uint8)
    np.savez(tmp_path / "a.npz", x=pixels, y=[5, 7] * 3)
    new = stored(load(tmp_path / "a.npz")).read(tmp_path / "a.npz")
    assert (new.x[..., 0] == pixels).all() and new.y.tolist() == [0, 1] * 3
    for n, image in enumerate(pixels):
        (tmp_path / "pets" / ["cat", "dog"][n // 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "pets" / ["cat", "dog"][n // 3] / f"{n}.png")
    new = stored(load(tmp_path / "pets")).read(tmp_path / "pets")
    assert (new.x[..., 0] == pixels).all() and new.y.tolist() == [0, 0, 0, 1, 1, 1]
    assert (new.id_name, new.ids[3]) == ("file", "dog/3.png")


@pytest.mark.parametrize("change", [{"inputs": {"type": "Popen"}}, {"more": 1}, {"inputs": {}}])
def test_a_damaged_encoding_is_refused(study, change):
    with pytest.raises(InputError, match="damaged"):
        Encoding.from_json(study[1].to_json() | change)


def test_a_table_of_sentences_may_be_a_txt_file(read, tmp_path):
    data = read("text,label\n" + "a good film,1\na bad film,0\n" * 5, "a.txt")
    rows = data.encoding.read(tmp_path / "a.txt")
    assert rows.y.tolist() == [1, 0] * 5
    np.testing.assert_array_equal(rows.x[:1], data.encode([{"text": "a good film"}]))
