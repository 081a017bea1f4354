"""That a stated ε is true: the accounting, the mechanism, the sampling and the refusals."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st
from jax.flatten_util import ravel_pytree

import fedfusion_jax as ff
from fedfusion_jax import attacks
from fedfusion_jax.aggregators import accounting
from fedfusion_jax.aggregators.private import after_spending, mechanism_of
from fedfusion_jax.algorithms.private import dp_fedavg
from fedfusion_jax.core.types import Anatomy, Setup
from fedfusion_jax.round.views import Population, Total
from fedfusion_jax.samplers.poisson import OVERFLOW, places
from fedfusion_jax.settings.algorithms import build_algorithm
from tests.support import BOWL, KEY, LAYER, REPORTER, SLOPE, assert_close, constants, play

dp = pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore:.*drown their updates", "ignore:With noise_seed")
STEP, SETUP = optax.sgd(1.0), Setup({}, Anatomy(), 10)


def alone(rule, state, key, updates, clients=10, expected=10):
    """One round of the aggregator alone, on a row of updates to w and a running variance of 1."""
    stats = {"mean": jnp.zeros(1), "var": jnp.ones(1)}
    start = {"params": {"w": jnp.zeros(1)}, "batch_stats": stats}

    def sent(w):
        return rule.prepare({**optax.tree.zeros_like(start), "params": {"w": w[None]}}, {}, state)

    sums = jax.tree.map(lambda terms: terms.sum(0), jax.vmap(sent)(jnp.asarray(updates, float)))
    facts = start, jnp.array(1), Anatomy((LAYER,)), clients, expected
    total, state = rule.update(Total(*sums, len(updates), *facts), state, key)
    return state, (total.report, optax.tree.scale(1 / total.weight, total.update))


def rounds_alone(rule, rounds, updates, **sizes):
    def step(state, key):
        return alone(rule, state, key, updates, **sizes)

    return jax.lax.scan(step, rule.init(SETUP), jax.random.split(KEY, rounds))


def library_epsilon(*stretches, delta=1e-5):
    accountant = dp.rdp.RdpAccountant()
    for noise, rate, rounds in stretches:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), rounds)
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta", "published"),
    [
        (1.5, 0.04, 2250, 1e-5, 7.329),
        (1.3, 0.0025, 6000, 1e-5, 0.7242),
        (1, 0.001, 30000, 1e-7, 1.4155),
    ],
)
def test_epsilon_is_that_published_with_opacus_and_tensorflow_privacy(
    noise, rate, rounds, delta, published
):
    def add(_, spent):
        return accounting.after_round(spent, rate, noise)

    spent = jax.lax.fori_loop(0, rounds, add, jnp.zeros(len(accounting.ORDERS)))
    found = accounting.epsilon_of(spent, jnp.array(rounds), delta)
    assert found == pytest.approx(published, rel=0.01)
    assert found >= library_epsilon((noise, rate, rounds), delta=delta)


def test_a_target_is_met_and_epsilon_stays_true_when_the_run_goes_on_with_other_settings():
    rule = ff.aggregators.private(epsilon=2, planned_rounds=30)
    state, (report, _) = rounds_alone(rule, 30, [1], expected=1)
    first = float(report["noise"][0]), 0.1, 30
    assert 1.99 < report["epsilon"][-1] <= 2 and (np.diff(report["epsilon"]) > 0).all()
    assert report["epsilon"][-1] == pytest.approx(library_epsilon(first), rel=1e-4)
    later = jax.jit(lambda: alone(ff.aggregators.private(noise=3), state, KEY, [1])[1][0])()
    assert later["epsilon"] == pytest.approx(library_epsilon(first, (3, 1, 1)), rel=1e-4)


def test_what_the_first_model_spent_comes_out_of_the_budget():
    record = {"spent": [{"noise": 4, "rate": 0.5, "rounds": 3, "secret": False}]}
    rule = after_spending(dp_fedavg(BOWL, STEP, epsilon=2, planned_rounds=30), record).aggregator
    _, (report, _) = rounds_alone(rule, 30, [1], expected=1)
    both = (4, 0.5, 3), (float(report["noise"][0]), 0.1, 30)
    assert 1.99 < report["epsilon"][-1] <= 2 and not report["over_budget"].any()
    assert report["epsilon"][-1] == pytest.approx(library_epsilon(*both), rel=1e-4)
    assert not report["private"].any()
    with pytest.raises(ff.InputError, match="already spent"):
        trace(after_spending(dp_fedavg(BOWL, STEP, epsilon=0.5, planned_rounds=3), record))


COUNTING = REPORTER._replace(
    init=lambda key, x: {**REPORTER.init(key, x), "counts": {"steps": jnp.zeros((), int)}},
    train=lambda variables, x, *rest: (
        SLOPE.predict(variables, x),
        {**REPORTER.train(variables, x)[1], "counts": {"steps": variables["counts"]["steps"] + 9}},
    ),
)
AUDITED = dp_fedavg(
    COUNTING, STEP, clip=0.5, noise=0.1, noise_seed=1, batch_size=2, uplink=ff.uplinks.sign()
)
OTHERS = constants([[1, 2], [-0.1, 1.1], [0, 0]], [3, 1, 20])


@jax.jit
def released(values, size):
    """The model after a round, with the same noise whatever the last client holds."""
    train = OTHERS.train
    train = train.replace(x=train.x.at[4:].set(values[None]), size=train.size.at[2].set(size))
    data = OTHERS.replace(train=train)
    state, _ = ff.make_round(AUDITED)(ff.init(KEY, AUDITED, data), data)
    return ravel_pytree(state.variables)[0]


@given(st.tuples(st.floats(width=32), st.floats(width=32)), st.integers(1, 20))
def test_one_client_moves_the_sum_by_at_most_the_clip_whatever_it_holds(values, size):
    values = np.array(values, np.float32)
    assert 3 * np.linalg.norm(released(values, size) - released(values, 0)) <= 0.5


@pytest.mark.parametrize("values", [(1e15, 0), (-3, 1e9), (0, -1e9), (5, 5)])
def test_the_audit_would_notice_because_an_extreme_client_reaches_the_bound(values):
    values = np.array(values, np.float32)
    assert 0.499 < 3 * np.linalg.norm(released(values, 20) - released(values, 0)) <= 0.5


def test_a_message_is_clipped_together_with_the_update_and_noised_like_it():
    def train(variables, state, local):
        return local.train(variables)._replace(message={"row": jnp.full(10_000, 0.04)}), state

    server = ff.Server(lambda _: (), lambda p, s, key: (p._replace(report=p.message), s))
    options = {"clip": 1, "noise": 0.001, "local_epochs": 1, "noise_seed": 0}
    algorithm = dp_fedavg(SLOPE, STEP, client=ff.Client(update=train, server=server), **options)
    state, info = play(algorithm, constants([-3, -3], [1, 1]))
    assert_close(state.variables["params"]["w"][0], 3 / 5, 2e-3)
    assert (info.row.mean(), info.row.std()) == pytest.approx((2 * 0.04 / 5, 0.001), rel=0.03)


def test_simulate_refuses_rounds_that_would_pass_the_budget():
    algorithm = dp_fedavg(BOWL, STEP, epsilon=1, planned_rounds=2)
    with pytest.raises(ff.InputError, match="3 rounds would spend"):
        ff.simulate(algorithm, ff.init(KEY, algorithm, OTHERS), OTHERS, 3)


@jax.jit
def nine_rounds(data, online):
    algorithm = dp_fedavg(SLOPE, STEP, clip=0.5, noise=3, server=optax.sgd(1.0))
    one_round = ff.make_round(algorithm, clients_per_round=2, online=online)
    return jax.lax.scan(lambda s, _: one_round(s, data), ff.init(KEY, algorithm, data), length=9)


@pytest.mark.parametrize(("fill", "online"), [(0, 1.0), (np.nan, 1.0), (0, 0.0)])
def test_the_noise_has_its_scale_even_if_nobody_can_train(fill, online):
    state, infos = nine_rounds(constants(np.full((4, 10_000), fill), [1, 2, 3, 4]), online)
    assert np.std(np.array(state.variables["params"]["w"])) == pytest.approx(
        9**0.5 * 3 * 0.5 / 2, rel=0.03
    )
    assert not infos.diverged.any()
    assert infos.epsilon[-1] == pytest.approx(library_epsilon((3, 0.5, 9)), rel=1e-4)


def test_an_adaptive_clip_finds_its_quantile():
    rule = ff.aggregators.private(noise=0, clip_quantile=0.3)
    _, (report, _) = rounds_alone(rule, 300, np.arange(10) + 1)
    assert 3 <= report["clip"][-1] < 4 and report["epsilon"][-1] == np.inf


def test_long_statistics_are_clipped_but_do_not_raise_an_adaptive_clip():
    rule = ff.aggregators.private(noise=1)
    update = {"params": {"w": jnp.array([0.03])}, "batch_stats": {"var": jnp.array([50.0])}}
    sent, (_, vote) = rule.prepare(update, {}, rule.init(SETUP))
    assert vote == 0.5 and optax.tree.norm(sent) == pytest.approx(0.1, rel=1e-4)


def test_parameters_statistics_and_the_adaptive_clips_count_share_the_accounted_noise():
    rule = ff.aggregators.private(noise=40)
    one = jax.vmap(lambda key: alone(rule, rule.init(SETUP), key, [0], expected=10))
    states, (_, moved) = jax.device_get(jax.jit(one)(jax.random.split(KEY, 20_000)))
    # Each in units of its sensitivity: the first clip of 0.1, and a vote of ±1/2 at the rate 0.2.
    count = 10 * states["growth"] / 0.2 / 0.5
    w, mean = (10 * x[:, 0] / 0.1 for x in (moved["params"]["w"], moved["batch_stats"]["mean"]))
    for update in (w, mean):
        assert (1 / update.var() + 1 / count.var()) ** -0.5 == pytest.approx(40, rel=0.012)
    assert_close(np.corrcoef([w, mean, count]), np.eye(3), 0.03)
    variances = 1 + moved["batch_stats"]["var"]
    assert variances.min() > 0.4 and variances.max() > 2


def test_clients_are_drawn_independently_at_the_accounted_rate():
    population = Population(jnp.arange(200), None, 10, jnp.array(1), {}, None)
    draw = jax.vmap(lambda key: ff.samplers.poisson().update(population, (), key)[0].ids)
    ids = np.array(jax.jit(draw)(jax.random.split(KEY, 5000)))
    counts = (ids >= 0).sum(1)
    assert (counts.mean(), counts.var()) == pytest.approx((10, 9.5), rel=0.05)
    assert np.abs(np.bincount(ids[ids >= 0]) / 5000 - 0.05).max() < 0.012


@given(st.integers(2, 300), st.floats(0, 1))
def test_a_cohort_overflows_less_often_than_is_charged_to_delta(clients, share):
    expected = max(1, round(share * clients))
    room, rate = places(clients, expected), Fraction(expected, clients)
    sizes = range(room - 1, clients + 1)
    chances = [math.comb(clients, k) * rate**k * (1 - rate) ** (clients - k) for k in sizes]
    overflow_chance = sum(chances[1:]) if room < clients else 0
    assert overflow_chance <= OVERFLOW < sum(chances)  # so `room` is also the smallest such size


def trace(algorithm):
    return jax.eval_shape(lambda: ff.make_round(algorithm)(ff.init(KEY, algorithm, OTHERS), OTHERS))


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ("fedfusion:noise=1", "weights from the clients' models"),
        ("fedfusion-plus:noise=1", "weights from the clients' models"),
        ("median:clip=1,epsilon=3", "weights from the clients' models"),
        ("fedfusion-plus:aggregator=fedavg,noise=1", "` without noise"),
        ("dp-fedavg:norm_stats=auto", "`models` without noise"),
        ("dp-fedavg:norm_stats=pooled", "`models` without noise"),
        ("dp-fedavg:planned_rounds=5", "goes with epsilon"),
        ("dp-fedavg:clip=1,clip_quantile=0.9", "needs clip=adaptive"),
        ("fedavg:noise=1,sampler=uniform", "sampler=poisson"),
        ("fedavg:noise=1,sampler=power-of-choice", "sampler=poisson"),
        ("fedavg:noise=1,calibrate=head", "calibrate"),
        ("fednova:noise=1", "`messages` without noise"),
        ("dp-fedavg:client=feddyn", "mean size"),
        ("fedfusion-auto:noise=1", "weights from the clients' models"),
        ("centralized:noise=1", "only one|no clients"),
        ("fedavg:clip=1", "Give either noise"),
        ("fedavg:noise=1,epsilon=1", "Give either noise"),
        ("fedavg:noise=1,clip=0", "clip, unless it is adaptive"),
        ("fedavg:epsilon=1,delta=0", "delta"),
    ],
)
def test_what_would_void_the_guarantee_is_refused_with_the_reason(spec, reason):
    with pytest.raises(ff.InputError, match=reason):
        trace(build_algorithm(spec, REPORTER, STEP, {}, rounds=5))


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        ({"attack": attacks.mimic(1)}, "counts more than once"),
        ({"server": ff.Server(lambda _: (), lambda p, *_: p.cohort.losses)}, "`losses` without"),
        ({"server": ff.Server(lambda _: (), lambda p, *_: p.reduce(0))}, "`shares` without"),
        ({"server": ff.Server(0, 0, 0, (ff.Memory("losses", 0, 0),))}, "remembers losses"),
    ],
)
def test_so_are_parts_that_see_other_clients(parts, reason):
    with pytest.raises(ff.InputError, match=reason):
        trace(dp_fedavg(BOWL, STEP, **parts))


def test_a_longer_run_keeps_its_noise_and_so_does_a_raised_budget():
    spec = "fedadam:clip=1,epsilon=2"
    stored = build_algorithm(spec, BOWL, STEP, {}, rounds=5).options
    longer = build_algorithm(spec, BOWL, STEP, {}, stored, rounds=9)
    first = mechanism_of(longer)
    assert longer.options == stored and first.overspent(1, 5) is None
    noise = first.noise_at(1)
    assert first.overspent(1, 9) == pytest.approx(library_epsilon((noise, 1, 9)), rel=1e-4)
    kept = {"planned_rounds": 5, "planned_as": spec}
    raised = mechanism_of(build_algorithm("fedadam:clip=1,epsilon=3", BOWL, STEP, {}, kept, 9))
    assert raised.noise_at(1) == noise and raised.overspent(1, 9) is None


def test_a_simulations_delta_that_could_expose_a_client_is_warned_of():
    with pytest.warns(ff.InputWarning, match="published whole"):
        ff.aggregators.private(noise=1, delta=0.1, noise_seed=0).init(SETUP)


def test_so_is_a_cohort_that_the_noise_would_drown():
    with pytest.warns(ff.InputWarning, match="With 3 clients a round"):
        trace(dp_fedavg(BOWL, STEP))
