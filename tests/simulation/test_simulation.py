import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import fedfusion_jax as ff
from fedfusion_jax.core.trees import take
from tests.support import KEY, SLOPE, Tiny, assert_close, blobs, constants, play

DATA = blobs([9, 2, 14, 0, 7, 5, 11])
SGD = optax.sgd(0.05, momentum=0.9)


def test_one_scan_equals_repeated_rounds_and_two_shorter_scans():
    algorithm = ff.fedfusion(Tiny(), SGD, batch_size=4, max_steps=25)
    scan = jax.jit(lambda state: ff.simulate(algorithm, state, DATA, 2, clients_per_round=4))
    state, history = scan(scan(ff.init(KEY, algorithm, DATA))[0])
    expected, info = play(algorithm, DATA, rounds=4, clients_per_round=4)
    assert_close(state, expected, 1e-4)
    assert history.round.tolist() == [3, 4]
    assert_close(history.allocations[-1], info.allocations, 1e-3)
    assert_close(history.test_loss[-1], ff.evaluate(algorithm, expected, DATA).test_loss, 1e-4)


def test_learning_rate_and_mu_can_be_vmapped():
    data = constants([1], [2])

    def train(rate, mu):
        algorithm = ff.fedprox(SLOPE, optax.sgd(rate), mu=mu)
        return ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 1)[0].variables

    rates, mus = jnp.array([0.1, 0.5]), jnp.array([0.0, 1.0])
    w = jax.vmap(train)(rates, mus)["params"]["w"][:, 0]
    assert_close(w, -rates - rates * (1 - mus * rates))


def test_tests_come_every_so_often_and_after_the_last_round():
    algorithm = ff.fedavg(Tiny(), SGD)
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, DATA), DATA, 5, eval_every=2)
    assert history.evaluated.tolist() == [False, True, False, True, True]
    assert np.isfinite(history.test_accuracy).tolist() == history.evaluated.tolist()
    assert not hasattr(history, "elbo")


@pytest.mark.parametrize(
    "make",
    [
        lambda: ff.fedfusion(Tiny(), SGD, max_steps=25, client=ff.clients.control_variates()),
        lambda: ff.fedbn(Tiny(), SGD, aggregator=ff.aggregators.median()),
    ],
    ids=["fusion with scaffold", "fedbn with median"],
)
def test_four_devices_agree_with_one_on_a_cohort_of_five(make):
    algorithm = make()
    state = ff.init(KEY, algorithm, DATA)
    one, four = (
        ff.simulate(algorithm, state, DATA, 3, clients_per_round=5, placement=placement)
        for placement in (None, ff.Placement(jax.devices()[:4]))
    )
    assert len(four[0].round.devices()) == 4
    assert_close(four, one, 1e-3)


def test_seeds_can_be_vmapped_over_several_devices():
    algorithm = ff.fedavg(Tiny(), SGD, batch_size=4)

    def train(key, placement=None):
        return ff.simulate(algorithm, ff.init(key, algorithm, DATA), DATA, 2, placement=placement)

    keys = jax.random.split(KEY, 2)
    both = jax.vmap(lambda key: train(key, ff.Placement(jax.devices()[:2], chunk=3)))(keys)
    assert_close(take(both, 1), train(keys[1]), 1e-4)


deal = jax.jit(ff.Placement(jax.devices()[:3]).deal)


@given(st.lists(st.integers(0, 1000), min_size=10, max_size=10))
def test_dealing_places_each_task_once_and_longest_first(work):
    table = np.asarray(deal(jnp.array(work)))
    assert sorted(table[table < 10]) == list(range(10))
    assert (np.diff(np.array([*work, 0])[table]) <= 0).all()


def test_dealing_balances_the_load():
    work = np.array([60, 30, 30, 20, 20, 10, 5, 5, 0, 0, 0])
    assert work[np.asarray(deal(work[:10]))].sum(1).tolist() == [60, 60, 60]


@pytest.mark.parametrize("make", [ff.fedfusion, ff.fedfusion_plus])
def test_double_precision_and_old_style_keys_work(make):
    with jax.enable_x64():
        algorithm = make(Tiny(), SGD, client=ff.clients.normalised_steps())
        state = ff.init(jax.random.PRNGKey(0), algorithm, DATA)
        _, history = ff.simulate(algorithm, state, DATA, 2, clients_per_round=4, eval_every=2)
    assert np.isfinite(history.test_loss[-1]) and not history.report["fallback"].any()
