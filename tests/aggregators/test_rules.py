import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import optimize, stats

from fedfusion_jax import aggregators
from fedfusion_jax.aggregators.base import from_weights
from fedfusion_jax.fusion.simplex import balancing_weights
from tests.support import KEY, assert_close, cohort


@jax.jit
def verdicts(points, sizes):
    rules = aggregators.median(), aggregators.trimmed_mean(0.25), aggregators.krum(1, 2)
    median, trimmed, krum = (rule.update(cohort(points, sizes), (), KEY)[0] for rule in rules)
    return median.reduce(points), trimmed.reduce(points), krum.weights


@given(st.integers(0, 10**6), st.integers(5, 9))
def test_robust_rules_match_numpy_on_the_clients_present(seed, count):
    rng = np.random.default_rng(seed)
    points, present = rng.normal(size=(9, 3)).astype("f"), rng.permutation(9) < count
    median, trimmed, krum = verdicts(points, present * rng.integers(1, 50, 9))
    own = points[present]
    assert_close(median, np.median(own, axis=0))
    assert_close(trimmed, stats.trim_mean(own, 0.25))
    distances = np.sort(np.square(own[:, None] - own[None]).sum(-1))
    best = np.flatnonzero(present)[distances[:, 1 : count - 2].sum(1).argsort()[:2]]
    assert_close(krum, np.isin(range(9), best) / 2)


def test_the_trimmed_mean_of_a_small_cohort_still_trims():
    points = np.array([[1.0], [2], [4], [1e6]])
    verdict, _ = aggregators.trimmed_mean(0.1).update(cohort(points, [1] * 4), (), KEY)
    assert verdict.reduce(points) == 3


def test_robust_rules_return_a_lone_client():
    points = np.arange(27, dtype="f").reshape(9, 3)
    median, trimmed, krum = verdicts(points, np.eye(9, dtype=int)[4])
    assert_close((median, trimmed, krum), (points[4], points[4], np.eye(9)[4]))


def test_the_oracle_evens_out_the_labels():
    counts = jnp.array([[10, 0], [10, 0], [20, 0], [0, 10], [0, 0]])
    clients = cohort(np.zeros((5, 1)), counts.sum(1), label_counts=counts)
    weights = aggregators.oracle(1e-3).update(clients, (), KEY)[0].weights
    assert_close(weights, np.array([0.125, 0.125, 0.25, 0.5, 0]), 1e-3)


@given(st.integers(0, 10**6), st.sampled_from([0.003, 0.03, 1.0]))
def test_balancing_matches_a_general_solver(seed, stiffness):
    rng = np.random.default_rng(seed)
    points, anchor = rng.dirichlet([0.3] * 4, 8), rng.dirichlet([3] * 8)

    def cost(w):
        return (
            np.square(w @ points - 0.25).sum() + stiffness * (np.square(w - anchor) / anchor).sum()
        )

    total = {"type": "eq", "fun": lambda w: w.sum() - 1}
    best = optimize.minimize(cost, anchor, bounds=[(0, 1)] * 8, constraints=total, tol=1e-12).x
    assert_close(
        jax.jit(balancing_weights)(points, np.full(4, 0.25), anchor, stiffness), best, 1e-3
    )


@pytest.mark.parametrize("weights", [[np.nan, 1], [0, 0], [-1, -1]])
def test_useless_weights_from_a_users_rule_fall_back_and_are_reported(weights):
    verdict = from_weights(lambda c: weights).update(cohort([[0], [0]], [1, 3]), (), KEY)[0]
    assert verdict.weights.tolist() == [0.25, 0.75]
    assert verdict.report["fallback"]
