"""The rival client rules and the refitted head, each against a plain loop or a library."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from scipy.special import softmax
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import fedfusion_jax as ff
from fedfusion_jax.evaluation.scoring import as_tested
from tests.support import BOWL, KEY, Tiny, assert_close, blobs, constants, federation, play

RATE = 0.1
SGD = optax.sgd(RATE)


class Dense(nn.Module):
    classes: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.classes, name="output")(x)


COUNTS = np.array([5, 1, 0])
ADJUSTED, PLAIN = np.log(COUNTS + 1), np.zeros(3)


@pytest.mark.parametrize(
    ("rule", "shifts"),
    [
        (ff.clients.logit_adjusted(), [ADJUSTED, ADJUSTED]),
        (ff.clients.logit_adjusted(0.5, first_visit=False), [PLAIN, ADJUSTED / 2]),
        (ff.clients.calibrated_logits(2.0), [-2 * np.array([5**-0.25, 1, 100])] * 2),
    ],
)
def test_logits_are_shifted_by_the_clients_own_counts(rule, shifts):
    x, y = np.random.default_rng(0).normal(size=(6, 2)), np.repeat(range(3), COUNTS)
    data = federation(x, y, [6], 3)
    algorithm = ff.fedavg(Dense(), SGD, client=rule, local_epochs=1)
    layer = jax.device_get(ff.init(KEY, algorithm, data).variables["params"]["output"])
    for shift in shifts:
        error = softmax(x @ layer["kernel"] + layer["bias"] + shift, 1) - np.eye(3)[y]
        layer = {
            "kernel": layer["kernel"] - RATE * x.T @ error / 6,
            "bias": layer["bias"] - RATE * error.mean(0),
        }
    assert_close(play(algorithm, data, 2)[0].variables["params"]["output"], layer)


def test_feddyn_follows_its_papers_recurrences_with_unequal_clients_of_which_some_are_idle():
    targets, sizes, alpha, steps = np.array([1.0, -4.0, 2.0]), np.array([1, 2, 6]), 0.5, 3
    rule = ff.clients.dynamic_regulariser(alpha)
    algorithm = ff.fedavg(BOWL, SGD, client=rule, local_epochs=steps)
    data = constants(targets, sizes.tolist())
    state, history = ff.simulate(
        algorithm, ff.init(KEY, algorithm, data), data, 4, clients_per_round=2
    )
    model, gradients, h, alphas = 0.0, np.zeros(3), 0.0, alpha * sizes.mean() / sizes
    for ids in np.array(history.clients):
        own = np.full(2, model)
        for _ in range(steps):
            own = own - RATE * (own - targets[ids] - gradients[ids] + alphas[ids] * (own - model))
        gradients[ids] -= alphas[ids] * (own - model)
        h -= alpha * (own - model).sum() / 3
        model = own.mean() - h / alpha
    assert_close(state.variables["params"]["w"][0], model)


def test_feddyn_ends_at_the_optimum_over_all_examples():
    rule, data = ff.clients.dynamic_regulariser(0.5), constants([0, 1], [9, 1])
    state, _ = play(ff.fedavg(BOWL, SGD, client=rule, local_epochs=20), data, 100)
    assert_close(state.variables["params"]["w"][0], 0.1, 1e-3)


def test_moon_has_a_projection_head_and_runs_its_references_as_in_testing():
    data, mu, tau = blobs([7, 7]), 2.0, 0.5
    algorithm = ff.fedavg(Tiny(0.0), SGD, client=ff.clients.contrastive(mu, tau), local_epochs=2)

    def dense(layer, x):
        return x @ layer["kernel"] + layer["bias"]

    def features(params, stats, x):
        """With the batch's own statistics if `stats` is None."""
        x, head = x @ params["Dense_0"]["kernel"], params["projection_head"]
        mean, variance = (x.mean(0), x.var(0)) if stats is None else stats
        hidden = (x - mean) / jnp.sqrt(variance + 1e-5) * params["odd"]["scale"]
        hidden = jnp.tanh(hidden + params["odd"]["bias"])
        z = dense(head["Dense_1"], jax.nn.relu(dense(head["Dense_0"], hidden)))
        return z, jnp.stack([mean, variance])

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    @jax.numpy_rank_promotion("allow")
    def gradient(own, sent, last, x, y):
        z, measured = features(own, None, x)
        near, far = (
            jnp.exp(optax.cosine_similarity(z, features(*other, x)[0], epsilon=1e-8) / tau)
            for other in (sent, last)
        )
        logits = jax.nn.log_softmax(dense(own["output"], z))
        return (-logits[jnp.arange(7), y] - mu * jnp.log(near / (near + far))).mean(), measured

    model = ff.init(KEY, algorithm, data).variables["params"], np.outer([0.0, 1], np.ones(5))
    last = [model, model]
    for _ in range(2):
        for k in range(2):
            (own, stats), rows = model, slice(7 * k, 7 * k + 7)
            for _ in range(2):
                grads, new = gradient(own, model, last[k], data.train.x[rows], data.train.y[rows])
                own, stats = (
                    jax.tree.map(lambda w, g: w - RATE * g, own, grads),
                    0.9 * stats + new / 10,
                )
            last[k] = own, stats
        model = jax.tree.map(lambda a, b: (a + b) / 2, *last)
    assert_close(play(algorithm, data, 2)[0].variables["params"], model[0], 1e-4)


def test_the_refitted_head_is_discriminant_analysis_with_equal_priors():
    data = blobs([20, 0, 21])
    algorithm = ff.fedavg(Dense(), SGD, calibrate=ff.servers.refitted_head(1e-8))
    state = jax.jit(as_tested, static_argnums=0)(algorithm, ff.init(KEY, algorithm, data), data)
    x, y = np.array(data.train.x[:41]), np.array(data.train.y[:41])
    reference = LinearDiscriminantAnalysis(solver="lsqr").fit(x, y)
    layer = state.variables["params"]["output"]
    assert_close(layer["kernel"], reference.coef_.T, 1e-3)
    assert_close(layer["bias"], reference.intercept_ - np.log(reference.priors_), 1e-3)
    assert "label counts" in algorithm.calibration.discloses
