import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st
from sklearn.metrics import adjusted_rand_score

import fedfusion_jax as ff
from fedfusion_jax.fusion import FusionSettings, fusion_weights
from fedfusion_jax.fusion.weights import (
    cap_weights,
    client_weights,
    component_weights,
    merge_duplicates,
)
from tests.support import KEY, Tiny, assert_close, blobs, play

GROUPS = np.repeat(range(3), [8, 3, 1])
fuse = jax.jit(fusion_weights)


def blocks(seed=0, groups=GROUPS):
    rng = np.random.default_rng(seed)
    return [(rng.normal(size=(3, 32))[groups] + 0.2 * rng.normal(size=(12, 32))).astype("f")]


def test_line_12_by_hand():
    allocations = jnp.array([[1, 0, 0], [0.8, 0, 0.2], [0, 1, 0]])
    pi = component_weights(allocations, jnp.ones(3, bool))
    expected = np.array([np.exp(1.8 / 3), np.exp(1 / 3), 0])  # the third holds under half a client
    assert_close(pi, expected / expected.sum())
    weights = client_weights(allocations, pi, jnp.array([2.0, 10, 5]))
    assert_close(weights, np.array([0.2 * pi[0], 0.8 * pi[0], pi[1]]))


def test_near_components_merge_and_far_ones_stay():
    points = jnp.array([[0.0], [0.9], [3.0]])  # the first two differ by noise alone
    assert merge_duplicates(jnp.eye(3), points, 0.5).tolist() == [[1, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert merge_duplicates(jnp.eye(3), points, 0).tolist() == np.eye(3).tolist()


@given(st.integers(0, 10**6), st.floats(1, 6))
def test_capping_equals_repeated_redistribution(seed, boost):
    rng = np.random.default_rng(seed)
    weights, shares = rng.dirichlet([1] * 6), rng.dirichlet([0.5] * 6)
    expected = weights
    for _ in range(6):
        full = expected >= boost * shares
        rest = (1 - boost * shares[full].sum()) / max(weights[~full].sum(), 1e-30)
        expected = np.where(full, boost * shares, rest * weights)
    assert_close(jax.jit(cap_weights)(weights, shares, boost), expected, 1e-4)


def test_groups_are_found_and_the_fit_stops_by_itself():
    fits = [fuse(jax.random.key(seed), blocks(seed), np.ones(12, "f")) for seed in range(5)]
    assert np.median([adjusted_rand_score(GROUPS, f.allocations.argmax(1)) for f in fits]) == 1
    assert all(f.weights[-1] > 2 / 12 > 2 * f.weights[0] for f in fits)
    assert all(50 < f.vae_steps < FusionSettings().max_steps for f in fits)


@given(st.integers(0, 10**6), st.lists(st.integers(0, 500), min_size=12, max_size=12).filter(any))
def test_weights_are_a_capped_distribution(seed, sizes):
    sizes = np.array(sizes, "f")
    fit = fuse(KEY, blocks(seed), sizes)
    assert not fit.fallback
    assert (fit.weights >= 0).all() and (fit.weights <= 5.001 * sizes / sizes.sum()).all()
    assert_close((fit.weights.sum(), fit.component_weights.sum()), (1, 1))
    assert_close(fit.allocations.sum(1), sizes > 0)


def test_identical_clients_get_fedavgs_weights():
    sizes = np.arange(1, 13, dtype="f")
    fit = fuse(KEY, [np.full((12, 32), 0.1, "f")], sizes)
    assert not fit.fallback
    assert_close(fit.weights, sizes / sizes.sum())


def test_absent_clients_change_nothing_and_three_clients_fit_fifteen_components():
    kept = np.array([1, 9, 11])
    padded = np.where(np.isin(range(12), kept)[:, None], blocks()[0], np.nan)
    fit = fuse(KEY, [padded], np.isin(range(12), kept).astype("f"))
    alone = fuse(KEY, [padded[kept]], np.ones(3, "f"))
    assert_close(fit.allocations[kept], alone.allocations, 1e-2)
    assert_close(fit.weights[kept], alone.weights, 1e-3)


def test_a_fit_that_is_not_finite_falls_back_to_fedavg():
    sizes = np.arange(1, 13, dtype="f")
    fit = fuse(KEY, [np.where(np.eye(12, 32), np.inf, blocks()[0])], sizes)
    assert fit.fallback
    assert_close(fit.weights, sizes / sizes.sum())


@pytest.mark.parametrize(("components", "cohort"), [(1, None), (15, 1)])
def test_one_component_or_one_client_is_fedavg(components, cohort):
    data, sgd = blobs([4, 20, 9]), optax.sgd(0.1)
    fedfusion = ff.fedfusion(Tiny(), sgd, components=components)
    state, info = play(fedfusion, data, rounds=2, clients_per_round=cohort)
    expected, _ = play(ff.fedavg(Tiny(), sgd), data, rounds=2, clients_per_round=cohort)
    assert not info.report["fallback"] and np.isfinite(info.elbo)
    assert_close(state.variables, expected.variables)
