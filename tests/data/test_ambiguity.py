"""Ambiguous data is rejected with the flag that settles it, and a declaration wins."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.data import from_arrays, load
from fedfusion_jax.errors import InputError
from fedfusion_jax.runs.results import read_frame

FRAME = pd.DataFrame(
    {"dose": np.random.default_rng(0).normal(size=60).round(3), "label": [0, 1] * 30}
)


def count_labels(dataset):
    counts = np.bincount([*dataset.y, *dataset.y_test], minlength=dataset.classes)
    return dict(zip(dataset.class_names, counts.tolist(), strict=True))


def write_tables(directory, **frames):
    for name, frame in frames.items():
        frame.to_csv(directory / f"{name}.csv", index=False)
    return directory


@pytest.mark.parametrize(
    "classes",
    [["-", "+", "++"], ["?", "yes", "no"], ["NA", "EU", "AS"], ["N/A", "yes", "no"],
     ["null", "benign", "severe"], ["-", "1", "2"], ["999", "0", "1"], ["-1", "1", "2"]],
)  # fmt: skip
def test_a_label_that_may_be_missing_is_settled_by_a_flag(read, classes):
    content = FRAME.assign(label=classes * 20).to_csv(index=False)
    with pytest.raises(InputError, match="--classes") as error:
        read(content)
    assert classes[0] in str(error.value)
    dataset = read(content, classes=classes)
    assert count_labels(dataset) == dict.fromkeys(classes, 20)
    assert dataset.encoding.read(FRAME.assign(label=classes * 20)).y.tolist() == [0, 1, 2] * 20
    assert count_labels(read(content, encoding=dataset.encoding)) == dict.fromkeys(classes, 20)
    both = read(content, classes=classes, missing_values=classes[0])
    assert count_labels(both) == dict.fromkeys(classes, 20)
    for options in ({"classes": classes[1:]}, {"missing_values": classes[0]}):
        assert count_labels(read(content, **options)) == dict.fromkeys(classes[1:], 20)


def test_none_is_a_class_and_declared_spellings_stay_apart(read):
    for classes, options in ((["None", "mild", "severe"], ()), (["AA", "Aa", "aa"], ["classes"])):
        content = FRAME.assign(label=classes * 20).to_csv(index=False)
        dataset = read(content, **dict.fromkeys(options, classes))
        assert count_labels(dataset) == dict.fromkeys(classes, 20)


def test_a_tag_is_a_tag_when_it_stands_alone(read):
    dataset = read(
        FRAME.assign(label=["NA", "NA;EU", ""] * 20).to_csv(index=False), task="multilabel"
    )
    assert dataset.class_names == ("EU", "NA")
    assert (dataset.y.sum(0) + dataset.y_test.sum(0)).tolist() == [20, 40]


def test_missing_drop_removes_no_category_unasked(read):
    content = FRAME.assign(region=["NA", "EU", "AS"] * 20).to_csv(index=False)
    with pytest.raises(InputError, match=r"'NA' could be a category.*--categorical-columns"):
        read(content, missing="drop")
    for options, row_count in (
        ({"categorical_columns": "region"}, 60),
        ({"missing_values": "NA"}, 40),
    ):
        assert sum(count_labels(read(content, missing="drop", **options)).values()) == row_count


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize("column", ["discharge_id", "patient_type_id", "ProductID"])
def test_a_lookup_code_is_settled_by_a_flag(read, column, private):
    frame = FRAME.assign(patient_nbr=np.arange(60) // 2, **{column: np.arange(60) % 12})
    content = frame.to_csv(index=False)
    with pytest.raises(InputError, match=f"'{column}'.*--categorical-columns.*--group-column"):
        read(content, private=private)
    dataset = read(content, private=private, categorical_columns=column)
    assert len(np.unique(dataset.encode(frame.assign(dose=0)), axis=0)) > 9  # hashes may collide
    if not private:
        assert dataset.input_names[1:] == tuple(sorted(f"{column}={code}" for code in range(12)))
        for flag in ("group_column", "ignore_columns"):
            assert read(content, **{flag: column}).input_names == ("dose",)


@pytest.mark.parametrize(
    ("column", "values"),
    [("diagnosis", [f"E{100 + row % 30}" for row in range(60)]),
     ("animal", ["cat", "dog", "eel", "fox", "hen"] * 12), ("index", FRAME.dose + 9)],
)  # fmt: skip
def test_other_features_that_look_like_ids_are_not_dropped(read, column, values):
    with pytest.raises(InputError, match=f"'{column}'.*--ignore-columns"):
        read(FRAME.assign(**{column: values}).to_csv(index=False))


def test_row_numbers_may_restart_in_every_file(tmp_path):
    frames = {"train": FRAME[:40], "test": FRAME[40:]}
    numbered = {
        name: f.assign(id=range(len(f)), row_id=range(len(f))) for name, f in frames.items()
    }
    assert load(write_tables(tmp_path, **numbered)).input_names == ("dose",)


@pytest.mark.parametrize(
    ("column", "ids", "options"),
    [
        ("patient_id", np.arange(60) % 40, {}),  # one row each in the training file
        ("patient_id", np.arange(60) % 10, {"private": True}),
        ("scan_id", [f"s{row % 40}" for row in range(60)], {}),
        ("family", np.arange(60) % 10, {"group_column": "family"}),
        ("user_id", np.arange(60) % 10, {"text_column": "dose"}),
    ],
)
def test_an_id_on_both_sides_of_a_given_split_is_rejected(tmp_path, column, ids, options):
    frame = FRAME.assign(**{column: ids})
    write_tables(tmp_path, train=frame[:40], test=frame[40:])
    with pytest.raises(InputError, match=f"values of '{column}'.* in both"):
        load(tmp_path, **options)
    assert len(load(tmp_path, ignore_columns=column).y_test) == 20


def test_a_patient_of_a_held_out_site_must_not_train(tmp_path):
    frame = FRAME.assign(patient_id=np.arange(60) % 50)
    write_tables(tmp_path, lyon=frame[:30], oslo=frame[30:])
    with pytest.raises(InputError, match=r"10 values of 'patient_id'.* held-out clients"):
        load(tmp_path, holdout_clients="Oslo")


def test_texts_with_separate_authors_in_a_given_split_load(tmp_path):
    frame = pd.DataFrame({"text": [f"a b c{n}" for n in range(60)], "user_id": np.arange(60) // 5})
    dataset = load(write_tables(tmp_path, train=frame[:40], test=frame[40:]), task="next-token")
    assert len(np.unique(dataset.group_test)) == 4


def test_test_labels_that_training_lacks_are_rejected(tmp_path):
    labels = ["yes", "no"] * 20 + ["Y", "no"] * 10
    frame = FRAME.assign(label=labels)
    write_tables(tmp_path, train=frame[:40], test=frame[40:])
    with pytest.raises(InputError, match=r"10 of 20 test examples have the label 'Y'.*--classes"):
        load(tmp_path)
    assert count_labels(load(tmp_path, classes=["yes", "no", "Y"])) == {
        "yes": 20,
        "no": 30,
        "Y": 10,
    }
    with pytest.raises(InputError, match="2 of 4 test examples have the label '2'"):
        from_arrays(np.arange(8.0), [0, 1] * 4, np.arange(4.0) + 9, [1, 2] * 2)


@pytest.mark.parametrize(
    ("directories", "message"),
    [
        ("train/cat train/dog test/images", r"test has no labels.*'images'"),
        ("train/cat train/dog val/0 val/1", "val has no labels"),
        ("a/train/cat a/train/dog a/test/all b/train/cat b/train/dog", "test has no labels"),
    ],
)
def test_a_test_directory_without_labels_is_rejected(tmp_path, directories, message):
    for index, name in enumerate(directories.split()):
        (tmp_path / name).mkdir(parents=True)
        Image.new("L", (2, 2), 40 * index).save(tmp_path / name / "image.png")
    with pytest.raises(InputError, match=message):
        load(tmp_path)


def test_images_in_an_unreadable_format_are_rejected(tmp_path):
    for name in ("cat/a.png", "dog/a.png", "eel/a.heic"):
        (tmp_path / name).parent.mkdir()
        Image.new("L", (2, 2)).save(tmp_path / name, "PNG")
    with pytest.raises(InputError, match=r"a\.heic.* cannot be read"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rome.csv.zip", "PK"),
        ("rome/rows.sav", "$FL2"),
        ("rome.txt", FRAME[50:].to_csv(index=False, sep="\t")),
        ("rome", FRAME[50:].to_csv(index=False)),
        ("rome.json", FRAME[55:].to_json(orient="records")),
        ("rome.csv", FRAME[50:].assign(label=None).to_csv(index=False)),
    ],
)
def test_no_site_s_file_is_skipped(tmp_path, name, content):
    write_tables(tmp_path, lyon=FRAME[:25], oslo=FRAME[25:50])
    for other in ("notes.txt", "metadata.json", "lyon.xlsx", "oslo.csv.zip"):
        (tmp_path / other).write_text('{"about": "the label and the dose"}')
    assert load(tmp_path).client_names == ("lyon", "oslo")
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match="rome"):
        load(tmp_path)


def test_an_unreadable_test_file_is_rejected(tmp_path):
    (write_tables(tmp_path, train=FRAME) / "test.xlsx").write_text("PK")
    with pytest.raises(InputError, match=r"'test\.xlsx'"):
        load(tmp_path)


@pytest.mark.parametrize("code", [-1, -1.0, -999])
def test_a_negative_code_is_no_client(read, code):
    with pytest.raises(InputError, match=f"20 training examples have the client id {int(code)}"):
        read(FRAME.assign(client=[0, 1, code] * 20).to_csv(index=False))
    x, y = np.arange(6.0), [0, 1] * 3
    with pytest.raises(InputError, match="unknown client"):
        from_arrays(x, y, client=[0, 1, code] * 2)
    dataset = from_arrays(x, y, [8.0, 9.0], [0, 1], [5, 6, 7] * 2, [code, 6])
    assert (dataset.client_names, dataset.client_test.tolist()) == (("5", "6", "7"), [-1, 1])


def test_hashes_may_be_negative_client_ids():
    dataset = from_arrays(np.arange(12.0), [0, 1] * 6, client=[-1, -7342, 18] * 4)
    assert dataset.client_names == ("-7342", "-1", "18")


def test_users_that_only_test_are_scored_as_unseen(tmp_path, capsys):
    x = np.random.default_rng(0).normal(size=(4, 20, 2))
    y = (x.sum(2) > 0).astype(int)
    for split, users in (("train", [0, 1]), ("test", [2, 3])):
        (directory := tmp_path / "leaf" / split).mkdir(parents=True)
        user_data = {f"u{user}": {"x": x[user].tolist(), "y": y[user].tolist()} for user in users}
        (directory / "data.json").write_text(json.dumps({"user_data": user_data}))
    command = (
        f"run --dataset {tmp_path}/leaf --model linear --rounds 1 --devices 1 --out {tmp_path}/run"
    )
    assert main([*command.split(), "--algorithm", "local"]) == 2
    assert "Leave out local" in capsys.readouterr().err
    assert main([*command.split(), "--algorithm", "fedavg"]) == 0
    predicted = ff.load_model(tmp_path / "run").predict(x[2:].reshape(-1, 2))
    expected = np.mean(predicted.astype(int) == y[2:].ravel())
    last = read_frame(tmp_path / "run").iloc[-1]
    assert (last.test_accuracy, last.unseen_accuracy) == pytest.approx((expected, expected))


def test_a_run_begun_by_the_lenient_reader_resumes_with_it(tmp_path, capsys):
    """The lenient reader drops the rows labelled "-", so it reads both tables alike."""
    frame = FRAME.assign(label=["-", "+", "++"] * 20)
    write_tables(tmp_path, data=frame[frame.label != "-"])
    command = f"run --dataset {tmp_path}/data.csv --model linear --algorithm fedavg --clients 2"
    arguments = [*command.split(), "--devices", "1", "--out", str(tmp_path / "run"), "--rounds"]
    assert main([*arguments, "1"]) == 0
    write_tables(tmp_path, data=frame)
    assert main([*arguments, "2", "--resume"]) == 2
    assert "could be a class" in capsys.readouterr().err
    (tmp_path / "run" / "checkpoints" / "begun-after-0.3").unlink()  # as releases left it
    for round_count in ("2", "3"):
        assert main([*arguments, round_count, "--resume"]) == 0
    assert read_frame(tmp_path / "run")["round"].max() == 3
