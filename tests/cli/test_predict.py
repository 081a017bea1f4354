"""`fedfusion predict`, and `load_model` on raw examples. No run's training data is left on disk."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from PIL import Image
from scipy import special
from sklearn import metrics

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.runs.results import read_frame

CLASSES = ["=1+1", "high", "low"]
SHARES = [f"p_{name}" for name in CLASSES]
QUICK = "--devices 1 --model linear --rounds 3 --lr 0.05 --batch-size 8 --algorithm fedavg"


def patients(count, seed):
    rng = np.random.default_rng(seed)
    dose, age = rng.normal([100, 50], 10, (count, 2)).round(1).T
    ward = rng.choice(["east", "north", "west"], count)
    return pd.DataFrame(
        {
            "patient_id": [f"{seed}{number:04}" for number in range(count)],
            "client": rng.choice(["lund", "pisa"], count),
            "dose": dose,
            "age": np.where(np.arange(count) % 7 == 3, np.nan, age),
            "ward": ward,
            "label": np.array(CLASSES)[np.digitize(dose + 5 * (ward == "east"), [96, 106])],
        }
    )


TRAIN, TEST = patients(120, 1), patients(24, 0)


def trained(root, train, test, flags="", encoding=None, **options):
    """The folder of a run on these tables, and the data set as that run had it."""
    (source := root / "data").mkdir()
    train.to_csv(source / "train.csv", index=False)
    test.to_csv(source / "test.csv", index=False)
    typed = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main([*f"run --dataset {source} --out {root}/run {QUICK} {flags}".split(), *typed]) == 0
    data = ff.load(source, encoding=encoding, **options)
    shutil.rmtree(source)
    return root / "run", data


def predicted(run, given, flags=""):
    if isinstance(given, pd.DataFrame):
        given.to_csv(run.parent / "new.csv", index=False)
        given = run.parent / "new.csv"
    assert main(f"predict {run} {given} --out {run}.csv --overwrite {flags}".split()) == 0
    return pd.read_csv(f"{run}.csv", dtype={"patient_id": str}, keep_default_na=False)


def assert_prints_the_runs_scores(output, run, names, algorithm="fedavg"):
    printed = dict(re.findall(r"^  (\w+) +(\S+)$", output, re.MULTILINE))
    last = read_frame(run).query("algorithm == @algorithm").iloc[-1]
    for name in names.split():
        assert float(printed[name]) == pytest.approx(last[f"test_{name}"], rel=1e-3), name


def by_hand(run, x, **choice):
    layer = ff.load_model(run, **choice).variables["params"]["output"]
    return x.reshape(len(x), -1).astype(float) @ layer["kernel"] + layer["bias"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A run whose test set is `TEST`, and then the same rows in a ward that training never saw."""
    test = pd.concat([TEST, TEST.assign(ward="annex")])
    return trained(tmp_path_factory.mktemp("study"), TRAIN, test, "--algorithm fedavg local")


def test_each_row_gets_what_the_runs_own_test_gave_it(study):
    run, data = study
    tested = special.softmax(by_hand(run, data.x_test, algorithm="fedavg"), 1)
    reported = read_frame(run).query("algorithm == 'fedavg'").test_loss.iloc[-1]
    assert metrics.log_loss(data.y_test, tested) == pytest.approx(reported, rel=1e-4)
    model = ff.load_model(run, "fedavg")

    @settings(max_examples=15)
    @given(
        st.permutations(list(TEST)),
        st.sets(st.sampled_from(["label", "client"])),
        st.lists(st.tuples(st.integers(0, len(TEST) - 1), st.booleans()), min_size=1, max_size=4),
        st.sampled_from(["annex", "7", "ward 9, south", "Ø"]),
    )
    def check(columns, left_out, chosen, unseen):
        rows, moved = np.array(chosen).T
        table = TEST.iloc[rows].assign(ward=np.where(moved, unseen, TEST.ward.iloc[rows]))
        table = table[[name for name in columns if name not in left_out]]
        found, expected = predicted(run, table, "--algorithm fedavg"), tested[rows + 24 * moved]
        assert found.patient_id.tolist() == table.patient_id.tolist()
        np.testing.assert_allclose(found[SHARES], expected, atol=1e-5)
        classes = np.array(CLASSES)[expected.argmax(1)].tolist()
        assert found.prediction.str.removeprefix("'").tolist() == classes
        assert model.predict(table).tolist() == classes

    check()


@pytest.mark.parametrize("algorithm", ["fedavg", "local"])
def test_labels_give_the_runs_scores_even_under_the_clients_own_models(study, algorithm, capsys):
    found = predicted(
        study[0], pd.concat([TEST, TEST.assign(ward="annex")]), f"--algorithm {algorithm}"
    )
    names = "accuracy balanced_accuracy f1 auc"
    assert_prints_the_runs_scores(capsys.readouterr().out, study[0], names, algorithm)
    assert found.unseen_categories.tolist() == [""] * 24 + ["ward"] * 24


def test_a_client_can_be_named_and_must_be_if_the_file_does_not(study, capsys):
    run, data = study
    found = predicted(run, TEST, "--algorithm local --client pisa")
    assert list(found) == ["patient_id", "prediction", *SHARES]
    own = by_hand(run, data.x_test[:24], algorithm="local", client="pisa")
    np.testing.assert_allclose(found[SHARES], special.softmax(own, 1), atol=1e-5)
    TEST.drop(columns="client").to_csv(file := run.parent / "nobody.csv", index=False)
    assert main(f"predict {run} {file} --algorithm local --out {file}.csv".split()) == 2
    assert "Choose one with --client" in capsys.readouterr().err


def test_odd_rows_are_kept_and_marked_and_text_stays_text(study, capsys):
    table = TEST[:4].assign(
        patient_id=["=cmd()", "007", 'a,"b"', "007"],
        dose=[100, 100_000, np.nan, 60],
        label=["low", None, "new class", "=1+1"],
    )
    found = predicted(study[0], table, "--algorithm fedavg")
    assert found.patient_id.tolist() == ["'=cmd()", "007", 'a,"b"', "007"]
    assert found.far_outside_training.tolist() == ["", "dose", "", ""]
    assert found.prediction[3] == "'=1+1"
    output, errors = capsys.readouterr()
    assert "Scores on the 2 that" in output and "1 of 4 examples have values far outside" in errors
    assert "2 of 4 examples have no label, or another" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("RUN new.csv --out new.csv --overwrite", "one of the inputs"),
        ("RUN new.csv --out link.csv --overwrite", "one of the inputs"),
        ("RUN . --out short.csv --overwrite", "among the examples"),
        ("RUN new.csv --out short.csv", "--overwrite"),
        ("RUN new.csv --out RUN/metrics.csv --overwrite", "the run's own"),
        ("RUN absent.csv --out out.csv", "does not exist"),
        (". new.csv --out out.csv", "not a run's folder"),
        ("RUN new.csv --out out.csv", "--algorithm"),
        ("RUN new.csv --out out.csv --algorithm fedavg --seed 4", "--seed"),
        ("RUN new.csv --out out.csv --algorithm local --client piza", "Did you mean pisa"),
        ("RUN short.csv --out out.csv --algorithm fedavg", "dose"),
    ],
)
def test_a_mistake_changes_nothing(study, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TEST.to_csv("new.csv", index=False)
    TEST.drop(columns="dose").to_csv("short.csv", index=False)
    Path("link.csv").symlink_to("new.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["predict", *arguments.replace("RUN", str(study[0])).split()]) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_first_model_reads_other_columns_classes_and_means_as_it_did(study, tmp_path):
    later = patients(200, 2).query("dose > 100")[list(TEST)[::-1]]  # and so of two classes
    (first,) = study[0].glob("models/fedavg-*")
    flags = f"--init-from {first} --lr 0 --rounds 1"
    run, _ = trained(tmp_path, later, TEST, flags, study[1].encoding)
    expected = predicted(study[0], TEST, "--algorithm fedavg")
    pd.testing.assert_frame_equal(predicted(run, TEST), expected, atol=1e-5)


def test_a_new_class_leaves_the_others_their_weights(study, tmp_path):
    TRAIN.replace({"label": {"=1+1": "zero"}}).to_csv(tmp_path / "new.csv", index=False)
    model, (file,) = ff.load_model(study[0], "fedavg"), study[0].glob("models/fedavg-*")
    data = ff.load(tmp_path / "new.csv", encoding=model.encoding)
    assert data.class_names == ("high", "low", "zero")
    old = model.variables["params"]["output"]["kernel"]
    new = ff.read_variables(file, data)["params"]["output"]["kernel"]
    np.testing.assert_array_equal(new, np.column_stack([old[:, 1:], 0 * old[:, 0]]))
    with pytest.warns(ff.InputWarning, match="scaled otherwise"):
        ff.read_variables(file, ff.load(tmp_path / "new.csv"))


def test_a_regression_is_in_the_targets_units(tmp_path, capsys):
    train, test = (t.assign(cost=300 * t.dose, risk=t.dose / -1000) for t in (TRAIN, TEST))
    options = {"task": "regression", "label_column": "cost,risk", "ignore_columns": "label"}
    run, _ = trained(tmp_path, train, test, "--rounds 10 --lr 0.02", **options)
    found = predicted(run, test)[["prediction_cost", "prediction_risk"]]
    np.testing.assert_allclose(found, test[["cost", "risk"]], rtol=0.01)
    np.testing.assert_allclose(ff.load_model(run).predict(tmp_path / "new.csv"), found, rtol=1e-5)
    assert_prints_the_runs_scores(capsys.readouterr().out, run, "rmse mae r2")
    loss = metrics.mean_squared_error(test[["cost", "risk"]], found)
    assert read_frame(run).test_loss.iloc[-1] == pytest.approx(loss, rel=1e-2)


def test_several_labels_are_joined(tmp_path, capsys):
    train, test = (t.assign(label=t.label.str.strip("=") + ";" + t.ward) for t in (TRAIN, TEST))
    run, data = trained(tmp_path, train, test, task="multilabel")
    found, logits = predicted(run, test), by_hand(run, data.x_test)
    names = np.array(data.class_names)
    np.testing.assert_allclose(found[[f"p_{n}" for n in names]], special.expit(logits), atol=1e-5)
    assert found.prediction.tolist() == [";".join(names[row > 0]) for row in logits]
    assert_prints_the_runs_scores(capsys.readouterr().out, run, "accuracy f1 auc")


def test_sentences_are_continued(tmp_path, capsys):
    table = pd.DataFrame({"text": ["ann likes tea", "bob hates rain"] * 10})
    flags = "--model transformer --clients 2 --local-epochs 5"
    run, _ = trained(tmp_path, table, table[:2], flags, task="next-token")
    predicted(run, table[:2])
    assert_prints_the_runs_scores(capsys.readouterr().out, run, "accuracy perplexity")
    (tmp_path / "new.txt").write_text("Bob\nann likes\nrain tea rain bob hates\n")
    found = predicted(run, tmp_path / "new.txt")
    assert found.prediction.tolist() == ["hates", "tea", "rain"]
    np.testing.assert_allclose(found.filter(like="p_").sum(axis=1), 1, atol=1e-5)


def test_images_are_named_by_their_files(tmp_path):
    for number in range(20):
        (folder := tmp_path / "images" / ["dark", "light"][number % 2]).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("L", (4, 4), number + 200 * (number % 2)).save(folder / f"{number}.png")
    run = tmp_path / "run"
    assert main(f"run --dataset {tmp_path}/images --out {run} --clients 2 {QUICK}".split()) == 0
    (tmp_path / "new").mkdir()
    for name, grey in (("a.png", 0), ("b.png", 255)):
        Image.new("RGB", (9, 7), (grey,) * 3).save(tmp_path / "new" / name)
    found = predicted(run, tmp_path / "new")
    assert [Path(file).name for file in found.file] == ["a.png", "b.png"]
    expected = special.softmax(by_hand(run, np.repeat([[0], [1]], 16, 1)), 1)
    np.testing.assert_allclose(found[["p_dark", "p_light"]], expected, atol=1e-5)


def test_a_model_without_an_encoding_says_how_to_get_one(tmp_path, capsys):
    run = shutil.copytree(Path(__file__).parents[1] / "released" / "parts", tmp_path / "run")
    digits, algorithm = ff.load("digits"), "scaffold:smoothing=0.5"
    np.savez(tmp_path / "new.npz", x=digits.x_test)
    words = f"predict {run} {tmp_path}/new.npz --out {tmp_path}/out.csv --algorithm {algorithm}"
    assert main(words.split()) == 2
    assert "--resume" in capsys.readouterr().err
