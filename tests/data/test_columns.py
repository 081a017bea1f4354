"""Ordinary files: dates, codes, tags, lists, partitions, pooled files and rows without a label."""

import numpy as np
import pandas as pd
import pytest

from fedfusion_jax.data import federate, load
from fedfusion_jax.errors import InputError, InputWarning

pytestmark = pytest.mark.filterwarnings("error")

GAS = np.random.default_rng(0).normal(2, 0.5, 60).round(2)
FRAME = pd.DataFrame({"gas": GAS, "site": np.repeat(["a", "b", "c"], 20), "label": [0, 1] * 30})


def csv(frame, **options):
    return frame.to_csv(index=False, **options)


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%Y", "%B %d, %Y",
     "%Y-%m-%dT01:00:00+01:00", "%m/%d/%Y 12:00 AM", "%d%b%Y", "%d %B, %Y", "%Y%m%dT000000",
     "%a %b %d 00:00:00 %Y"],
)  # fmt: skip
def test_dates_become_days(read, form):
    days = pd.date_range("2024-01-01", periods=60)
    data = read(csv(FRAME.assign(day=days.strftime(form))))
    expected = read(csv(FRAME.assign(day=19_723 + np.arange(60))))
    assert data.fingerprint() == expected.fingerprint()
    second_of_january = [{"gas": 2, "site": "a", "day": days[1].strftime(form)}]
    assert (
        data.encode(second_of_january)[0, 1]
        == expected.encode([{"gas": 2, "site": "a", "day": 19_724}])[0, 1]
    )
    assert (
        read(FRAME.assign(day=days).to_parquet(), "a.parquet").fingerprint() == data.fingerprint()
    )


def test_months_are_dates_and_a_short_year_is_before_2040(read):
    for short, whole in (
        (["Mar 2024", "05/2024"], ["2024-03-01", "2024-05-01"]),
        (["31/01/62", "31/01/24"], ["1962-01-31", "2024-01-31"]),
    ):
        one, other = (read(csv(FRAME.assign(day=days * 30))) for days in (short, whole))
        assert one.encoder.numeric[1].mean == other.encoder.numeric[1].mean


def test_a_database_s_last_date_is_a_gap(read):
    days = ["2024-01-01", "2024-03-01", "9999-12-31"] * 20
    data = read(csv(FRAME.assign(day=days)))
    assert data.fingerprint() == read(csv(FRAME.assign(day=[*days[:2], ""] * 20))).fingerprint()


@pytest.mark.parametrize(
    ("days", "message"),
    [(["13/01/2024", "01/13/2024"], "another order"), (["2024-01-01", "2024-02-30"], "not a date")],
)
def test_bad_dates_are_named(read, days, message):
    with pytest.raises(InputError, match=f"line 3, column 'day'.*{message}"):
        read(csv(FRAME.assign(day=days * 30)))


@pytest.mark.parametrize(
    ("values", "codes"),
    [(GAS, [-200]), (GAS, [9999]), (GAS, [-999.9, 999]), (GAS, [-9]), (GAS, [500]),
     (GAS * 700, [-200]), (GAS > 2, [9]), (np.append(GAS[1:], 6000), [9999])],
)  # fmt: skip
def test_a_possible_code_is_rejected_until_it_is_declared(read, values, codes):
    coded, empty = values.astype(float), values.astype(float)
    coded[:10], empty[:10] = np.resize(codes, 10), np.nan
    expected = read(csv(FRAME.assign(gas=empty)))
    with pytest.raises(InputError, match=f"{codes[0]}.* in column 'gas' .*--missing-values"):
        read(csv(FRAME.assign(gas=coded)))
    with pytest.warns(InputWarning, match=f"{codes[0]}.* in column 'gas' .* missing value"):
        data = read(csv(FRAME.assign(gas=coded)), _lenient=True)
    assert data.fingerprint() == expected.fingerprint()
    np.testing.assert_array_equal(
        data.encode([{"gas": codes[0], "site": "a"}]), expected.encode([{"gas": None, "site": "a"}])
    )
    assert (
        read(csv(FRAME.assign(gas=coded)), missing_values=codes).fingerprint() == data.fingerprint()
    )
    assert (
        "gas is missing" not in read(csv(FRAME.assign(gas=coded)), missing_values="NA").input_names
    )


@pytest.mark.parametrize(
    "values",
    [[0] * 10 + [*GAS[10:] + 100], [1, 5, 9] * 20, [-1, 0, 1] * 20, [0, 999] * 30,
     [*range(40, 98), 99, 99], [*GAS[1:], 9999], np.exp(3 * GAS).round(), [-10, -5, 0, 5] * 15],
)  # fmt: skip
def test_true_measurements_are_no_codes(read, values):
    assert "gas is missing" not in read(csv(FRAME.assign(gas=values))).input_names


@pytest.mark.parametrize("options", [{"missing_values": [-200]}, {"private": True}])
def test_a_code_that_stays_a_measurement_is_named(read, options):
    with pytest.warns(InputWarning, match="9999 in column 'gas' .* read as a measurement"):
        read(csv(FRAME.assign(gas=[9999] * 5 + [*GAS[5:]])), **options)


def test_a_later_batch_s_own_codes_are_gaps_and_its_new_columns_are_named(read):
    encoding = read(csv(FRAME.assign(label=GAS)), task="regression").encoding
    coded, empty = ([gap] * 5 + [*GAS[5:]] for gap in (-999, None))
    later = {"task": "regression", "encoding": encoding}
    with pytest.raises(InputError, match="-999 in column 'gas'"):
        read(csv(FRAME.assign(gas=coded, wind=GAS)), **later)
    data = read(csv(FRAME.assign(gas=coded, wind=GAS)), missing_values=[-999], **later)
    np.testing.assert_array_equal(data.x, read(csv(FRAME.assign(gas=empty)), **later).x)
    assert "lacks them: 'wind'" in data.notes[0]
    with pytest.warns(InputWarning, match="-999 in column 'label'"):
        assert encoding.read(FRAME.assign(label=coded)).labelled.sum() == 55


def test_named_codes_are_gaps_in_numbers_categories_and_labels(read):
    empty = FRAME.astype(object)
    empty.iloc[:3, 0] = empty.iloc[3:6, 1] = empty.iloc[6:9, 2] = None
    for code in ("refused", "-1"):
        data = read(csv(empty, na_rep=code), missing_values=["Refused", -1.0])
        assert data.fingerprint() == read(csv(empty)).fingerprint()


@pytest.mark.parametrize("options", [{}, {"task": "regression"}, {"label_threshold": 0.5}])
def test_rows_without_a_label_are_left_out_and_counted(read, options):
    frame = FRAME.assign(gas=[None, *GAS[1:]], label=[*FRAME.label[:57], None, "?", "NA"])
    data = read(csv(frame), **options)
    assert data.fingerprint() == read(csv(frame[:57]), **options).fingerprint()
    assert len(data.y) + len(data.y_test) == 57
    assert "3 of 60 rows have no label, and are not used." in data.notes


def test_a_code_in_a_target_is_no_label(read):
    content = csv(FRAME.assign(label=[-999] * 5 + [*GAS[5:]]))
    with pytest.raises(InputError, match="-999 in column 'label'"):
        read(content, task="regression")
    data = read(content, task="regression", missing_values=[-999])
    assert sorted([*data.y, *data.y_test]) == sorted(np.float32(GAS[5:]))


@pytest.mark.parametrize(
    "join", [*(s.join for s in (" ", "/", " + ", " - ", " and ", "&", ", ", "|")), list, np.array]
)
def test_tags_with_any_separator(read, join):
    tags = [["cloud"], ["cloud", "river"], ["field", "river"], ["river"], ["cloud", "field"]] * 12
    data = read(csv(FRAME.assign(label=list(map(join, tags)))), task="multilabel")
    assert data.class_names == ("cloud", "field", "river")
    rows = data.encoding.read(FRAME[:2].assign(label=[str(join(tags[2])), "cloud"]))
    assert rows.y.tolist() == [[0, 1, 1], [1, 0, 0]]
    assert np.concatenate([data.y, data.y_test]).sum(0).tolist() == [36, 24, 36]


def test_a_few_combinations_of_tags(read):
    frame = FRAME.assign(label=["primary clear", "primary clear water", "haze"] * 20)
    assert read(csv(frame), task="multilabel").class_names == ("clear", "haze", "primary", "water")


@pytest.mark.parametrize("last", ["asthma", "asthma;heart failure"])
def test_a_tag_may_have_spaces_in_it(read, last):
    frame = FRAME.assign(label=["heart failure", "renal failure", last] * 20)
    assert read(csv(frame), task="multilabel").class_names == (
        "asthma",
        "heart failure",
        "renal failure",
    )


def test_lists_beside_other_columns(read):
    frame = FRAME.assign(
        v=[[g, -2 * g] for g in GAS[::-1].tolist()], drugs=[["x", "y"], ["y"], []] * 20
    )
    flat = FRAME.assign(v0=GAS[::-1], v1=-2 * GAS[::-1])
    for data in (read(frame.to_parquet(), "a.parquet"), read(csv(frame))):
        assert data.input_names[:3] + data.input_names[6:] == (
            "gas",
            "v[0]",
            "v[1]",
            "drugs=y",
            "drugs=x",
        )
        np.testing.assert_array_equal(data.x[:, :6], read(csv(flat)).x)
        assert data.encode(frame[:3])[:, 6:].tolist() == [[1, 1], [1, 0], [0, 0]]
    with pytest.raises(InputError, match=r"row 1, column 'v'.* not a list of 2 numbers"):
        data.encode(frame[:1].assign(v=[[1, 2, 3]]))


@pytest.mark.parametrize("keys", [["site", "ward"], ["label", "ward", "site"]])
def test_a_partitioned_folder_is_its_table(tmp_path, read, keys):
    frame = FRAME.assign(ward=["day care", "day care", "night/late"] * 20).sort_values(keys)
    frame.to_parquet(tmp_path / "parts", partition_cols=keys, index=False)
    expected = read(csv(frame), client_column="site")
    assert load(tmp_path / "parts").fingerprint() == expected.fingerprint()
    np.testing.assert_array_equal(expected.encode(tmp_path / "parts"), expected.encode(frame))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("all.csv", csv(FRAME.drop(columns="site"))),
        ("pooled.csv", csv(FRAME[::-1][["label", "site", "gas"]], sep=";", decimal=",")),
        ("site.a (1).csv", csv(FRAME[:20].drop(columns="site"))),
    ],
)
def test_a_file_that_only_repeats_the_sites_is_no_site(tmp_path, name, content):
    for site, rows in FRAME.groupby("site"):
        (tmp_path / f"site.{site}.csv").write_text(csv(rows.drop(columns="site")))
    expected = load(tmp_path)
    (tmp_path / name).write_text(content)
    data = load(tmp_path)
    assert data.fingerprint() == expected.fingerprint() and name in data.notes[-1]
    (tmp_path / name).write_text(csv(FRAME[::4].drop(columns="site")))
    with pytest.raises(InputError, match="is also in another file"):
        load(tmp_path)


def test_sites_may_have_the_same_few_categories(tmp_path):
    for site, rows in (("a", 8), ("b", 12), ("c", 16)):
        (tmp_path / f"{site}.csv").write_text("colour,label\n" + "red,0\nblue,1\n" * rows)
    assert load(tmp_path).client_names == ("a", "b", "c")


def test_an_earlier_run_s_data_is_read_as_it_was(read):
    rows = (f"P{n // 3},{n % 11 if n % 5 else -200},{n % 4 * 900}\n" for n in range(60))
    data = read("patient_id,gas,label\n" + "".join(rows), task="regression", _format_2=True)
    assert data.fingerprint() == "932d687aaad708e6e28a5b5fe5805b96"  # as 212d43e gives it


def test_a_regression_trains_on_a_standardised_target(read):
    data = read(csv(FRAME.assign(label=np.exp(4 * GAS))), task="regression")
    dealt = federate(data, "iid", 2)
    standardised = dealt.target.standardised(data.y)
    assert (standardised.mean(), standardised.std()) == pytest.approx((0, 1), abs=1e-5)
    np.testing.assert_array_equal(dealt.train.y, data.y)
    np.testing.assert_array_equal(dealt.test.y, data.y_test)


def test_each_site_may_have_its_own_separator_of_tags(tmp_path):
    for at, separator in enumerate(";/ "):
        tags = [f"fever{separator}cough", "fever", "cough", "sore throat"] * 5
        FRAME[20 * at :][:20].assign(label=tags).to_csv(tmp_path / f"{at}.csv", index=False)
    data = load(tmp_path, task="multilabel")
    assert data.class_names == ("cough", "fever", "sore throat")
    assert (data.y.sum(0) + data.y_test.sum(0)).tolist() == [30, 30, 15]


def test_measurements_in_lists_of_different_lengths_are_no_tags(read):
    trace = [GAS[: 1 + at % 3] for at in range(60)]
    with pytest.raises(InputError, match="lists in 'trace' differ in length"):
        read(FRAME.assign(trace=trace).to_parquet(), "a.parquet")


def test_a_pooled_file_beside_hive_s_folders_is_not_used(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["site"])
    expected = load(tmp_path)
    FRAME.to_parquet(tmp_path / "all.parquet")
    assert load(tmp_path).fingerprint() == expected.fingerprint()
