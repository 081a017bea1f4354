"""Under privacy, one client changes neither the stored encoding nor any other client's examples."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.errors.InputWarning")

RNG = np.random.default_rng(0)
CLIENT = np.repeat(["b", "c", "d", "e"], 10)
FRAME = pd.DataFrame(
    {
        "client": CLIENT,
        "dose": RNG.normal(5, 1, 40).round(2),
        "same": 1,
        "nothing": None,
        "serial": [f"s{n}" for n in range(40)],
        "ward": RNG.choice(["day", "night"], 40),
        "day": pd.date_range("2024-01-01", periods=40).astype(str),
        "text": ["it was a good day", "no"] * 20,
        "label": ["Ill", "Well"] * 20,
        "cost": RNG.lognormal(7, 1, 40).round(),
        "tags": ["x;y", "y"] * 20,
    }
)
# More rows than all the others, and each column of another kind, scale or spelling than theirs.
STRANGER = pd.DataFrame(
    {
        "client": "a",
        "dose": ["porphyria", "-200", "1,5", "1e30", None] * 20,
        "same": range(100),
        "nothing": "porphyria",
        "serial": "s1",
        "ward": 9999,
        "day": ["31/01/1900", "never"] * 50,
        "text": "porphyria " * 300,
        "label": ["ILL.", "ILL.", "ILL.", None] * 25,
        "cost": 1e12,
        "tags": "Y | X",
    }
)


def examples(data):
    """The training and the test examples of each client but `a`."""
    names = np.array(data.client_names)
    sides = ((data.x, data.y, data.client), (data.x_test, data.y_test, data.client_test))
    return [
        (names[client[kept]].tolist(), x[kept].tolist(), y[kept].tolist())
        for x, y, client in sides
        for kept in [names[client] != "a"]
    ]


def assert_neighbours(without, together):
    assert "a" in together.client_names and "a" not in without.client_names
    assert together.encoding.to_json() == without.encoding.to_json()
    assert together.input_names == without.input_names
    assert together.vocabulary_size == without.vocabulary_size
    assert examples(together) == examples(without)
    assert examples(together.validation_split(0.3)) == examples(without.validation_split(0.3))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"missing": "drop", "ignore_columns": ["nothing"]},
        {"text_column": "text"},
        {"task": "next-token"},
        {"task": "regression", "label_column": "cost"},
        {"task": "multilabel", "label_column": "tags"},
        {"label_column": "cost", "label_threshold": 1000},
        {"group_column": "serial"},
        {"time_column": "cost"},
        {"categorical_columns": ["same"]},
    ],
)
def test_tables(read, options):
    stranger = STRANGER.assign(serial=[f"t{n}" for n in range(100)]) if options else STRANGER
    copies = FRAME.assign(client="a")
    frames = (FRAME, pd.concat([stranger, copies, FRAME.astype(object)]))
    assert_neighbours(*(read(f.to_csv(index=False), private=True, **options) for f in frames))


def test_the_first_site_s_file_decides_no_order_or_spelling(tmp_path):
    for site, rows in FRAME.assign(patient_id=[None, *range(39)]).groupby("client"):
        rows.drop(columns="client").to_csv(tmp_path / f"{site}.csv", index=False)
    without = load(tmp_path, private=True)
    own = STRANGER.assign(patient_id=range(100)).iloc[:, :0:-1].rename(columns=str.upper)
    own.to_csv(tmp_path / "a.csv", index=False, sep=";")
    assert_neighbours(without, load(tmp_path, private=True))


@pytest.mark.parametrize(
    ("x", "own"),
    [
        (["a good day", "no"] * 20, ["porphyria " * 300] * 10),
        (RNG.integers(0, 60, (40, 8, 8)), RNG.integers(-9, 5000, (10, 8, 8))),
        (RNG.integers(0, 900, (40, 8, 8), np.uint16), np.full((10, 8, 8), 60_000, np.uint16)),
    ],
)
def test_sentences_and_arrays(x, own):
    together = from_arrays(
        [*own, *x], [1] * 10 + [0, 1] * 20, client=["a"] * 10 + [*CLIENT], private=True
    )
    assert_neighbours(from_arrays(x, [0, 1] * 20, client=CLIENT, private=True), together)


def test_plain_text(tmp_path):
    for name in "bcd":
        (tmp_path / f"{name}.txt").write_text("".join(RNG.choice(list("abc "), 200)))
    without = load(tmp_path, task="next-token", sequence_length=9, private=True)
    (tmp_path / "a.txt").write_text("πορφυρία Z" * 99, encoding="utf-8")
    assert_neighbours(without, load(tmp_path, task="next-token", sequence_length=9, private=True))


def test_image_files(tmp_path):
    def write(site, label, n, pixels):
        (tmp_path / site / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / site / label / f"{n}.png")

    for n, site in enumerate(CLIENT):
        write(site, ["cat", "dog"][n % 2], n, RNG.integers(0, 1000, (4, 4), np.uint16))
    without = load(tmp_path, private=True)
    write("a", "CAT", 0, np.full((4, 4), 60_000, np.uint16))
    write("a", "DOG", 1, np.full((4, 4, 3), (255, 0, 0), np.uint8))
    assert_neighbours(without, load(tmp_path, private=True))


@pytest.mark.parametrize(
    ("options", "classes"),
    [({}, ["Ill", "Well"]), ({"task": "multilabel", "label_column": "tags"}, ["x", "y"])],
)
def test_a_class_of_one_client_is_refused_until_the_classes_are_named(read, options, classes):
    own = FRAME[:10].assign(client="a", label=["porphyria", "ill"] * 5, tags="x;porphyria")
    tables = [frame.to_csv(index=False) for frame in (FRAME, pd.concat([own, FRAME]))]
    with pytest.raises(InputError, match=r"One client alone has the label 'porphyria'.*--classes"):
        read(tables[1], private=True, **options)
    assert_neighbours(*(read(table, private=True, classes=classes, **options) for table in tables))


def test_public_data_gives_the_encoding_and_the_classes(read, tmp_path):
    public = tmp_path / "public.csv"
    public.write_text("dose,ward,label\n4,day,ill\n8,night,well\n4,day,ill\n8,day,well\n")
    own = FRAME[:10].assign(client="a", dose=1e9, ward="porphyria", label=["gone", "ill"] * 5)
    frames = (FRAME, pd.concat([own, FRAME]))
    without, together = (
        read(frame.to_csv(index=False), private=True, public_data=public, client_column="client")
        for frame in frames
    )
    assert_neighbours(without, together)
    assert together.class_names == ("ill", "well")
    assert together.encode([{"dose": 10, "ward": "night"}]).tolist() == [[2, 0, 1]]
    with pytest.raises(InputError, match="the private data itself"):
        load(public, private=True, public_data=public)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e9])
def test_the_fixed_squashing_tells_values_apart_in_any_units(read, unit):
    weight = RNG.normal(70, 10, 200)
    frame = pd.DataFrame({"weight": weight * unit, "label": weight.round(2)})
    data = read(frame.to_csv(index=False), private=True, task="regression")
    x, x_test = (np.column_stack([np.ones(len(x)), x]) for x in (data.x, data.x_test))
    fitted = x_test @ np.linalg.solve(x.T @ x + 0.1 * np.eye(x.shape[1]), x.T @ data.y)
    assert np.mean((fitted - data.y_test) ** 2) < 0.1 * data.y_test.var()
    np.testing.assert_allclose(
        data.target.in_units(data.target.standardised(data.y)), data.y, rtol=1e-5
    )


def test_one_site_s_spelling_and_further_id_do_not_reach_the_encoding(tmp_path):
    frame, options = FRAME[["dose", "cost"]], {"task": "regression", "label_column": "cost"}
    frame.rename(columns=str.upper).to_csv(tmp_path / "a.csv", index=False)
    (frame + 1).to_csv(tmp_path / "b.csv", index=False)
    alone = load(tmp_path / "b.csv", private=True, **options).encoding
    assert load(tmp_path, private=True, **options).encoding == alone
    frame.assign(hospice_id=range(40)).to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="has no column 'hospice_id'"):
        load(tmp_path, private=True, **options)


@pytest.mark.parametrize(("mean", "spread"), [(37, 0.7), (7.4, 0.05), (50_000, 15_000)])
def test_a_narrow_column_varies_as_much_as_a_wide_one(read, mean, spread):
    values = np.random.default_rng(0).normal(mean, spread, 200)
    table = pd.DataFrame({"value": values, "label": (values > mean).astype(int)})
    data = read(table.to_csv(index=False), private=True)
    assert np.linalg.norm(data.x[data.y == 1].mean(0) - data.x[data.y == 0].mean(0)) > 0.35
