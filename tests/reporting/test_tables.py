import re

import numpy as np
import pytest

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import tables
from fedfusion_jax.results.reader import read_run
from tests.results.synthetic import flat, label_counts, record, regression, write_run


def cells(text):
    lines = text.split("\n\n")[0].splitlines()
    return [re.split(r"\s{2,}", line.strip()) for line in lines if not line.startswith("guessing")]


def column(table, name):
    return [
        row[table.header.index(name)]
        for row in table.rows
        if "guessing" not in row[table.name_column]
    ]


def test_the_closing_table_against_numbers_worked_by_hand(tmp_path):
    scores = {"oracle": [0.5, 0.7, 0.9], "fedavg": [0.4, 0.5, 0.6]}
    text = tables.closing_table(write_run(tmp_path, flat(scores)))
    assert cells(text) == [
        ["Algorithm", "Seeds", "Accuracy (%)", "Difference", "95% interval"],
        ["oracle *", "3", "70.0 ± 20.0", "+20.0", "[-4.8, +44.8]"],  # 20 ± 4.303 × 10 / √3
        ["fedavg", "3", "50.0 ± 10.0", "baseline"],
    ]
    assert "* A reference, not a federated method." in text
    totals = sum(label_counts(seed).sum(0) for seed in range(3))  # an old folder has only these
    assert text.splitlines()[3].split() == [
        "guessing",
        "*",
        f"{100 * max(totals) / sum(totals):.1f}",
    ]


def test_without_fedavg_the_first_is_the_baseline_and_one_seed_has_no_interval(tmp_path):
    text = tables.closing_table(write_run(tmp_path, flat({"krum": [0.5], "median": [0.4]})))
    assert cells(text)[1:] == [["krum", "50.0", "baseline"], ["median", "40.0", "-10.0"]]


def test_diverged_unfinished_and_unstarted_seeds_are_all_shown(tmp_path):
    records = [
        *flat({"fedavg": [0.5, 0.5], "fedfusion": [0.7]}),
        record("fedfusion", 1, [0.1, 0.1], diverged=True),
        record("fedadam", 0, [0.1], diverged=True),
        record("fedprox", 0, [0.3] * 2),
    ]
    records[2].history["fallback"][0] = True
    text = tables.closing_table(write_run(tmp_path, records))
    assert cells(text)[2:] == [
        ["fedfusion", "1 of 2", "diverged in 1 of 2", "n/a"],
        ["fedadam", "0 of 1", "diverged", "n/a"],
        ["fedprox", "1", "30.0", "n/a"],
    ]
    assert "fedfusion: seed 1 diverged in round 2 and has no score; no mean is given" in text
    assert "the other seeds score 70.0; 1 round used FedAvg's" in text
    assert "fedprox: seed 0 did only 2 of 6 rounds; 0 of 1 seeds paired" in text
    assert "fedprox: seed 1 not started" in text


def test_rounds_to_a_target(tmp_path):
    curves = [[0.1, 0.6, 0.7], [0.1, 0.2, 0.6], [0.1, 0.2, 0.3]]
    write_run(tmp_path, [record("fedavg", seed, curve) for seed, curve in enumerate(curves)])
    assert column(tables.results_table(tmp_path, 0.6), "Rounds to 60%") == ["2.5 (2 of 3)"]
    assert column(tables.results_table(tmp_path, 0.8), "Rounds to 80%") == ["not reached"]
    assert tables.results_table(tmp_path).header[-1] == "Rounds to 32%"  # the score is 2.9 / 9
    with pytest.raises(InputError, match="from 0 to 1"):
        tables.results_table(tmp_path, 80)


def test_runs_are_paired_only_on_the_same_data(tmp_path):
    fused = flat({"fedfusion": [0.7, 0.8]})
    redrawn = read_run(write_run(tmp_path / "redrawn", fused))
    redrawn.label_counts[1][0, 0] += 1
    runs = [
        write_run(tmp_path / "base", flat({"fedavg": [0.5, 0.6]})),
        write_run(tmp_path / "same", fused),
        write_run(tmp_path / "other", fused, dataset="mnist"),
        redrawn,
    ]
    table = tables.results_table(runs)
    assert column(table, "Algorithm")[:2] == ["fedavg (base)", "fedfusion (same)"]
    assert column(table, "Difference") == ["baseline", "+20.0", "n/a", "n/a"]


@pytest.mark.parametrize(
    ("first", "second", "paired"),
    [
        ({}, {"validation": 200}, False),
        ({"validation": 200}, {"validation": 200}, True),
        ({}, {"holdout_clients": ["va"]}, False),
        ({}, {"test_fraction": 0.5}, False),
        ({}, {"task": "classification", "missing": "fill", "data_dir": "elsewhere"}, True),
        ({"extra": {"data_fingerprint": "a"}}, {"extra": {"data_fingerprint": "b"}}, False),
        (
            {"extra": {"data_fingerprint": "a"}},
            {"extra": {"data_fingerprint": "a"}, "dataset": "moved"},
            True,
        ),
    ],
)
def test_only_scores_on_the_same_examples_are_paired(tmp_path, first, second, paired):
    runs = [
        write_run(tmp_path / "a", flat({"fedavg": [0.5]}), **first),
        write_run(tmp_path / "b", flat({"fedavg": [0.6]}), **second),
    ]
    table = tables.results_table(runs)
    assert ("+10.0" in table.rows[1]) == paired
    assert ("Validation accuracy (%)" in table.header) == ("validation" in first)
    assert ("validation" in table.notes[0]) == ("validation" in second)


def test_a_row_on_validation_says_so_even_if_named_by_its_folder(tmp_path):
    many = {"validation": 200, "lr": 1, "momentum": 0, "batch_size": 3}
    records = flat({"fedavg": [0.5]})
    runs = [write_run(tmp_path / "a", records), write_run(tmp_path / "b", records, **many)]
    assert column(tables.results_table(runs), "Algorithm") == [
        "fedavg (a)",
        "fedavg (b, validation)",
    ]


def test_a_method_with_a_diverged_seed_is_not_bold_and_nor_is_a_tie(tmp_path):
    scores = {"fedavg": [0.5] * 2, "krum": [0.7] * 2, "centralized": [0.9] * 2}
    write_run(tmp_path, flat(scores))
    assert re.findall(r"\*\*(\S+) ±", tables.markdown_table(tmp_path)) == ["70.0"]
    assert re.findall(r"\\textbf{(.*?) ", tables.latex_table(tmp_path)) == ["70.0"]
    wild = [*flat(scores | {"wild": [0.8] * 2}), record("wild", 2, [0.1], diverged=True)]
    for records in (wild, flat(scores | {"median": [0.69, 0.72]})):
        assert not tables.results_table(write_run(tmp_path, records)).bold


def test_where_lower_is_better_so_are_the_best_the_target_and_the_difference(tmp_path):
    curves = {"fedavg": [[9, 5, 4.6], [9, 6, 5.4]], "mine": [[8, 3, 1], [6, 4, 2]]}
    records = [regression(name, seed, c) for name in curves for seed, c in enumerate(curves[name])]
    table = tables.results_table(write_run(tmp_path / "a", records))
    assert column(table, "RMSE") == ["6.500 ± 0.424", "4.000 ± 0.000"]
    assert column(table, "Difference") == ["baseline", "-2.5"]
    assert column(table, "Rounds to 6.5") == ["2", "1.5"]
    assert not table.bold  # the two seeds' differences are too far apart
    steady = [regression(name, seed, [x]) for name, x in (("a", 3), ("b", 2)) for seed in (0, 1)]
    assert tables.results_table(write_run(tmp_path / "c", steady)).bold == [(1, 2)]
    with pytest.raises(InputError, match="scored by accuracy and rmse"):
        tables.results_table([tmp_path / "a", write_run(tmp_path / "b", flat({"fedavg": [0.5]}))])


def test_bytes_are_totalled_and_epsilon_is_the_last_rounded_up(tmp_path):
    records = flat({"fedavg": [0.5], "private": [0.4, 0.4], "resumed": [0.5]}, rounds=2)
    for given, sent in zip(records, [[2e6, 1e6], [5e3, 0], [1e3, 1e3], [np.nan, 1]], strict=True):
        given.history["bytes_up"] = np.float32(sent)
    records[1].history["epsilon"], records[2].history["epsilon"] = np.array([[1, 1.9], [1, 2.001]])
    records[1].history["private"] = records[2].history["private"] = np.ones(2, bool)
    table = tables.results_table(write_run(tmp_path, records))
    assert column(table, "Sent up") == ["3.00 MB", "3.50 kB", "n/a"]
    assert column(table, "ε") == ["n/a", "2.01", "n/a"]
    costs = read_run(tmp_path).summary["costs"]
    assert costs["private"] == {
        "bytes_up": 3500,
        "bytes_down": None,
        "epsilon": 2.001,
        "private": True,
    }


def test_in_a_sweep_each_point_has_its_own_baseline_unless_a_row_is_named(tmp_path):
    runs = [
        write_run(tmp_path / "a", flat({"fedavg": [0.5], "fedfusion": [0.6]}), lr=0.01),
        write_run(tmp_path / "b", flat({"fedavg": [0.7], "fedfusion": [0.9]}), lr=0.1),
    ]
    table = tables.results_table(runs)
    assert column(table, "Difference") == ["baseline", "+10.0", "+20.0", "+20.0"]
    assert column(table, "Against") == ["", "1", "1", "3"]
    table = tables.results_table(runs, baseline="fedfusion (lr=0.1)")
    assert column(table, "Difference") == ["-40.0", "-30.0", "-20.0", "baseline"]
    with pytest.raises(InputError, match="'krum' is not among"):
        tables.results_table(runs, baseline="krum")


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("<b>x</b>", r"\<b\>x\</b\>", r"\textless{}b\textgreater{}x\textless{}/b\textgreater{}"),
        ("=1+1", "=1+1", "=1+1"),
        ("a_b$", r"a\_b\$", r"a\_b\$"),
        ("[a](b)", r"[a]\(b)", "{[}a{]}(b)"),
        ("a|b&c%\nd", r"a\|b\&c% d", r"a\textbar{}b\&c\% d"),
        (r"\x{y}", r"\\x{y}", r"\textbackslash{}x\{y\}"),
    ],
)
def test_names_stay_text(tmp_path, name, markdown, latex):
    write_run(tmp_path, flat({name: [0.5], "other": [0.4]}))
    assert tables.markdown_table(tmp_path).count(markdown) == 2  # its row, and the note
    assert tables.latex_table(tmp_path).count(latex) == 2
