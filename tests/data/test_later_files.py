"""A later file is read as the training file was, or the difference is named."""

import json

import numpy as np
import pandas as pd
import pytest

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.errors import InputError, InputWarning

pytestmark = pytest.mark.filterwarnings("error::fedfusion_jax.errors.InputWarning")

RATES = np.random.default_rng(0).uniform(5, 28, 40).round(2)
FRAME = pd.DataFrame({"rate": RATES, "ward": ["day", "night"] * 20, "label": [0, 0, 1, 1] * 10})
ROUTES = ["predict", "encode", "init_from", "test_file"]


def format_rates(template, frame=FRAME):
    return frame.assign(rate=[template.format(rate) for rate in frame.rate])


def restore_encoding(dataset):
    return Encoding.from_json(json.loads(json.dumps(dataset.encoding.to_json())))


@pytest.fixture
def encode_later(tmp_path):
    """Return a function that encodes `later` by one route, with an encoder fitted on `training`."""

    def encode_later(route, training, later, **options):
        training.to_csv(tmp_path / "train.csv", index=False)
        later.to_csv(later_path := tmp_path / "test.csv", index=False)
        if route == "test_file":
            return load(tmp_path, **options).x_test
        dataset = load(tmp_path / "train.csv", **options)
        if route == "init_from":
            return load(later_path, encoding=restore_encoding(dataset), **options).x
        if route == "encode":
            return dataset.encode(later_path)
        return restore_encoding(dataset).read(later_path).x

    return encode_later


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(("first", "second"), [("{}", "{}%"), ("{} %", "{}"), ("${}", "€{}")])
def test_another_unit_is_rejected(encode_later, route, private, first, second):
    later = format_rates(second, FRAME.assign(rate=RATES + 1))
    with pytest.raises(InputError, match=r"line 2, column 'rate'.* another unit"):
        encode_later(route, format_rates(first), later, private=private)


@pytest.mark.parametrize(
    ("first", "second"), [("{}%", "{} %"), ("${}", "{}"), ("{}", "{} €"), ("{}", "{}")]
)
def test_the_same_unit_gives_the_same_features(read, first, second):
    dataset = read(format_rates(first).to_csv(index=False))
    numeric, factor = dataset.encoder.numeric[0], 0.01 if "%" in first else 1
    expected = (factor * RATES - numeric.mean) / numeric.scale
    actual = restore_encoding(dataset).read(format_rates(second)).x[:, 0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_numeric_label_keeps_its_unit(read):
    dataset = read(FRAME.to_csv(index=False), task="regression", label_column="rate")
    with pytest.raises(InputError, match=r"'rate'.* another unit"):
        restore_encoding(dataset).read(format_rates("{}%"))


def test_an_encoding_without_units_rejects_a_percent_sign_by_its_range(read):
    encoding = read(FRAME.to_csv(index=False)).encoding.to_json()
    del encoding["inputs"]["notation"]["units"], encoding["layout"]["notation"]["units"]
    with pytest.raises(InputError, match="only without its percent sign"):
        Encoding.from_json(encoding).read(format_rates("{}%"))


def test_a_private_encoding_records_no_single_client_s_unit(read):
    frame = format_rates("{}%").assign(client=["a", "b"] * 20)
    frame.loc[frame.client == "b", "rate"] = None
    with pytest.raises(InputError, match="one client alone"):
        read(frame.to_csv(index=False), private=True)


def test_a_scale_that_training_left_open_is_not_assumed_later(read):
    salaries = np.arange(40) * 1001 + 30_000
    frame = FRAME.assign(rate=[f"{salary:,}" for salary in salaries])
    dataset = read(frame.to_csv(index=False))
    assert np.corrcoef(dataset.encode(frame.assign(other=0.5))[:, 0], salaries)[0, 1] > 0.9999
    with pytest.raises(InputError, match=r"'30000' is not written like 1,234.*--decimal"):
        dataset.encode(FRAME.assign(rate=salaries))
    declared = read(frame.to_csv(index=False), decimal=".")
    np.testing.assert_array_equal(
        declared.encode(FRAME.assign(rate=salaries)), declared.encode(frame)
    )


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("column", "cell"), [("rate", None), ("rate", "#REF!"), ("ward", None), ("ward", "NA")]
)
def test_a_column_that_is_empty_only_later_is_rejected(encode_later, route, column, cell):
    with pytest.raises(InputError, match=f"column '{column}'.* all values of this column"):
        encode_later(route, FRAME, FRAME.assign(**{column: cell}))


def test_a_mostly_empty_column_is_rejected_and_a_few_missing_values_are_marked(read):
    encoding = restore_encoding(read(FRAME.to_csv(index=False)))
    with pytest.raises(InputError, match="row 2, column 'rate'"):
        encoding.read(FRAME.assign(rate=[7, *["#REF!"] * 39]))
    filled = encoding.read(FRAME[:3].assign(rate=[7, None, 9])).filled
    assert {column: rows.tolist() for column, rows in filled.items()} == {"rate": [0, 1, 0]}


@pytest.mark.parametrize("route", ROUTES)
def test_recoded_categories_are_named(encode_later, route):
    with pytest.warns(InputWarning, match="No category of 'ward'"):
        assert not encode_later(route, FRAME, FRAME.assign(ward=[1, 2] * 20, rate=RATES + 1))[
            :, 1:
        ].any()


def test_a_held_out_site_s_empty_column_is_rejected(read):
    frame = FRAME.assign(client=np.repeat(["lyon", "oslo"], 20), rate=[*RATES[:20], *[None] * 20])
    with pytest.raises(InputError, match=r"line 22, column 'rate'"):
        read(frame.to_csv(index=False), holdout_clients="oslo")


def test_an_empty_column_is_flagged_if_training_had_missing_values(encode_later):
    training = FRAME.assign(rate=[*[None] * 10, *RATES[10:]])
    with pytest.warns(InputWarning, match="'rate' has no value"):
        x = encode_later("predict", training, FRAME.assign(rate=None))
    assert x[:, [0, -1]].tolist() == [[0, 1]] * 40


def test_missing_refuse_applies_to_prediction(encode_later):
    later = FRAME.assign(rate=[*RATES[:39], None])
    assert encode_later("predict", FRAME, later)[39, 0] == 0
    with pytest.raises(InputError, match="line 41, column 'rate'"):
        encode_later("predict", FRAME, later, missing="refuse")


def format_days(date_format):
    days = pd.date_range("2024-01-01", periods=40).strftime(date_format)
    return FRAME.assign(rate=days).to_csv(index=False)


def test_dotted_dates_settle_no_order_for_slashed_ones(read):
    with pytest.raises(InputError, match="could have its day or its month first"):
        read(format_days("%d.%m.%Y")).encode([{"rate": "01/02/2024", "ward": "day"}])


def test_a_fine_tuned_model_reads_dates_in_its_own_training_file_s_order(read):
    dataset = read(format_days("%m/%d/%Y"), encoding=read(format_days("%d/%m/%Y")).encoding)
    rows = [{"rate": day, "ward": "day"} for day in ("01/02/2024", "2024-01-02")]
    ambiguous, expected = restore_encoding(dataset).read(rows).x
    np.testing.assert_array_equal(ambiguous, expected)


@pytest.mark.parametrize("options", [{"ignore_columns": "rate"}, {"categorical_columns": "rate"}])
def test_a_declaration_that_a_first_model_overrides_is_rejected(read, options):
    encoding = read(FRAME.to_csv(index=False)).encoding
    with pytest.raises(InputError, match="first model reads 'rate'"):
        read(FRAME.to_csv(index=False), encoding=encoding, **options)


@pytest.mark.parametrize("separator", ["\u2028", "\u2029", "\x85", "\x0c", "\x0b", "\x1c"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_only_cr_and_lf_end_a_line(read, tmp_path, separator, newline):
    sentences = [f"good{separator}film", "bad film"]
    rows = ["text,label", *[f"{sentences[0]},up", f"{sentences[1]},down"] * 5]
    table = read(newline.join(rows) + newline)
    assert len(table.y) + len(table.y_test) == 10
    (tmp_path / "new.txt").write_bytes(newline.join(sentences).encode())
    for dataset in (table, from_arrays(sentences * 5, ["up", "down"] * 5)):
        encoding = restore_encoding(dataset)
        actual = encoding.read(tmp_path / "new.txt").x
        np.testing.assert_array_equal(actual, encoding.read(["good film", "bad film"]).x)
