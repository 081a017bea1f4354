"""What a report claims: the best method, and the comparison of tuned and of timed runs."""

import dataclasses
import json

import numpy as np
import pytest
from scipy import stats

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import plots, tables, tuning
from fedfusion_jax.reporting.comparison import list_series
from fedfusion_jax.reporting.conclusion import conclusion
from fedfusion_jax.reporting.report import write_report
from fedfusion_jax.results.reader import read_run
from tests.reporting.test_tables import column
from tests.results.synthetic import flat, record, scored_on_rows, timed, write_run, write_tuning


def with_hits(folder, hits, seeds=3):
    """A run in which each algorithm is right on the first so many of 600 examples."""
    rows = np.arange(600)
    records = [
        scored_on_rows(name, seed, rows < count + seed)
        for name, count in hits.items()
        for seed in range(seeds)
    ]
    return read_run(write_run(folder, records, extra={"guessing": {"test_accuracy": 0.55}}))


@pytest.mark.parametrize(
    ("mine", "seeds", "bold", "opening"),
    [
        (360, 3, [(1, 2)], "Mine is the best federated method, with a test accuracy of 60.2%"),
        (302, 3, [], "No federated method is clearly the best: Mine leads"),
        (360, 1, [], "No federated method is clearly the best"),
    ],
)
def test_only_a_federated_method_that_clearly_leads_is_the_best(
    tmp_path, mine, seeds, bold, opening
):
    hits = {"fedavg": 300, "m.py:f:label=Mine": mine, "local": 500, "centralized": 550}
    run = with_hits(tmp_path, hits, seeds)
    table, text = tables.results_table(run), conclusion(list_series([run]), 3)
    assert column(table, "Algorithm") == ["fedavg", "Mine", "local *", "centralized *"]
    assert table.rows[-1][:3] == ["guessing *", "", "55.0"]
    assert table.bold == bold and text.startswith(opening)
    assert ("one seed cannot show" in text) == (seeds == 1)
    assert text.endswith("Guessing scores 55.0%" + ", which is as good" * (mine < 330) + ".")


def test_intervals_are_corrected_and_say_when_they_cover_only_the_seeds(tmp_path):
    scores = {"fedavg": [0.5] * 3, "a": [0.6, 0.61, 0.62], "b": [0.4] * 3, "c": [0.3] * 3}
    table = tables.results_table(write_run(tmp_path, flat(scores)))
    margin = stats.t.ppf(1 - 0.025 / 3, 2) / 3**0.5
    assert column(table, "95% interval")[1] == f"[{11 - margin:+.1f}, {11 + margin:+.1f}]"
    caption = table.latex().partition("caption")[2]
    for words in (
        "data digits",
        "6 rounds",
        "seeds 0, 1, 2",
        "seeds only",
        "3 comparisons",
        "Bold",
    ):
        assert words in caption


def test_a_run_that_the_clock_ends_is_compared_at_equal_time(tmp_path):
    records = [
        timed("fedavg", 0, [0.2, 0.4, 0.9], [40, 80, 120]),  # its last test comes too late
        timed("fedavg", 1, [0.3, 0.9], [60, 110]),
        *(timed("fedbuff", seed, np.arange(1, 11) / 20, np.arange(1, 11) * 10) for seed in (0, 1)),
    ]
    run = read_run(write_run(tmp_path, records, seconds=100.0, rounds=10**6))
    table = tables.results_table(run, target=0.3)
    assert column(table, "Accuracy (%)") == ["35.0 ± 7.1", "46.0 ± 0.0"]  # 45 four times, then 50
    assert column(table, "Difference") == ["baseline", "+11.0"]
    assert column(table, "Seconds to 30%") == ["70.0", "60.0"]
    assert column(table, "Bytes to 30%") == ["4.50 kB", "18.0 kB"]
    assert "did only" not in table.text() and "first 100 simulated seconds" in table.text()
    x, y = plots.plot_time(run).axes[0].lines[0].get_xydata().T
    assert (x[0], x[-1]) == (60, 100)
    np.testing.assert_allclose(y, np.where(x < 80, 25, 35), rtol=1e-6)

    unfinished = tables.results_table(write_run(tmp_path / "b", records, seconds=115.0)).text()
    assert "fedbuff: seeds 0, 1 did only 100 of 115 simulated seconds" in unfinished
    with pytest.raises(InputError, match="has a clock"):
        plots.plot_time(write_run(tmp_path / "c", [record("fedavg", 0, [0.5])]))


def test_the_round_in_which_a_seed_diverged_is_not_drawn_as_a_time(tmp_path):
    untested = timed("fedavg", 1, [np.nan, np.nan], [40, 80])
    records = [timed("fedavg", 0, [0.2, 0.4], [40, 80])]
    run = write_run(tmp_path, [*records, dataclasses.replace(untested, diverged_round=2)])

    def crosses(figure):
        return [line.get_xdata()[0] for line in figure.axes[0].lines if line.get_marker() == "x"]

    assert crosses(plots.plot_curves(run)) == [2]
    assert crosses(plots.plot_time(run)) == []


def test_a_tuned_run_shows_its_search_and_is_compared_with_its_rival(tmp_path, unrendered):
    write_run(tmp_path, flat({"fedavg": [0.5], "fedprox:label=Prox": [0.6]}))
    run = read_run(write_tuning(tmp_path, "fedavg", "fedprox:label=Prox"))
    assert column(tables.results_table(run), "Difference") == ["-10.0", "baseline"]
    assert "3 trials, scored by accuracy on 200 held-out" in tables.latex_table(run)
    assert tuning.tuning_table(run).rows[1:] == [
        [
            "Prox",
            "1 complete, 1 diverged, 1 pruned",
            "80.0",
            "lr",
            "0.001 to 1, log (widened)",
            "0.1",
        ],
        ["", "", "", "norm_stats", "auto, pooled", "pooled"],
    ]
    _, pruned, diverged, winner = plots.plot_tuning(run).axes[1].lines
    assert [line.get_xydata().tolist() for line in (pruned, diverged, winner)] == [
        [[0.01, 50]],
        [[1, 0]],
        [[0.1, 80]],
    ]
    assert "tuning.pdf" in write_report(tmp_path).read_text("utf-8")
    (tmp_path / "tuning.json").write_text(json.dumps({"format_version": 3}))
    with pytest.raises(InputError, match=r"tuning\.json is damaged"):
        read_run(tmp_path)
