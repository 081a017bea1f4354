"""Every metric against scikit-learn's, on a model whose outputs are its inputs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn import metrics as sk

import fedfusion_jax as ff
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.evaluation import predictions
from fedfusion_jax.evaluation.scoring import measure
from fedfusion_jax.tasks.classification import cross_entropy
from tests.support import KEY, SLOPE

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ECHO = SLOPE._replace(predict=lambda variables, x: x, loss=cross_entropy)
FEDAVG = ff.fedavg(ECHO, optax.sgd(0.1))
SIZES = np.array([150, 0, 1, 4, 100])
ROWS = SIZES.sum() + 5  # some that nobody holds


def dealt(task, outputs, y, sizes=SIZES, **fields):
    index = np.random.default_rng(0).permutation(len(y))
    test = Examples(*map(jnp.asarray, (outputs, y, index, np.cumsum(sizes) - sizes, sizes)))
    classes = max(outputs.shape[1], 2) if task == "classification" else 1
    return ff.FederatedData(test, test, jnp.ones((len(sizes), classes), int), task=task, **fields)


def scorer(algorithm=FEDAVG, devices=()):
    placement = ff.Placement(devices)
    score = placement.spread(functools.partial(measure, algorithm, placement))
    return jax.jit(lambda data: score(ff.init(KEY, algorithm, data), data))


SCORE = scorer()


def check(data, expected, score=SCORE):
    """`expected(outputs, y)` on the whole test set, and on each client's part of it."""
    overall, by_client = score(data)
    outputs, y, index = (np.asarray(a) for a in (data.test.x, data.test.y, data.test.index))
    outputs = outputs.astype(float)
    same = functools.partial(pytest.approx, rel=1e-6, abs=1e-6, nan_ok=True)
    wanted = expected(outputs, y)
    by_client.pop("adjusted_accuracy", None)  # tests/servers/test_target.py checks it
    assert {name: float(getattr(overall, f"test_{name}")) for name in by_client} == same(wanted)
    for client, rows in enumerate(np.split(index, np.cumsum(data.test.size))[:-1]):
        own = expected(outputs[rows], y[rows]) if len(rows) else dict.fromkeys(wanted, np.nan)
        assert {name: float(scores[client]) for name, scores in by_client.items()} == same(own)


def mean_auc(truth, scores):
    mixed = truth.any(0) & ~truth.all(0)
    return sk.roc_auc_score(truth[:, mixed], scores[:, mixed]) if mixed.any() else np.nan


def calibration_error(chances, y):
    chosen = np.ones_like(y) if chances.shape[1] == 2 else chances.argmax(1)
    stated, right = chances[np.arange(len(y)), chosen], chosen == y
    bins = [np.minimum(np.floor(10 * stated), 9) == number for number in range(10)]
    return sum(x.mean() * abs(stated[x].mean() - right[x].mean()) for x in bins if x.any())


def classification(logits, y):
    logits = np.hstack([0 * logits, logits]) if logits.shape[1] == 1 else logits
    # Adding in sorted order gives rows with the same logits the very same probabilities.
    powers = np.exp(logits - logits.max(1, keepdims=True))
    chances, predicted = powers / np.sort(powers).sum(1, keepdims=True), logits.argmax(1)
    return {
        "accuracy": sk.accuracy_score(y, predicted),
        "balanced_accuracy": sk.balanced_accuracy_score(y, predicted),
        "f1": sk.f1_score(y, predicted, average="macro"),
        "auc": mean_auc(y[:, None] == np.arange(logits.shape[1]), chances),
        "calibration_error": calibration_error(chances, y),
        "loss": sk.log_loss(y, chances, labels=range(logits.shape[1])),
    }


def logits_and_labels(seed, width):
    """Smooth scores, many ties, or all tied; with four outputs, class 2 has no example."""
    rng = np.random.default_rng(seed)
    y = rng.choice([0, 1, 3] if width == 4 else 2, ROWS)
    logits = rng.normal(size=(ROWS, width)) + (y[:, None] == np.arange(width))
    return [logits, 1.0 * (logits > 0.5), 0 * logits][seed % 3].astype("f"), y


@pytest.mark.parametrize("width", [1, 2, 4])
def test_classification(width):
    for seed in range(3):
        check(dealt("classification", *logits_and_labels(seed, width)), classification)


def test_outputs_too_many_to_keep_score_the_same_by_own_models_on_several_devices(monkeypatch):
    monkeypatch.setattr(predictions, "MOST_KEPT", 0)
    score = scorer(ff.fedavg(ECHO, optax.sgd(0.1), local="w"), jax.devices()[:3])
    for seed in range(3):
        check(dealt("classification", *logits_and_labels(seed, 4)), classification, score)


def test_auc_is_scikit_learns_one_against_the_rest_and_nan_after_divergence():
    rng = np.random.default_rng(0)
    logits, y = 3 * rng.normal(size=(ROWS, 4)).astype("f"), rng.integers(0, 4, ROWS)
    wanted = sk.roc_auc_score(y, special.softmax(logits.astype(float), 1), multi_class="ovr")
    assert SCORE(dealt("classification", logits, y))[0].test_auc == pytest.approx(wanted, abs=1e-6)
    logits[3] = np.nan
    assert np.isnan(SCORE(dealt("classification", logits, y))[0].test_auc)


def test_ten_thousand_classes_need_no_array_of_examples_by_classes():
    classes, rows = 10_000, 6_000
    wide = ECHO._replace(predict=lambda variables, x: jnp.sin(x * jnp.arange(classes)[None]))
    data = dealt("classification", np.ones((rows, 1), "f"), np.arange(rows))
    data = data.replace(label_counts=jnp.ones((len(SIZES), classes), int))
    program = scorer(ff.fedavg(wide, optax.sgd(0.1))).lower(data).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * classes


def test_multilabel():
    def expected(logits, y):
        return {
            "accuracy": sk.accuracy_score(y, logits > 0),
            "f1": sk.f1_score(y, logits > 0, average="macro"),
            "auc": mean_auc(y > 0, logits),
            "loss": sk.log_loss(y.ravel(), special.expit(logits).ravel(), labels=[0, 1]),
        }

    for seed in range(3):
        rng = np.random.default_rng(seed)
        y = (rng.random((ROWS, 4)) < [0.5, 0.1, 0, 1]).astype("f")
        logits = (rng.normal(size=y.shape) + y - [0, 0, 9, 0]).round(seed * 2).astype("f")
        check(dealt("multilabel", logits, y), expected)


def regression(outputs, y):
    y = y.astype(float)
    return {
        "rmse": sk.root_mean_squared_error(y, outputs),
        "mae": sk.mean_absolute_error(y, outputs),
        "r2": sk.r2_score(y, outputs),
        "loss": sk.mean_squared_error(y, outputs),
    }


@pytest.mark.parametrize("targets", [(), (3,)])
def test_regression(targets):
    rng = np.random.default_rng(0)
    for mean, spread, error in [(0, 1, 0.5), (1e5, 1, 0.5), (0.75, 0, 1), (0.75, 0, 0)]:
        y = rng.normal(mean, spread, (ROWS, *targets)).astype("f")
        outputs = rng.normal(y, error).reshape(ROWS, -1).astype("f")
        check(dealt("regression", outputs, y), regression)


def test_rounding_errors_do_not_grow_with_the_test_set():
    y = np.random.default_rng(0).normal(size=400_000).astype("f")
    check(dealt("regression", y[:, None] + 0.3, y, np.array([300_000, 100_000])), regression)


def test_next_token_counts_each_token_once_and_no_padding():
    def expected(logits, y):
        logits, y = logits[y > 0], y[y > 0]
        loss = sk.log_loss(y, special.softmax(logits, 1), labels=range(7))
        accuracy = sk.accuracy_score(y, logits.argmax(1))
        return {"accuracy": accuracy, "perplexity": np.exp(loss), "loss": loss}

    rng = np.random.default_rng(0)
    y = rng.integers(1, 7, (ROWS, 5)) * (np.arange(5) <= rng.integers(0, 5, (ROWS, 1)))
    logits = rng.normal(size=(ROWS, 5, 7)).astype("f")
    check(dealt("next-token", logits, y, vocabulary_size=7), expected)


def test_unseen_clients_are_scored_apart_and_the_worst_error_is_the_largest():
    errors, sizes = np.array([1, 1, 3, 10, 10], "f"), np.array([2, 1, 2])
    data = dealt("regression", errors[:, None], 0 * errors, sizes)
    data = data.replace(test=data.test.replace(index=jnp.arange(5)), unseen=errors == 10)
    scores = SCORE(data)[0]
    assert (scores.test_mae, scores.unseen_mae) == (pytest.approx(5 / 3), 10)
    assert (scores.client_rmse_mean, scores.client_rmse_worst) == (2, 3)
    assert scores.client_rmse_weighted == pytest.approx(5 / 3)
    assert np.isnan(scores.test_accuracy)


def test_a_users_metrics_see_outputs_in_the_shape_of_the_targets():
    def largest(errors, groups):
        return jax.ops.segment_max(errors, groups.of, groups.sets)

    own = {"bias": lambda out, y: out - y, "max": ff.Metric(lambda out, y: abs(out - y), largest)}
    data = dealt("regression", np.array([[1], [5]], "f"), np.array([2, 1], "f"), np.array([2]))
    scores = scorer(ff.fedavg(ECHO, optax.sgd(0.1), metrics=own))(data)[0]
    assert (scores.test_bias, scores.test_max) == (1.5, 4)


@pytest.mark.parametrize("metric", [lambda out, y: out.mean(), lambda out, y: out])
def test_a_metric_of_the_wrong_shape_is_refused(metric):
    data = dealt("classification", *logits_and_labels(0, 4))
    with pytest.raises(ff.InputError, match="metric mine must give one value per example"):
        scorer(ff.fedavg(ECHO, optax.sgd(0.1), metrics={"mine": metric})).trace(data)
