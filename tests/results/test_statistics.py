import numpy as np
import pytest
from scipy import stats

from fedfusion_jax.results import statistics
from tests.results.synthetic import record

NAN = np.nan


def test_the_score_is_the_mean_of_the_last_five_evaluated_rounds():
    accuracy = [0.9, NAN, 0.1, NAN, 0.2, 0.3, NAN, 0.4, 0.5, NAN]
    assert statistics.score(record("fedavg", 0, accuracy)) == pytest.approx(0.3)
    assert statistics.score(record("fedavg", 0, [0.2, 0.4])) == pytest.approx(0.3)


@pytest.mark.parametrize(("accuracy", "diverged"), [([0.5], True), ([NAN], False), ([], False)])
def test_a_diverged_or_unevaluated_seed_has_no_score(accuracy, diverged):
    assert statistics.score(record("fedavg", 0, accuracy, diverged=diverged)) is None


@pytest.mark.parametrize("seeds", [2, 3, 5, 32])
def test_the_paired_interval_is_that_of_a_paired_t_test(seeds):
    ours, theirs = np.random.default_rng(seeds).uniform(size=(2, seeds))
    differences = statistics.paired_differences(
        [record("a", seed, [ours[seed]]) for seed in range(seeds)],
        [record("b", seed, [theirs[seed]]) for seed in reversed(range(seeds))],
    )
    expected = stats.ttest_rel(ours, theirs).confidence_interval(0.95)
    found = statistics.estimate(list(differences.values()))
    assert found.interval == pytest.approx(tuple(expected), abs=1e-5)


def test_one_seed_has_no_spread_or_interval():
    assert statistics.estimate([0.4]) == statistics.Estimate(1, 0.4, None, None)


def test_only_seeds_that_both_scored_in_the_same_rounds_are_paired():
    ours = [record("a", seed, [0.7, 0.7]) for seed in range(4)]
    theirs = [
        record("b", 0, [0.5, 0.5]),
        record("b", 1, [0.5]),
        record("b", 2, [0.5, 0.5], diverged=True),
    ]
    assert statistics.paired_differences(ours, theirs) == {0: pytest.approx(0.2)}


def test_rounds_to_target_counts_a_tie_and_skips_unevaluated_rounds():
    history = record("fedavg", 0, [0.1, NAN, 0.7, 0.6, 0.8])
    assert [statistics.rounds_to_target(history, t) for t in (0.7, 0.75, 0.9)] == [3, 5, None]
