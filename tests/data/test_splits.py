"""No split lets a model see the patients, the copies or the future that it is tested on."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image

from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError

PATIENT = np.repeat(np.arange(50), 4)


def visits(**columns):
    """200 rows, whose target is their number, so that each can be followed."""
    return pd.DataFrame(
        {"a": np.random.default_rng(0).normal(size=200), "label": range(200)} | columns
    )


def sides(data):
    return data.y.astype(int), data.y_test.astype(int)


@pytest.mark.parametrize(
    ("name", "ids", "options"),
    [
        ("patient_id", [f"P{p}" for p in PATIENT], {}),
        ("SubjectID", PATIENT, {}),
        ("PTID", PATIENT, {}),
        ("id_patient", PATIENT, {}),
        ("Patient Name", [f"Ann {p}" for p in PATIENT], {}),
        ("patient_nbr", PATIENT * 1000.0, {}),
        ("code", [f"AB-{p:04}" for p in PATIENT], {"group_column": "code"}),
        ("family", [f"house {p}" for p in PATIENT], {"group_column": "Family"}),
    ],
)
def test_a_patient_stays_on_one_side_and_is_no_feature(read, name, ids, options):
    data = read(visits(**{name: ids}).to_csv(index=False), task="regression", **options)
    assert data.input_names == ("a",)
    for split in (data, data.validation_split(40, seed=3)):
        train, test = sides(split)
        assert len(test) == 40 and not {*PATIENT[train]} & {*PATIENT[test]}


def test_the_coarser_of_two_ids_holds_and_one_of_a_few_values_is_a_feature(read):
    frame = visits(scan_id=np.arange(200) // 2, patient_id=PATIENT, ward_id=["x", "y"] * 100)
    data = read(frame.to_csv(index=False), task="regression")
    train, test = sides(data)
    assert not {*PATIENT[train]} & {*PATIENT[test]}
    assert data.input_names == ("a", "ward_id=x", "ward_id=y")


def test_a_patient_comes_before_a_finer_id_that_cuts_across(read):
    frame = visits(drug_id=np.arange(200) % 90, patient_id=PATIENT)
    train, test = sides(read(frame.to_csv(index=False), task="regression", text_column="a"))
    assert not {*PATIENT[train]} & {*PATIENT[test]}


def test_under_privacy_a_person_s_id_is_the_group(read):
    frame = visits(encounter_id=range(200), patient_id=PATIENT, client=np.arange(200) % 3)
    train, test = sides(read(frame.to_csv(index=False), task="regression", private=True))
    assert 20 <= len(test) <= 60 and not {*PATIENT[train]} & {*PATIENT[test]}


@pytest.mark.parametrize("prefix", ["P", ""])
def test_a_patient_of_two_sites_stays_on_one_side(tmp_path, prefix):
    frame = visits(patient_id=[f"{prefix}{p}" for p in np.arange(200) % 100])
    frame[:100].to_csv(tmp_path / "lyon.csv", index=False)
    frame[100:].to_csv(tmp_path / "oslo.csv", index=False)
    train, test = sides(load(tmp_path, task="regression"))
    assert len(test) == 40 and not {*train % 100} & {*test % 100}


def test_a_patient_on_both_sides_of_the_user_s_own_split_is_named(tmp_path):
    frame = visits(patient_id=PATIENT)
    frame[:150].to_csv(tmp_path / "train.csv", index=False)
    frame[150:].to_csv(tmp_path / "test.csv", index=False)
    with pytest.raises(InputError, match="1 values of 'patient_id', such as '37', are in both"):
        load(tmp_path, task="regression")


@pytest.mark.parametrize("private", [False, True])
def test_an_id_of_the_site_itself_is_no_group(read, private):
    frame = visits(client=PATIENT // 5, hospital_id=100 + PATIENT // 5)
    data = read(frame.to_csv(index=False), task="regression", private=private)
    assert len({*data.client}) == len({*data.client_test}) == 10


def test_a_sentence_that_everyone_writes_does_not_join_all_groups():
    x = [f"word{n}" if n % 4 else "thanks" for n in range(200)]
    train, test = sides(from_arrays(x, range(200), group=PATIENT, task="regression"))
    assert len(test) == 40 and not {*PATIENT[train]} & {*PATIENT[test]}


def test_overlapping_passages_of_a_labelled_text_stay_together(read):
    starts = 100 * PATIENT + 10 * (np.arange(200) % 4)
    text = [" ".join(f"w{start + at}" for at in range(30)) for start in starts]
    frame = visits(text=text).drop(columns="a")
    train, test = sides(read(frame.to_csv(index=False), task="regression"))
    assert len(test) == 40 and not {*PATIENT[train]} & {*PATIENT[test]}


def test_sites_as_groups_are_tested_as_unseen(read):
    frame = visits(client=PATIENT // 5)
    data = read(frame.to_csv(index=False), task="regression", group_column="client")
    assert data.unseen_clients == tuple(map(str, np.unique(data.client_test)))
    assert len(data.unseen_clients) == 2 and not {*data.client} & {*data.client_test}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 2)), min_size=30, max_size=80))
def test_any_groups_stay_whole(rows):
    group, y = np.array([*rows, (26, 0), (27, 1), (28, 1), (29, 1), (30, 1)]).T
    data = from_arrays(np.arange(len(y)), y, group=group)
    for split in (data, data.validation_split(1)):
        assert len(split.y_test) and not {*group[split.x[:, 0]]} & {*group[split.x_test[:, 0]]}
    assert len(data.y) + len(data.y_test) == len(y)


@pytest.mark.parametrize("copies", [5, 200])
def test_copies_of_a_row_stay_with_it_whatever_their_ids(read, copies):
    frame = pd.concat([visits(), visits()[:copies]]).assign(id=range(200 + copies))
    data = read(frame.to_csv(index=False), task="regression")
    for split in (data, data.validation_split(0.25)):
        train, test = sides(split)
        assert not {*train} & {*test}
    assert len(data.y_test) == pytest.approx((200 + copies) / 5, abs=5)


def test_copies_of_a_sentence_or_an_image_stay_together(tmp_path):
    data = from_arrays([f"word{n}" for n in range(20)] * 3, [0, 1] * 30)
    assert data.x_test.tolist() == [[1]] * 12  # words that training never saw
    for n in range(60):
        (tmp_path / "ab"[n % 2]).mkdir(exist_ok=True)
        Image.new("L", (2, 2), 10 * (n % 20)).save(tmp_path / "ab"[n % 2] / f"{n}.png")
    data = load(tmp_path)
    assert len(data.y_test) == 12 and not np.isin(data.x_test, data.x).any()


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y", "%b %d, %Y", "%j"])
def test_each_site_is_tested_on_its_latest_rows(read, form):
    day = np.random.default_rng(1).permutation(200)
    when = (pd.Timestamp("2024-01-01") + pd.to_timedelta(day, "D")).strftime(form)
    frame = visits(when=when, client=np.where(day < 50, "early", "late"))
    data = read(frame.to_csv(index=False), task="regression", time_column="when")
    assert sorted(day[sides(data)[1]]) == [*range(40, 50), *range(170, 200)]
    tuning = data.validation_split(0.25)
    assert sorted(day[sides(tuning)[1]]) == [*range(30, 40), *range(140, 170)]
    assert data.input_names == ("a",)


def test_rows_of_one_time_are_not_parted(read):
    frame = visits(when=np.arange(200) // 25)
    data = read(frame.to_csv(index=False), task="regression", time_column="when")
    assert sides(data)[1].tolist() == [*range(150, 200)]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("when", "sizes"),
    [(np.arange(200) + np.tile([0, 0, 0, 30], 50), (136, 40)), (np.arange(200) % 4, (99, 17))],
    ids=["a few patients span the cut", "all do"],
)
def test_tested_rows_are_later_and_of_other_patients(read, when, sizes, private):
    frame = visits(when=when, patient_id=PATIENT).to_csv(index=False)
    data = read(frame, task="regression", time_column="when", private=private)
    assert (len(data.y), len(data.y_test)) == sizes
    for train, test in (sides(data), sides(data.validation_split(0.25))):
        assert when[train].max() < when[test].min() and not {*PATIENT[train]} & {*PATIENT[test]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_column": "same"}, "too few groups"),
        ({"time_column": "same"}, "different times"),
        ({"time_column": "gappy"}, "line 3, column 'gappy': an empty cell is a missing time"),
        ({"group_column": "label"}, "one part"),
        ({"group_column": "famly"}, "no column 'famly'"),
    ],
)
def test_a_split_that_cannot_be_made_is_explained(read, options, message):
    frame = visits(same=1, gappy=[1, None] * 100)
    with pytest.raises(InputError, match=message):
        read(frame.to_csv(index=False), task="regression", **options)
