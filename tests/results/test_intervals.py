"""Intervals hold the true difference as often as they claim, in studies that are simulated."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from fedfusion_jax.errors import InputError
from fedfusion_jax.results import intervals
from fedfusion_jax.results.folds import join_folds
from fedfusion_jax.results.influence import Influence, influence
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.results.records import Record, Run, Scoring
from tests.results.synthetic import scored_on_rows, write_run

SCORES = {
    "accuracy": lambda values, y: values.mean(),
    "rmse": lambda values, y: np.sqrt(values.mean(0)).mean(),
    "perplexity": lambda values, y: np.exp(np.average(values, weights=(y != 0).sum(1))),
    "auc": lambda values, y: np.mean(
        ((stats.rankdata(values, axis=0) * y).sum(0) / y.sum(0) - (y.sum(0) + 1) / 2)
        / (1 - y).sum(0)
    ),
}


def measured(metric, skill, y):
    """What the metric measures on rows, for a model that is this good on each."""
    if metric == "auc":
        return y * skill[:, None] + np.cos(40 * skill[:, None] + np.arange(3)[None])
    errors = np.logaddexp(0, -skill)
    return {"accuracy": skill > 0, "rmse": errors[:, None] ** 2 * [1, 4], "perplexity": errors}[
        metric
    ]


def targets(metric, rng, rows):
    if metric == "perplexity":
        return (np.arange(5) < rng.integers(1, 6, (rows, 1))).astype(int)
    return (rng.random((rows, 3)) < 0.4).astype(float)


def record(metric, seed, values, y, group):
    score, one = SCORES[metric](values, y), np.zeros(len(y), int)
    moves = influence(metric, values, y, one)
    history = {"round": np.ones(1, int), "evaluated": np.ones(1, bool)}
    history[f"test_{metric}"] = np.array([score])
    by_client = {"test_examples": np.array([len(y)]), f"test_{metric}": np.array([score])}
    found = Influence(moves, moves, one, group, one, metric)
    return Record("a", seed, history, True, None, Scoring(metric), by_client, found)


@pytest.mark.parametrize("metric", SCORES)
def test_influences_are_those_of_leaving_each_example_out(metric):
    rng = np.random.default_rng(0)
    y, sets = targets(metric, rng, 400), np.arange(400) % 2
    values = measured(metric, rng.normal(0.5, 1, 400).round(1), y)
    score = metrics.roc_auc_score if metric == "auc" else lambda y, x: SCORES[metric](x, y)
    found = influence(metric, values, y, sets)
    for row in range(0, 400, 37):
        own = sets == sets[row]
        rest = own & (np.arange(400) != row)
        change = score(y[own], values[own]) - score(y[rest], values[rest])
        assert found[row] == pytest.approx(change, rel=0.1, abs=1e-5)


def study(metric, rng, groups, size, seeds, wobble):
    """Two methods' records on one test set, whose groups each suit one of them more."""
    y = np.repeat(targets(metric, rng, groups), size, 0)
    group, easy = np.repeat(np.arange(groups), size), rng.normal(size=groups)
    methods = []
    for skill in (0.8, 0.5):
        suits = (skill + easy + rng.normal(0, 0.7, groups))[group]
        runs = (suits + wobble * (rng.normal() + rng.normal(0, 3, len(y))) for _ in range(seeds))
        methods.append(
            [record(metric, s, measured(metric, x, y), y, group) for s, x in enumerate(runs)]
        )
    return methods


def covered(estimates, truth):
    return np.mean([low <= truth <= high for low, high in (x.interval for x in estimates)])


@pytest.mark.parametrize(
    ("metric", "size", "seeds", "wobble"),
    [
        ("accuracy", 1, 3, 0.01),
        ("accuracy", 1, 3, 0.3),
        ("accuracy", 5, 1, 0),
        ("rmse", 5, 2, 0.01),
        ("perplexity", 1, 3, 0.01),
        ("auc", 3, 1, 0),
    ],
)
def test_an_interval_covers_the_true_difference(metric, size, seeds, wobble):
    rng = np.random.default_rng(1)
    count, groups = (8, 20_000) if wobble < 0.1 else (600, 400)
    truths = (study(metric, rng, groups, 1, 1, wobble) for _ in range(count))
    truth = np.mean([intervals.difference(*methods).mean for methods in truths])
    studies = [study(metric, rng, 120, size, seeds, wobble) for _ in range(150)]
    found = [intervals.difference(*methods) for methods in studies]
    assert covered(found, truth) >= 0.91  # 0.95 less two standard errors of 150 studies
    assert found[0].covers == ("seeds", "examples")[seeds == 1 :]
    width = np.mean([np.ptp(x.interval) for x in found])
    assert width < 2 * 2 * 1.96 * np.std([x.mean for x in found])

    def spoilt(record):  # the controls: no rows, and rows that are taken to be independent
        rows = record.influence._replace(group=np.arange(120 * size)) if size > 1 else None
        return dataclasses.replace(record, influence=rows)

    if wobble < 0.1:
        controls = [intervals.difference(*([*map(spoilt, m)] for m in each)) for each in studies]
        assert covered(controls, truth) < 0.8


def test_an_interval_over_folds_covers_the_difference_of_two_learners():
    """Nearest class means, with all 20 features or the first 2, where 5 features tell."""
    rng, signal = np.random.default_rng(2), 0.35 * (np.arange(20) < 5)

    def draw(rows):
        y = rng.permutation(rows) % 2
        return rng.normal(size=(rows, 20)) + np.outer(2 * y - 1, signal), y

    def hits(train, test, features):
        (x, y), (new, wanted) = train, test
        low, high = (x[y == label, :features].mean(0) for label in (0, 1))
        return ((new[:, :features] - (low + high) / 2) @ (high - low) > 0) == wanted

    pairs = [(draw(80), draw(1000)) for _ in range(200)]
    truth = np.mean([hits(*pair, 20).mean() - hits(*pair, 2).mean() for pair in pairs])
    found = []
    for x, y in (draw(100) for _ in range(100)):
        runs = []
        for fold, held in enumerate(np.arange(100) % 5 == np.arange(5)[:, None], start=1):
            sides = (x[~held], y[~held]), (x[held], y[held])
            records = [
                record("accuracy", 0, hits(*sides, k), y[held], np.arange(20)) for k in (20, 2)
            ]
            records[1] = dataclasses.replace(records[1], algorithm="b")
            config = {"folds": 5, "fold": fold}
            runs.append(Run(Path(f"fold={fold}"), config, {}, records, {}, [], ["0"]))
        ours, theirs = join_folds(runs)[0].records
        found.append(intervals.difference([ours], [theirs]))
        assert intervals.difference([ours], [theirs], client=0).interval == pytest.approx(
            found[-1].interval, abs=1e-6
        )
    assert covered(found, truth) >= 0.93
    assert np.mean([np.ptp(x.interval) for x in found]) < 2 * 3.92 * np.std([x.mean for x in found])


def test_one_seed_gives_a_paired_t_interval_over_the_examples_corrected_as_asked():
    rng = np.random.default_rng(3)
    squares, rows = rng.uniform(size=(2, 30)), np.arange(30)
    ours, theirs = (record("rmse", 0, x[:, None], rows, rows) for x in squares)
    linear = squares / (2 * np.sqrt(squares.mean(1, keepdims=True)))
    expected = stats.ttest_rel(*linear).confidence_interval(1 - 0.05 / 4)
    found = intervals.difference([ours], [theirs], comparisons=4)
    assert np.ptp(found.interval) == pytest.approx(np.ptp(expected))


def test_the_folder_keeps_the_influences_and_does_without_them(tmp_path):
    hits = np.arange(60) < np.array([[30], [40]])
    records = [
        scored_on_rows(name, 0, own) for name, own in zip(("fedavg", "b"), hits, strict=True)
    ]
    theirs, ours = read_run(write_run(tmp_path, records)).records
    written = read_run(tmp_path).summary["paired_differences"]["b"]
    assert written["interval"] == list(intervals.difference([ours], [theirs]).interval)
    assert written["covers"] == ["examples"]
    path = tmp_path / "influence.npz"
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match=r"influence\.npz is damaged"):
        read_run(tmp_path)
    path.unlink()
    assert intervals.score(read_run(tmp_path).records[:1]).interval is None
