"""That no two private runs from Python share their noise or cohorts, or pass their budget."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy

import fedfusion_jax as ff
from fedfusion_jax.core import chacha
from tests.support import KEY, SLOPE, constants

pytest.importorskip("dp_accounting")
pytestmark = pytest.mark.filterwarnings("ignore:.*drown their updates")
DATA = constants(np.ones((64, 1000)), [1] * 64)


def algorithm(lr=0.1, **options):
    return ff.dp_fedavg(SLOPE, optax.sgd(lr), clip=1, **(options or {"noise": 1000}))


def one_round(algorithm, state, placement=None):
    after, info = ff.make_round(algorithm, clients_per_round=32, placement=placement)(state, DATA)
    return after.variables["params"]["w"], info


def assert_unrelated(weights, cohorts):
    """Between 1,000 independent values, a correlation has a standard deviation of 0.03."""
    assert np.abs(np.corrcoef(weights) - np.eye(len(weights))).max() < 0.2
    assert len(np.unique(cohorts, axis=0)) == len(cohorts)


def test_the_generator_gives_the_block_of_rfc_8439():
    key = jnp.asarray(np.frombuffer(bytes(range(32)), "<u4"))
    block = chacha.blocks(key, jnp.arange(2, dtype=jnp.uint32), (0x09000000, 0x4A000000, 0))[1]
    assert np.asarray(block, "<u4").tobytes().hex() == (
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


def test_every_word_of_a_secret_changes_the_noise_which_is_normal():
    draw = jax.vmap(lambda words: jax.random.normal(chacha.wide_key(words), (1000,)))
    draws = np.asarray(jax.jit(draw)(jnp.eye(9, 8, dtype=jnp.uint32)))
    assert_unrelated(draws, draws)
    assert scipy.stats.kstest(draws.ravel(), "norm").pvalue > 0.01


def test_each_rate_of_a_sweep_and_each_call_has_its_own_though_all_share_a_first_state():
    state = jax.jit(lambda: ff.init(KEY, algorithm(), DATA))()
    sweep = jax.jit(jax.vmap(lambda lr: one_round(algorithm(lr), state)))
    weights, infos = zip(*(sweep(jnp.array([0.1, 0.1, 0.2])) for _ in range(2)), strict=True)
    assert_unrelated(np.concatenate(weights), np.concatenate([info.clients for info in infos]))
    assert state.secret is None and infos[0].private.all()


def test_so_do_two_runs_in_one_program_and_all_devices_use_one_secret():
    placement = ff.Placement(jax.devices()[:2])

    def run(key):
        state = ff.init(key, algorithm(), DATA)
        return [one_round(algorithm(), state, placement) for _ in range(2)]

    weights, infos = zip(*jax.jit(run)(KEY), strict=True)
    assert_unrelated(np.array(weights), np.array([info.clients for info in infos]))
    copies = [np.asarray(shard.data) for shard in weights[0].addressable_shards]
    assert len(copies) == 2 and np.array_equal(*copies)


def test_a_secret_that_the_caller_keeps_repeats_a_round_and_no_other():
    state = ff.init(KEY, algorithm(), DATA).replace(secret=jnp.arange(8, dtype=jnp.uint32))
    play = jax.jit(jax.vmap(lambda done: one_round(algorithm(), state.replace(round=done))))
    weights, info = play(jnp.array([0, 0, 1]))
    assert np.array_equal(weights[0], weights[1])
    assert_unrelated(weights[1:], info.clients[1:])


def test_a_noise_seed_repeats_a_run_which_says_that_it_is_not_private():
    def run():
        seeded = [algorithm(noise=1000, noise_seed=seed) for seed in (0, 0, 1)]
        return [one_round(each, ff.init(KEY, each, DATA)) for each in seeded]

    with pytest.warns(ff.InputWarning, match="not private"):
        weights, infos = zip(*jax.jit(run)(), strict=True)
    assert np.array_equal(weights[0], weights[1]) and not infos[0].private
    assert_unrelated(np.array(weights[1:]), np.array([info.clients for info in infos[1:]]))


def test_a_loop_that_goes_past_the_budget_learns_nothing_more():
    budgeted = algorithm(epsilon=1, planned_rounds=2)
    play, state, models = jax.jit(ff.make_round(budgeted)), ff.init(KEY, budgeted, DATA), []
    with pytest.warns(ff.InputWarning, match="epsilon is spent"):
        for number in range(1, 5):
            state, info = play(state, DATA)
            jax.effects_barrier()
            models.append(np.asarray(state.variables["params"]["w"]))
            assert info.epsilon <= 1 and info.over_budget == (number > 2)
    assert not np.array_equal(*models[:2]) and np.array_equal(models[1], models[3])


def test_a_table_that_was_scaled_by_its_own_rows_is_refused(tmp_path):
    rows = "".join(f"c{k % 4},{k * 1.5},{k // 4 % 2}\n" for k in range(40))
    (path := tmp_path / "table.csv").write_text("client,dose,label\n" + rows)
    private = ff.dp_fedavg(ff.models.Linear(2), optax.sgd(0.1))
    assert ff.init(KEY, private, ff.federate(ff.load(path, private=True), "natural")).round == 0
    with pytest.raises(ff.InputError, match="Load it with private=True"):
        ff.init(KEY, private, ff.federate(ff.load(path), "natural"))
