import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st
from scipy.optimize import minimize

import fedfusion_jax as ff
from fedfusion_jax.aggregators.base import from_weights
from fedfusion_jax.aggregators.buckets import bucketed
from fedfusion_jax.core.trees import weighted_sum
from tests.support import KEY, Tiny, assert_close, blobs, cohort

SIZES = [5, 1, 0, 2, 9, 1, 3]
PRESENT = np.array(SIZES) > 0


def outcome(rule):
    """`(points, state, key) -> (the aggregate, the weights, the next state)`"""

    @jax.jit
    def run(points, state=(), key=KEY):
        given = cohort(points, SIZES, losses=jnp.zeros(7), lengths=jnp.zeros(7))
        (weights, _, reduce, update), state = rule.update(given, state, key)
        point = reduce(points) if reduce else weighted_sum(weights / weights.sum(), points)
        return update["params"]["w"] if update else point, weights, state

    return run


GEOMETRIC = outcome(ff.aggregators.geometric_median(300))


@given(st.integers(0, 10**6), st.sampled_from([1, 1e4, 1e12, 1e30]))
def test_the_geometric_median_has_the_least_total_distance(seed, wildness):
    points = np.random.default_rng(seed).normal(size=(7, 5))
    near = points[PRESENT] * np.array([min(wildness, 1e4), 1, 1, 1, 1, 1])[:, None]
    near = near[1:] if wildness == 1e30 else near  # its length overflows, so it is left out
    points[0] *= wildness
    best = minimize(lambda p: np.linalg.norm(near - p, axis=1).sum(), np.zeros(5), method="Powell")
    assert np.linalg.norm(near - np.array(GEOMETRIC(points)[0]), axis=1).sum() < best.fun + 0.003


@pytest.mark.parametrize("radius", [None, 1.5])
def test_centred_clipping_follows_a_plain_loop(radius):
    run, rng = outcome(ff.aggregators.centered_clip(radius)), np.random.default_rng(0)
    centre, state = np.zeros(3), {"w": jnp.zeros(3)}
    for _ in range(3):
        points = rng.normal(size=(7, 3)) + 1
        points[0] = 1e30
        found, _, state = run(points, state)
        for _ in range(3):
            distances = [np.linalg.norm(p - centre) for p in points[PRESENT]]
            limit = radius or sorted(distances)[2]
            pairs = zip(points[PRESENT][1:], distances[1:], strict=True)
            centre = centre + sum((p - centre) * limit / max(limit, d) for p, d in pairs) / 6
        assert_close(found, centre)


def test_buckets_are_random_pairs_of_the_clients_that_are_present():
    krum, median = (
        outcome(bucketed(r, 2)) for r in (ff.aggregators.krum(), ff.aggregators.median())
    )
    points, pairs = np.array([[1.0], [10], [0], [100], [1e3], [1e4], [1e5]]), set()
    for key in jax.random.split(KEY, 30):
        _, weights, _ = krum(points, (), key)
        assert sorted(weights.tolist()) == [0] * 5 + [0.5] * 2 and weights[2] == 0
        digits = f"{round(2 * median(points, (), key)[0].item()):06}"
        assert sorted(digits) == list("000011") and digits[0] == "0"  # never the largest pair
        pairs.add(digits)
    assert len(pairs) > 4


def test_a_single_bucket_is_warned_of():
    with pytest.warns(ff.InputWarning, match="sees only their mean"):
        jax.eval_shape(outcome(bucketed(ff.aggregators.geometric_median(), 7)), np.eye(7))


def test_buckets_leave_a_weighted_mean_as_it_is():
    weights = outcome(bucketed(from_weights(lambda c: c.sizes), 4))(np.eye(7))[1]
    assert_close(weights, np.array(SIZES) / sum(SIZES))


@pytest.mark.parametrize("algorithm", [ff.fedfusion_plus, ff.oracle])
def test_buckets_are_refused_where_clients_must_be_told_apart(algorithm):
    refused = algorithm(Tiny(), optax.sgd(0.1), buckets=2)
    with pytest.raises(ff.InputError, match="which client is which"):
        jax.eval_shape(lambda data: ff.init(KEY, refused, data), blobs([5, 5]))
