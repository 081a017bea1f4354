"""`target=`. The inputs say nothing here, so that the right probabilities are the class shares."""

import functools

import jax
import numpy as np
import optax
import pytest
from flax import linen as nn

import fedfusion_jax as ff
from fedfusion_jax.engine import checkpoints
from fedfusion_jax.servers.target import own_shifts
from fedfusion_jax.settings.algorithms import build_algorithm
from tests.support import BOWL, KEY, assert_close, federation

SGD, LINEAR = optax.sgd(2.0), ff.adapt(ff.models.Linear(2))
OPTIONS = {"local_epochs": 10, "batch_size": 200}


def sites(positives, spare=0):
    """Clients of 200 examples with so many positives each, and `spare` ones that nobody holds."""
    y = np.concatenate([*(np.arange(200) < count for count in positives), np.ones(spare)])
    return federation(np.zeros((len(y), 1)), y.astype(int), [200] * len(positives))


@functools.cache
def trained(spec, model=LINEAR):
    algorithm = build_algorithm(spec, model, SGD, OPTIONS)
    return jax.jit(lambda data: ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 30))


def risk(state):
    (bias,) = (x for x in jax.tree.leaves(state.variables) if x.ndim == 1)
    return jax.nn.sigmoid(bias[0]) if bias.size == 1 else jax.nn.softmax(bias)[1]


@pytest.mark.parametrize("positives", [[20, 20, 20], [10, 20, 150]])
def test_auto_predicts_the_share_of_the_population_and_each_client_its_own(positives):
    data = sites(positives)
    state, history = trained("fedfusion-auto")(data)
    assert_close(risk(state), sum(positives) / 600, 0.01)
    assert history.test_calibration_error[-1] < 0.01
    assert_close(history.test_accuracy[-1], 1 - sum(positives) / 600)
    assert_close(history.client_accuracy_mean[-1], 1 - sum(positives) / 600)
    majority_shares = [max(count, 200 - count) / 200 for count in positives]
    assert_close(history.client_adjusted_accuracy_mean[-1], np.mean(majority_shares))


def test_fedavg_gets_the_same_plain_and_adjusted_scores_by_client():
    _, history = trained("fedavg")(sites([10, 20, 150]))
    assert_close(history.client_accuracy_mean[-1], (190 + 180 + 50) / 600)
    assert_close(history.client_adjusted_accuracy_mean[-1], (190 + 180 + 150) / 600)
    assert_close(history.client_adjusted_accuracy_worst[-1], 150 / 200)


def test_a_model_without_an_output_bias_predicts_the_share_of_the_population():
    labels = np.concatenate([np.arange(200) < count for count in (10, 20, 90)]).astype(int)
    data = federation(np.ones((600, 1)), labels, [200] * 3)
    state, _ = trained("fedfusion-auto", ff.adapt(nn.Dense(2, use_bias=False)))(data)
    assert_close(jax.nn.softmax(state.variables["params"]["kernel"][0])[1], 0.2, 0.02)


def test_old_client_accuracies_under_a_target_resume_as_adjusted_ones():
    names = [f"client_accuracy_{summary}" for summary in ("weighted", "mean", "worst")]
    arrays = {f"history:{name}": np.array([[0.9]]) for name in names}
    assert checkpoints.unpack_history(arrays).keys() == set(names)
    history = checkpoints.unpack_history(arrays | {"state:server:server:target:wanted": np.ones(2)})
    assert history["client_adjusted_accuracy_mean"] == 0.9
    assert np.isnan(history["client_accuracy_mean"])


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("fedavg:target=population", 0.1),
        ("fedavg:target=balanced,smoothing=0.5", 0.5),
        ("fedavg:target=3+1,client=logit-adjusted,adjustment=0.5", 0.25),
    ],
)
def test_the_target_is_met_and_ignores_rows_that_no_client_holds(spec, expected):
    state, _ = trained(spec, ff.adapt(nn.Dense(1)))(sites([20, 20], spare=200))
    assert_close(risk(state), expected, 0.005)


def test_a_clients_own_shares_are_padded_with_the_targets():
    server = {"target": {"wanted": np.array([0.75, 0.25]), "added": {}}}
    shifts = own_shifts(server, np.array([[0, 8], [0, 0]]))
    assert_close(
        jax.nn.softmax(np.log([[0.75, 0.25]] * 2) + shifts),
        [[0.15, 0.85], [0.75, 0.25]] * np.ones((2, 2)),
    )


@pytest.mark.parametrize(
    ("spec", "model", "cause"),
    [
        ("fedavg:target=everyone", LINEAR, "population, balanced, none, or a positive share"),
        ("fedavg:target=1+0", LINEAR, "positive share"),
        ("fedavg:target=1+1+1", LINEAR, "3 shares, but the data has 2 classes"),
        ("fedavg:target=balanced", BOWL, "an output layer"),
        ("ditto:target=population", LINEAR, "models of their own"),
        ("fedavg:target=population,noise=1", LINEAR, "privacy guarantee"),
    ],
)
def test_a_target_that_cannot_be_met_is_refused(spec, model, cause):
    with pytest.raises(ff.InputError, match=cause):
        jax.eval_shape(trained(spec, model), sites([20, 20]))


@pytest.mark.parametrize(
    ("optimizer", "adjusts"),
    [
        (optax.sgd(0.19), [1, 0, 0]),
        (optax.sgd(0.21), [1, 1, 1]),
        (optax.polyak_sgd(0.1), [1, 0, 0]),
    ],
)
def test_auto_adjusts_a_client_that_lacks_a_class_or_whose_steps_go_past_two(optimizer, adjusts):
    spec, data = "fedfusion-auto:aggregator=fedavg,sampler=uniform", sites([0, 20, 150])
    algorithm = build_algorithm(spec + ",target=none", LINEAR, optimizer, OPTIONS)
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 2)
    assert_close(history.adjustment, np.array([0, np.mean(adjusts)]))


def test_an_adjustment_that_was_asked_for_holds_for_every_client():
    algorithm = ff.fedfusion_auto(LINEAR, optax.sgd(0.01), adjustment=2.0, domains=False)
    data = sites([20, 150])
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 2)
    assert_close(history.adjustment, np.array([0.0, 2]))


def test_a_metric_cannot_take_the_name_of_the_adjusted_accuracy():
    algorithm = ff.fedavg(LINEAR, SGD, metrics={"adjusted_accuracy": lambda outputs, y: y})
    data = sites([20, 20])
    with pytest.raises(ff.InputError, match="'adjusted_accuracy' is reserved"):
        jax.eval_shape(lambda: ff.evaluate(algorithm, ff.init(KEY, algorithm, data), data))
