import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.evaluation.scoring import BATCH_SIZE
from fedfusion_jax.tasks.classification import cross_entropy
from tests.support import KEY, SLOPE, Tiny, assert_close, blobs, federation, play

ECHO = ff.fedavg(SLOPE._replace(predict=lambda v, x: x, loss=cross_entropy), optax.sgd(0.1))


def test_client_accuracy_is_weighted_mean_and_worst():
    data = federation([[1, 0, 0]] * 100, [0] * 10 + [1] * 90, [10, 0, 90], classes=3)
    metrics = ff.evaluate(ECHO, ff.init(KEY, ECHO, data), data)
    assert metrics.client_accuracy_weighted == pytest.approx(0.1)
    assert metrics.client_accuracy_mean == 0.5
    assert metrics.client_accuracy_worst == 0
    assert_close(metrics.class_accuracy, np.array([1, 0, np.nan]), equal_nan=True)


@pytest.mark.parametrize("count", [1, 101, BATCH_SIZE + 2])
def test_a_short_last_batch_gives_the_exact_mean(count):
    rng = np.random.default_rng(count)
    logits, y = rng.normal(size=(count, 3)), rng.integers(0, 3, count)
    data = federation(logits, y, [count], classes=3)
    metrics = ff.evaluate(ECHO, ff.init(KEY, ECHO, data), data)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(count), y]
    assert_close(metrics.test_loss, losses.mean())
    assert_close(metrics.test_accuracy, (logits.argmax(1) == y).mean())


def test_clients_that_keep_layers_are_tested_with_them():
    data, algorithm = blobs([8, 40]), ff.fedbn(Tiny(), optax.sgd(0.5), batch_size=8)
    state, _ = play(algorithm, data)
    layers = state.clients["layers"]
    flipped = {**layers, (path := ("params", "odd", "scale")): layers[path].at[1].mul(-1)}
    state = state.replace(clients={**state.clients, "layers": flipped})
    accuracies = []
    for client, rows in enumerate([slice(8), slice(8, 48)]):
        variables = jax.tree.map(lambda x: x, state.variables)
        for (collection, layer, name), values in flipped.items():
            variables[collection][layer][name] = values[client]
        logits = Tiny().apply(variables, data.test.x[rows], False)
        accuracies.append(jnp.mean(logits.argmax(1) == data.test.y[rows]))
    metrics = ff.evaluate(algorithm, state, data)
    assert accuracies[1] < 0.3 < metrics.test_accuracy
    assert_close(metrics.client_accuracy_worst, accuracies[1])
    assert_close(metrics.client_accuracy_mean, np.mean(accuracies))
