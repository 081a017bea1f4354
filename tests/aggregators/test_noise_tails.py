"""The assumptions of the accountant: Gaussian tails, the sampling rate, and a meaningful δ."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy
from jax.extend.random import define_prng_impl

import fedfusion_jax as ff
from fedfusion_jax.aggregators import accounting
from fedfusion_jax.core import chacha
from fedfusion_jax.core.gaussian import sample_normal_like
from fedfusion_jax.core.types import Anatomy, Setup
from fedfusion_jax.round.views import Population, Total
from tests.support import BOWL, KEY, constants

dp = pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore:.*drown their updates")

# A key is (word, zero_word_count, index). Its bits are 0 while the index that was last folded in
# is below zero_word_count, and `word` otherwise.
SCRIPTED_GENERATOR = define_prng_impl(
    key_shape=(3,),
    seed=lambda seed: jnp.zeros(3, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 3)),
    random_bits=lambda key, width, shape: jnp.full(shape, key[0] * (key[2] >= key[1])),
    fold_in=lambda key, index: key.at[2].set(jnp.asarray(index).astype(jnp.uint32)),
    name="scripted",
    tag="scripted",
)


def make_scripted_key(word, zero_word_count=0):
    data = np.array([word, zero_word_count, 0], np.uint32)
    return jax.random.wrap_key_data(data, impl=SCRIPTED_GENERATOR)


def aggregate_zeros(aggregator, key, client_count=3000, cohort_size=100):
    zeros = {"params": {"kernel": jnp.zeros(1)}}
    sums = zeros, ({"row": jnp.zeros(1)}, jnp.zeros(()))
    total = Total(*sums, 0, zeros, jnp.ones((), int), Anatomy(), client_count, cohort_size)
    return aggregator.update(total, aggregator.init(Setup({}, Anatomy(), client_count)), key)


def test_the_noise_is_normal_and_independent_between_arrays():
    zeros = {"first": jnp.zeros((1000, 1000)), "second": jnp.zeros(10**6)}
    key = chacha.wide_key(jnp.arange(8, dtype=jnp.uint32))
    first, second = map(np.ravel, jax.jit(sample_normal_like)(key, zeros).values())
    samples = np.concatenate([first, second]).astype(float)
    assert scipy.stats.kstest(samples, "norm").pvalue > 0.001
    assert np.abs(np.corrcoef([first, second, first**2, second**2]) - np.eye(4)).max() < 0.005
    for threshold in (2, 3, 4):
        expected = len(samples) * scipy.stats.norm.sf(threshold)
        counts = (samples > threshold).sum(), (samples < -threshold).sum()
        assert counts == pytest.approx((expected, expected), abs=4 * expected**0.5)


@pytest.mark.parametrize("zero_word_count", [1, 4, 100, 2047])
def test_each_radius_has_the_probability_of_its_bits(zero_word_count):
    # The radius exceeds r with the probability exp(-r² / 2), and the angle is 0 here.
    key = make_scripted_key(2**20, zero_word_count)
    (radius,) = jax.jit(sample_normal_like)(key, jnp.zeros(1)).tolist()
    assert radius**2 / 2 == pytest.approx((32 * zero_word_count + 11) * math.log(2), rel=1e-5)


def test_updates_messages_and_the_clip_count_have_tails_beyond_any_delta():
    total, state = aggregate_zeros(
        ff.aggregators.private(noise=1), make_scripted_key(0), 3000, 3000
    )
    standard_deviation = 0.1 / 0.95**0.5  # the first clip, and the updates' share of the budget
    count = -state["growth"] / 0.2 * 3000 / (0.5 / 0.05**0.5)
    noised = (x[0] / standard_deviation for x in jax.tree.leaves((total.update, total.message)))
    assert [*noised, count] == pytest.approx([301.4] * 3, rel=1e-3)


def test_a_noise_too_small_for_the_tails_to_hide_a_client_has_no_finite_epsilon():
    report = aggregate_zeros(ff.aggregators.private(noise=0.005), KEY)[0].report
    assert report["epsilon"] == np.inf and not report["private"]
    assert np.isfinite(accounting.total_epsilon([accounting.Spending(0.01, 0.1, 1)], 1e-5))


@pytest.mark.parametrize(("client_count", "cohort_size"), [(3, 1), (3000, 100), (120_000, 1)])
def test_the_sampling_rate_is_never_above_the_accounted_rate(client_count, cohort_size):
    population = Population(jnp.ones(client_count), None, cohort_size, jnp.array(1), {}, None)
    threshold = math.floor(Fraction(cohort_size, client_count) * 2**32)
    draw = jax.jit(lambda key: ff.samplers.poisson().update(population, (), key)[0].ids[0])
    assert [draw(make_scripted_key(word)) for word in (threshold - 1, threshold)] == [0, -1]


@pytest.mark.parametrize(
    ("client_count", "expected_delta"),
    [(200, 1e-5), (10_000, 1e-5), (10_001, 1e-6), (120_000, 1e-7), (3_000_000, 1e-8)],
)
def test_the_default_delta_is_at_most_a_tenth_over_the_client_count(client_count, expected_delta):
    aggregator = ff.aggregators.private(epsilon=2, planned_rounds=1)
    report = aggregate_zeros(aggregator, KEY, client_count)[0].report
    event = dp.PoissonSampledDpEvent(100 / client_count, dp.GaussianDpEvent(report["noise"]))
    accountant = dp.rdp.RdpAccountant(accounting.ORDERS).compose(event)
    assert report["delta"] == expected_delta and not report["over_budget"]
    assert accountant.get_epsilon(expected_delta) == pytest.approx(2, rel=0.002)


def test_simulate_checks_the_budget_at_the_default_delta_of_its_clients():
    data = constants(np.zeros(20_000), [1] * 20_000)
    algorithm = ff.dp_fedavg(BOWL, optax.sgd(0.1), epsilon=2, planned_rounds=2)
    state = jax.eval_shape(lambda: ff.init(KEY, algorithm, data)).replace(round=0)
    event = dp.GaussianDpEvent(accounting.noise_for(2, 1e-6, 1.0, 2))
    expected = dp.rdp.RdpAccountant().compose(event, 3).get_epsilon(1e-6)
    with pytest.raises(ff.InputError, match=f"would spend ε = {expected:.3g},"):
        ff.simulate(algorithm, state, data, 3)


@pytest.mark.parametrize(("delta", "client_count"), [(1e-5, 120_000), (0.01, 100)])
def test_a_delta_that_could_expose_a_client_is_rejected(delta, client_count):
    with pytest.raises(ff.InputError, match=r"delta is .* published whole"):
        ff.aggregators.private(noise=1, delta=delta).init(Setup({}, Anatomy(), client_count))
