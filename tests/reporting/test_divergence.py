"""No mean, difference or rank is computed from only the seeds that did not diverge."""

import numpy as np
import pytest

from fedfusion_jax.reporting import details, tables
from fedfusion_jax.reporting.comparison import list_series
from fedfusion_jax.reporting.conclusion import conclusion
from fedfusion_jax.results import intervals, statistics
from fedfusion_jax.results.reader import read_run
from tests.reporting.test_tables import column
from tests.results.synthetic import flat, record, regression, scored_on_rows, write_run


def write_diverged_run(directory, scores):
    """Write a run in which the last algorithm has a further seed, which diverged."""
    algorithm = [*scores][-1]
    diverged = record(algorithm, len(scores[algorithm]), [0.1], diverged=True)
    return read_run(write_run(directory, [*flat(scores), diverged]))


def test_no_difference_is_taken_from_a_baseline_that_diverged(tmp_path):
    run = write_diverged_run(tmp_path, {"krum": [0.7, 0.7, 0.7], "fedavg": [0.5, 0.6]})
    table = tables.results_table(run)
    assert column(table, "Accuracy (%)") == ["70.0 ± 0.0", "diverged in 1 of 3"]
    assert column(table, "Difference") == ["n/a", "baseline"]
    assert "krum: no difference is given, since fedavg diverged." in table.text()
    assert run.summary["paired_differences"]["krum"]["mean"] is None
    assert conclusion(list_series([run]), 1).startswith(
        "krum, the only federated method that did not diverge, has a mean test accuracy of 70.0%. "
        "fedavg diverged under 1 of 3 seeds, and is not ranked."
    )


@pytest.mark.parametrize(("surviving_score", "is_clear"), [(0.6, True), (0.9, False)])
def test_a_lead_is_clear_only_above_the_surviving_seeds(surviving_score, is_clear, tmp_path):
    scores = {"fedavg": [0.5] * 3, "krum": [0.7] * 3, "median": [surviving_score] * 2}
    text = conclusion(list_series([write_diverged_run(tmp_path, scores)]), 2)
    assert text.startswith("krum is the best" if is_clear else "No federated method is clearly")
    assert "median diverged under 1 of 3 seeds" in text


def test_the_tables_by_class_metric_and_client_have_no_mean_either(tmp_path):
    hits = np.arange(60) < 45
    records = [scored_on_rows(name, seed, hits) for name in ("fedavg", "krum") for seed in (0, 1)]
    for scored in records:
        scored.by_client.update(test_accuracy=np.full(6, 0.75), test_examples=np.full(6, 10))
    records[-1] = record("krum", 1, [0.1], diverged=True)
    series = list_series([read_run(write_run(tmp_path, records))])
    for table in (details.class_table(series), details.each_client_table(series)):
        assert set(column(table, "krum")) == {"n/a"} and "n/a" not in column(table, "fedavg")
    for table in (details.client_table(series), details.metrics_table(series)):
        fedavg, krum = (row[1:] for row in table.rows[:2])
        assert set(krum) == {"n/a"} and "n/a" not in fedavg


def test_a_seed_whose_score_overflows_counts_as_diverged():
    records = [regression("fedavg", seed, [9, last]) for seed, last in enumerate([1, 3, np.inf])]
    assert statistics.mean_score(records[:2]).mean == pytest.approx(5.5)
    assert statistics.mean_score(records) is None and intervals.score(records) is None
