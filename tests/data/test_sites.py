"""Data as sites hand it over: a table each, with gaps, in Parquet, LEAF's JSON or Arrow."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError, InputWarning

HEADER = "dose,ward,label\n"
ROWS = {
    site: "".join(f"{start + i}.5,{'ab'[i % 3 > 0]},{i % 2}\n" for i in range(count))
    for site, start, count in (("lyon", 0, 10), ("oslo", 100, 20))
}
POOLED = "client," + HEADER
POOLED += "".join(f"{site},{row}" for site in ROWS for row in ROWS[site].splitlines(True))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def pooled(tmp_path_factory):
    return load(write(tmp_path_factory.mktemp("pooled"), {"a.csv": POOLED}) / "a.csv")


@pytest.mark.parametrize("name", ["{}.csv", "processed.{}.data", "{}/rows.TSV", "{}.txt"])
def test_a_table_for_each_client(tmp_path, pooled, name):
    files = {name.format(site): HEADER + rows for site, rows in ROWS.items()}
    write(tmp_path, files | {"README.txt": "About " * 500, "._lyon.csv": "\0"})
    assert load(tmp_path).fingerprint() == pooled.fingerprint()


def test_each_site_saves_its_table_in_its_own_way(tmp_path, pooled):
    rows = [row.split(",") for row in ROWS["oslo"].split()]
    oslo = "Export\nLABEL;Ward;Dose\n" + "".join(f"{c};{b};{a}\n" for a, b, c in rows)
    lyon = gzip.compress((HEADER + ROWS["lyon"]).encode())
    write(tmp_path, {"lyon.csv.gz": lyon, "oslo.csv": oslo.replace(".", ",").encode("utf-16")})
    assert load(tmp_path).fingerprint() == pooled.fingerprint()


@pytest.mark.parametrize("name", ["{split}/{site}.csv", "{site}/{split}.csv", "{site}_{split}.csv"])
def test_sites_with_their_own_test_rows(tmp_path, name):
    files = {name.format(split="train", site=site): HEADER + rows for site, rows in ROWS.items()}
    files[name.format(split="test", site="oslo")] = HEADER + "7,a,1\n"
    data = load(write(tmp_path, files))
    assert (data.client_names, np.bincount(data.client).tolist()) == (("lyon", "oslo"), [10, 20])
    assert (data.client_test.tolist(), data.y_test.tolist()) == ([1], [1])


def test_a_site_s_name_may_begin_like_a_split(tmp_path):
    write(tmp_path, {"lyon.csv": HEADER + ROWS["lyon"], "val_d_oise.csv": HEADER + ROWS["oslo"]})
    assert load(tmp_path).client_names == ("lyon", "val_d_oise")


@pytest.mark.parametrize("top", ["", HEADER.upper(), "Trial 7\n\n", "Trial 7,,\n,,\n-,-,\n"])
def test_tables_without_a_header(tmp_path, pooled, top):
    write(tmp_path, {f"{site}.data": top + rows for site, rows in ROWS.items()})
    data = load(tmp_path, columns=["dose", "ward", "label"])
    assert data.fingerprint() == pooled.fingerprint()
    assert len(data.encode(tmp_path / "lyon.data")) == 10


def test_a_site_s_own_header_decides_its_order(tmp_path, pooled):
    turned = [",".join(row.split(",")[::-1]) for row in (HEADER + ROWS["oslo"]).splitlines()]
    write(tmp_path, {"lyon.csv": ROWS["lyon"], "oslo.csv": "\n".join(turned)})
    assert load(tmp_path, columns=["dose", "ward", "label"]).fingerprint() == pooled.fingerprint()


@pytest.mark.parametrize(
    ("top", "columns"), [(HEADER, ()), ("#," + HEADER, ()), ("", ["dose", "ward", "label"])]
)
@pytest.mark.parametrize("spaces", [" ", "   "])
def test_spaces_can_separate_the_cells(tmp_path, pooled, top, columns, spaces):
    write(tmp_path, {f"{s}.data": (top + rows).replace(",", spaces) for s, rows in ROWS.items()})
    assert load(tmp_path, columns=columns).fingerprint() == pooled.fingerprint()


@pytest.mark.parametrize(("top", "columns"), [("text\n", ()), ("", ["text"])])
def test_spaces_do_not_separate_a_single_column(tmp_path, top, columns):
    write(tmp_path, {"a.csv": top + "".join(f"the text {n}\n" for n in range(10))})
    assert load(tmp_path / "a.csv", task="next-token", columns=columns).x.shape == (8, 2)


def test_a_first_row_of_gaps_is_not_a_title(tmp_path):
    write(tmp_path, {"a.csv": ",,0\n" + ROWS["lyon"]})
    data = load(tmp_path / "a.csv", columns=["dose", "ward", "label"])
    assert len(data.y) + len(data.y_test) == 11


@pytest.mark.parametrize(
    ("oslo", "options", "message"),
    [
        (HEADER + "1,a,0\n2x,b,1\n", {}, r"oslo.csv, line 3, column 'dose': '2x' is not a number"),
        (HEADER + "1,a,0\n2,b,?\n", {"missing": "refuse"}, r"oslo.csv, line 3, .* missing label"),
        (HEADER + "1,a,no\n2,b,yes\n", {}, "numbers in .*lyon.csv and words in .*oslo"),
        ("dose,label\n1,0\n", {}, r"oslo.csv has no column 'ward', .*--ignore-columns"),
        ("1,a,0\n", {}, r"oslo.csv has no column 'label'.*--columns"),
        ("1,a\n", {"columns": ["dose", "ward", "label"]}, r"oslo.csv, line 1: .*--columns names 3"),
        (HEADER + "1,a,0\n", {"holdout_clients": "olso"}, "Did you mean oslo"),
        (HEADER + "1,a,0\n", {"holdout_clients": ["lyon", "oslo"]}, "every client"),
        (HEADER + "1,a,0\n", {"test_fraction": 20}, "below 1"),
    ],
)
def test_a_site_s_mistake_is_named(tmp_path, oslo, options, message):
    write(tmp_path, {"lyon.csv": HEADER + ROWS["lyon"], "oslo.csv": oslo})
    with pytest.raises(InputError, match=message):
        load(tmp_path, **options)


def test_training_files_of_two_sites_are_both_used(tmp_path, pooled):
    write(tmp_path, {f"train.{site}.csv": HEADER + rows for site, rows in ROWS.items()})
    assert load(tmp_path).fingerprint() == pooled.fingerprint()


def test_a_site_that_would_be_lost_is_named(tmp_path):
    files = {"lyon.csv": HEADER + ROWS["lyon"], "oslo.xlsx": "PK", "lyon.xlsx": "PK"}
    with pytest.raises(InputError, match=r"^'oslo.xlsx' in .* save it as CSV"):
        load(write(tmp_path, files))


def test_gaps_are_filled_from_the_training_rows_and_flagged(tmp_path):
    train, test = "a,b,label\n1,0,x\n?,2,y\n5,0,x\n,2,y\n", "a,b,label\nNA,,x\n999,1,y\n"
    data = load(write(tmp_path, {"train.csv": train, "test.csv": test}))
    assert data.x.tolist() == [[-1, -1, 0], [0, 1, 1], [1, -1, 0], [0, 1, 1]]
    assert data.x_test.tolist() == [[0, 0, 1], [498, 0, 0]]
    assert data.encode([{"a": None, "b": 2}]).tolist() == [[0, 1, 1]]
    assert len(data.notes) == 1 and "Gaps in 'a', 'b' are filled" in data.notes[0]


def test_rows_with_gaps_dropped_and_a_label_above_a_threshold(tmp_path):
    rows = "".join(f"{i},?,{i % 4}.0\n" for i in range(20))
    more = "".join(f"{i},?,{i % 4}.0\n" for i in range(20, 40))
    write(tmp_path, {"lyon.data": rows + "?,1,0\n", "oslo.data": "?,1,1\n", "rome.data": more})
    options = {"columns": ["a", "b", "label"], "ignore_columns": ["b"], "missing": "drop"}
    with pytest.warns(InputWarning, match="Every row of .*oslo.data has a gap"):
        data = load(tmp_path, **options, label_threshold=0, test_fraction=0.4)
    assert (data.client_names, data.class_names) == (("lyon", "rome"), ("0", "1"))
    assert np.bincount(data.client_test).tolist() == [8, 8]
    a = data.x[:, 0] * data.encoder.numeric[0].scale + data.encoder.numeric[0].mean
    np.testing.assert_array_equal(data.y, a.round() % 4 > 0)


def test_a_held_out_site_never_shapes_the_features(tmp_path):
    write(tmp_path, {f"{site}.csv": HEADER + rows for site, rows in ROWS.items()})
    data, alone = load(tmp_path, holdout_clients=["Oslo"]), load(tmp_path / "lyon.csv")
    np.testing.assert_array_equal(data.x, alone.x)
    np.testing.assert_array_equal(data.x_test[2:], alone.encode(tmp_path / "oslo.csv"))
    assert (data.client_names, data.unseen_clients) == (("lyon", "oslo"), ("oslo",))
    assert (data.client.tolist(), data.client_test.tolist()) == ([0] * 8, [0] * 2 + [1] * 20)


@pytest.mark.parametrize(("client_test", "owners"), [(None, [-1, -1]), ([2, 1], [1, 0])])
def test_a_held_out_client_joins_a_given_test_set(client_test, owners):
    x, y, client = np.arange(6.0), [0, 1] * 3, [1, 1, 2, 2, 1, 1]
    data = from_arrays(x, y, [8.0, 9.0], [1, 1], client, client_test, holdout_clients=[2])
    assert (data.x.ravel().tolist(), data.x_test.ravel().tolist()) == ([0, 1, 4, 5], [8, 9, 2, 3])
    assert (data.y_test.tolist(), data.client_test.tolist()) == ([1, 1, 0, 1], [*owners, 1, 1])


def test_parquet_equals_csv(tmp_path, pooled):
    frame = pd.read_csv(io.StringIO(POOLED)).astype({"ward": "category"})
    for site, rows in frame.groupby("client"):
        shuffled_index = rows.set_axis(list(rows.index[::-1] ** 2))
        shuffled_index.drop(columns="client").to_parquet(tmp_path / f"{site}.parquet")
    assert load(tmp_path).fingerprint() == pooled.fingerprint()
    frame.loc[3, "label"] = None
    frame.to_parquet(path := tmp_path / "all.parquet")
    with pytest.raises(InputError, match=r"all.parquet, row 4, column 'label'"):
        load(path, missing="refuse")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=r"all.parquet is truncated"):
        load(path)


def test_shards_are_not_clients_and_a_list_is_an_example(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(12, 3)), [0, 1] * 6
    frame = pd.DataFrame({"embedding": list(x), "label": y})
    frame[:5].to_parquet(tmp_path / "train-00000-of-00002.parquet")
    frame[5:10].to_parquet(tmp_path / "train-00001-of-00002.parquet")
    frame[10:].to_parquet(tmp_path / "test-00000-of-00001.parquet")
    expected = from_arrays(x[:10], y[:10], x[10:], y[10:])
    assert load(tmp_path).fingerprint() == expected.fingerprint()


def test_a_saved_hugging_face_data_set(tmp_path):
    datasets = pytest.importorskip("datasets")
    x = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), np.uint8)
    kinds = {"photo": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    features = datasets.Features(kinds | {"writer": datasets.Value("string")})

    def split(rows, labels):
        columns = {"photo": list(map(Image.fromarray, x[rows])), "label": labels}
        return datasets.Dataset.from_dict(columns | {"writer": ["a", "b"] * 2}, features)

    splits = {"train": split([0, 1, 2, 3], [0, 1, 1, 0]), "test": split([4] * 4, [-1] * 4)}
    splits["validation"] = split([4, 5, 4, 5], [1] * 4)
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    labels, writers = ["dog", "cat", "cat", "dog"], ["a", "b"] * 2
    expected = from_arrays(x[:4], labels, x[[4, 5, 4, 5]], ["cat"] * 4, writers, writers)
    assert load(tmp_path, client_column="writer").fingerprint() == expected.fingerprint()
    assert load(tmp_path / "train", image_size=2).x.shape == (3, 2, 2, 3)
    (file,) = (tmp_path / "train").glob("*.arrow")
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(InputError, match=str(tmp_path)):
        load(tmp_path)


def leaf(**users):
    counts = [len(y) for _, y in users.values()]
    user_data = {user: {"x": x, "y": y} for user, (x, y) in users.items()}
    return json.dumps({"users": list(users), "num_samples": counts, "user_data": user_data})


def test_leaf_users_are_clients(tmp_path):
    files = {
        "train/all_data_0_train_9.json": leaf(f1=([[0.5, 1], [2, 3]], [0.0, 1.0])),
        "train/all_data_1_train_9.json": leaf(f2=([[4, 5]], [1])).encode("utf-16"),
        "test/all_data_0_test_9.json": leaf(f2=([[6, 7]], [0]), f1=([], [])),
        "all_data/all_data_0.json": leaf(f3=([[8, 9]], [0])),
    }
    x, clients = [[0.5, 1], [2, 3], [4, 5]], ["f1", "f1", "f2"]
    expected = from_arrays(x, [0, 1, 1], [[6, 7]], [0], clients, ["f2"])
    assert load(write(tmp_path, files)).fingerprint() == expected.fingerprint()


def test_leaf_s_images_tweets_and_characters(tmp_path):
    def read(x, y, **options):
        return load(write(tmp_path, {"a.json": leaf(ann=(x, y))}) / "a.json", **options)

    assert read([[i / 9] * 784 for i in range(4)], [0, 1] * 2).x.shape[1:] == (28, 28, 1)
    tweets = read([["1", "May", "NO_QUERY", "ann", "hello"]] * 4, [0, 1] * 2)
    assert tweets.encoder.vocabulary[2:] == ("hello",)
    play = read(["To be"] * 4, [" "] * 4, task="next-token")
    assert "".join(play.class_names[token] for token in play.y[0]) == "o be "
    with pytest.raises(InputError, match="--task next-token"):
        read(["To be"] * 4, [" ", "a"] * 2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (leaf(ann=([[1], [2]], [0, 1]))[:-9], "truncated or not JSON"),
        ('[{"a": 1}]', "not in LEAF's layout"),
        (leaf(ann=([[1], [2]], [0])), "user 'ann' has 2 examples and 1 labels"),
        (leaf(ann=([[1], [2, 3]], [0, 1])), "same shape"),
        (leaf(ann=([[1]], [0]), bo=([[2], [None]], [0, 1])), r"user 'bo': x\[1, 0\] is None"),
        (leaf(ann=([[1, 2]], [0]), bo=([[2, "n/a"]], [1])), r"'bo': x\[0, 1\] is the text 'n/a'"),
        ('{"user_data": {"ann": 3}}', "no lists x and y"),
    ],
)
def test_bad_leaf_files_are_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=f"a.json.*{message}"):
        load(write(tmp_path, {"a.json": content}) / "a.json")
