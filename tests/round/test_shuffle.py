import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import given, strategies as st
from scipy import stats

import fedfusion_jax as ff
from fedfusion_jax.core.hashing import quick_key
from fedfusion_jax.round.shuffle import shuffled
from tests.support import BOWL, KEY, constants

read = jax.jit(lambda seed, length: shuffled(seed, jnp.arange(500) % length, length))


@given(st.integers(0, 2**32 - 1), st.integers(1, 500))
def test_every_seed_names_a_permutation(seed, length):
    assert sorted(read(np.uint32(seed), length)[:length].tolist()) == list(range(length))


def test_consecutive_seeds_give_all_orders_equally_often():
    orders = jax.vmap(lambda s: shuffled(s, jnp.arange(5), 5))(jnp.arange(24_000, dtype="uint32"))
    counts = np.unique(np.asarray(orders), axis=0, return_counts=True)[1]
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > 1e-3


def test_cohorts_are_distinct_ascending_and_uniform():
    algorithm, data = ff.fedavg(BOWL, optax.sgd(1.0)), constants(range(50), [1] * 50)
    _, history = ff.simulate(
        algorithm, ff.init(KEY, algorithm, data), data, 2000, clients_per_round=10
    )
    ids = np.asarray(history.clients)
    assert (np.diff(ids) > 0).all()
    assert stats.chisquare(np.bincount(ids.ravel(), minlength=50)).pvalue > 1e-3


def test_quick_keys_give_independent_normal_draws():
    key = quick_key(KEY)
    keys = [key, *jax.random.split(key), jax.random.fold_in(key, 7), quick_key(jax.random.key(1))]
    draws = np.array([jax.random.normal(key, (40_000,)) for key in keys])
    assert all(stats.kstest(row, "norm").pvalue > 1e-3 for row in draws)
    series = np.vstack([draws, np.roll(draws[0], 1)])
    assert np.abs(np.corrcoef(series) - np.eye(6)).max() < 0.02
