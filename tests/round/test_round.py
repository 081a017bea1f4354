import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.aggregators.base import from_weights
from fedfusion_jax.round import batches, waiting
from fedfusion_jax.round.batches import Shard
from fedfusion_jax.round.play import round_keys
from tests.support import BOWL, KEY, SLOPE, Tiny, assert_close, blobs, constants, federation, play

MOMENTUM = optax.sgd(0.1, momentum=0.9)
AVERAGING = ff.fedavg(BOWL, optax.sgd(1.0), batch_size=32)


def exposing(model=None, **options):
    """FedAvg that also reports every client's model."""

    def update(cohort, state, key):
        return ff.Aggregate(cohort.shares, {"models": cohort.models, "steps": cohort.steps}), state

    rule = ff.Aggregator(lambda *_: (), update)
    return ff.fedavg(model or Tiny(), MOMENTUM, aggregator=rule, **options)


def test_clients_weigh_by_examples_and_not_by_batches():
    state, _ = play(AVERAGING, constants([0, 10], [1, 9]))
    assert_close(state.variables["params"]["w"], np.array([9.0]))
    _, info = play(AVERAGING, constants([0, 10], [33, 64]))
    assert_close(info.weights, np.array([33, 64]) / 97)


def test_each_epoch_takes_every_example_once_in_a_new_order():
    recipe, data = batches.Recipe(2, 4), blobs([3, 10])
    shard = Shard(data.train, jnp.array(3), jnp.array(10))
    rows, mask = jax.vmap(lambda i: batches.batch_rows(recipe, shard, jnp.uint32(5), i))(
        jnp.arange(6)
    )
    first, second = np.asarray(rows)[np.asarray(mask)].reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(3, 13))
    assert first != second
    assert mask.sum(1).tolist() == [4, 4, 2] * 2


def test_vmapped_and_mapped_clients_equal_a_plain_loop_without_padding():
    module, data, recipe = Tiny(), blobs([3, 11, 6]), batches.Recipe(2, 4)
    algorithm = exposing(module, batch_size=4)
    state = ff.init(KEY, algorithm, data)

    @jax.jit
    def step(params, stats, trace, rows, key):
        def loss(params):
            variables = {"params": params, "batch_stats": stats}
            logits, new = module.apply(
                variables, data.train.x[rows], True, rngs=key, mutable="batch_stats"
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, data.train.y[rows])
            return losses.mean(), new["batch_stats"]

        grads, stats = jax.grad(loss, has_aux=True)(params)
        trace = jax.tree.map(lambda t, g: 0.9 * t + g, trace, grads)
        return jax.tree.map(lambda p, t: p - 0.1 * t, params, trace), stats, trace

    models = []
    for client, steps in enumerate([2, 6, 4]):
        seed, noise = batches.split_client_key(jax.random.fold_in(round_keys(state)[1], client))
        shard = Shard(data.train, data.train.start[client], data.train.size[client])
        params, stats = state.variables["params"], state.variables["batch_stats"]
        trace = jax.tree.map(jnp.zeros_like, params)
        for number in range(steps):
            rows, mask = batches.batch_rows(recipe, shard, seed, jnp.array(number))
            key = jax.random.split(jax.random.fold_in(noise, number))[1]
            params, stats, trace = step(params, stats, trace, rows[mask], key)
        models.append({"params": params, "batch_stats": stats})
    expected = jax.tree.map(lambda *leaves: np.stack(leaves), *models)

    for chunk in (1, 2, 3):
        after, info = play(algorithm, data, placement=ff.Placement(chunk=chunk))
        assert_close(info.report["models"], expected, 1e-4)
        assert info.report["steps"].tolist() == [2, 6, 4]
        mean = jax.tree.map(lambda x: np.average(x, 0, [3, 11, 6]), expected)
        assert_close(after.variables, mean, 1e-4)


def test_a_replayed_round_gives_the_same_model_without_keeping_the_cohorts():
    data = constants(np.arange(21.0).repeat(1000).reshape(21, -1), [1] * 21)
    by_loss = from_weights(lambda cohort: cohort.losses * cohort.lengths)
    algorithm = ff.fedavg(BOWL, optax.sgd(1.0), aggregator=by_loss, local_epochs=1, batch_size=1)
    state, models = ff.init(KEY, algorithm, data), 21 * 1000 * 4
    for replay in (False, True):
        one_round = jax.jit(ff.make_round(algorithm, placement=ff.Placement((), 2, replay)))
        compiled = one_round.lower(state, data).compile()
        assert (compiled.memory_analysis().temp_size_in_bytes < models) == replay
        mean = np.average(range(21), weights=np.arange(21) ** 3)
        assert_close(compiled(state, data)[0].variables["params"]["w"], np.full(1000, mean), 1e-4)


@pytest.mark.parametrize("chunk", [1, 4])
def test_a_large_cohort_waits_in_half_the_space(chunk, monkeypatch):
    monkeypatch.setattr(waiting, "_LEAST_BYTES", 100_000)
    scales = np.array([1e-6, 1, 3, 0, 1e30, np.nan, *[1] * 58])
    values = scales[:, None] * np.random.default_rng(0).normal(size=(64, 1000))
    weights = np.array([1e6, 2, 1, 1, 0, 1, *[0] * 58])
    rule = from_weights(lambda cohort: weights)
    placement = ff.Placement(jax.devices()[:2], chunk)

    def moved(rate, data):
        algorithm = ff.fedavg(SLOPE, optax.sgd(rate), aggregator=rule, local_epochs=1, batch_size=1)
        after, _ = ff.make_round(algorithm, placement=placement)(
            ff.init(KEY, algorithm, data), data
        )
        return after.variables["params"]["w"]

    data = constants(values, [1] * 64)
    compiled = jax.jit(moved).lower(0.5, data).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * 1000 * 4
    slope = -np.average(values[:4], 0, weights[:4])
    bound = 2**-11 * np.average(np.abs(values[:4]), 0, weights[:4])
    assert (np.abs(compiled(0.5, data) / 0.5 - slope) < 1.01 * bound).all()
    assert (np.abs(jax.jit(jax.jacfwd(moved))(0.5, data) - slope) < 1.01 * bound).all()


@pytest.fixture(scope="module")
def vmapped_round():
    algorithm = exposing(batch_size=32)
    one_round = jax.jit(ff.make_round(algorithm, placement=ff.Placement(chunk=3)))
    state = ff.init(KEY, algorithm, blobs([1, 3, 33]))
    return state, lambda data: one_round(state, data)


def test_chunks_are_as_even_as_their_number_allows():
    assert ff.Placement(chunk=36).deal(jnp.ones(50)).shape == (1, 50)
    assert ff.Placement(chunk=8).deal(jnp.ones(50)).shape == (1, 56)


def test_one_clients_data_does_not_reach_another(vmapped_round):
    _, play_on = vmapped_round
    data = blobs([5, 5, 5])
    changed = data.replace(train=data.train.replace(x=data.train.x.at[10:].mul(-7)))
    before, after = (play_on(d)[1].report["models"] for d in (data, changed))
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        np.testing.assert_array_equal(old[:2], new[:2])
        assert not np.allclose(old[2], new[2])


@pytest.mark.parametrize("fill", [1e6, np.nan])
def test_short_clients_never_read_beyond_their_own_rows(vmapped_round, fill):
    _, play_on = vmapped_round
    state, info = play_on(blobs([1, 3, 33], fill=fill))
    assert info.dropped == 0
    chex.assert_tree_all_finite(state.variables)
    assert_close(state, play_on(blobs([1, 3, 33]))[0], 0)


def test_a_cohort_of_empty_clients_changes_nothing(vmapped_round):
    before, play_on = vmapped_round
    after, info = play_on(blobs([0, 0, 0], fill=np.nan))
    assert_close(after.variables, before.variables, 0)
    assert (info.dropped, info.diverged, info.weights.sum()) == (0, False, 0)


def test_an_empty_client_is_as_if_absent():
    algorithm = ff.fedavg(Tiny(0.0), MOMENTUM, batch_size=50)
    with_empty, info = play(algorithm, blobs([0, 5, 50], rows=55))
    assert_close(with_empty.variables, play(algorithm, blobs([5, 50], rows=55))[0].variables)
    assert (info.weights[0], info.dropped) == (0, 0)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_diverged_client_is_left_out_and_counted(bad):
    state, info = play(AVERAGING, constants([2, bad, 6], [1, 5, 3]))
    assert_close(state.variables["params"]["w"], np.array([5.0]))
    assert (info.dropped, info.diverged) == (1, False)
    assert_close(info.weights, np.array([0.25, 0, 0.75]))
    state, info = play(AVERAGING, constants([bad] * 3, [1, 5, 3]))
    assert (info.dropped, info.diverged, state.variables["params"]["w"][0]) == (3, True, 0)


def test_only_the_sampled_clients_count():
    state, info = play(AVERAGING, constants(range(10), [2] * 10), clients_per_round=3)
    assert_close(state.variables["params"]["w"][0], np.mean(info.clients))


def test_the_schedule_scales_each_rounds_steps():
    algorithm = ff.fedavg(SLOPE, optax.sgd(1.0), local_epochs=1, schedule=lambda r: 0.5**r)
    state, _ = play(algorithm, constants([1], [4]), rounds=3)
    assert_close(state.variables["params"]["w"][0], -1.75)


def test_200_rounds_of_very_unequal_clients_trace_once_and_keep_no_arrays():
    sizes = np.linspace(1, 500, 20).astype(int)
    data = constants(range(20), sizes)
    chex.clear_trace_counter()
    one_round = jax.jit(chex.assert_max_traces(ff.make_round(AVERAGING, clients_per_round=3), 1))
    state, held = ff.init(KEY, AVERAGING, data), []
    for _ in range(200):
        state, _ = one_round(state, data)
        held.append(len(jax.live_arrays()))
    assert state.round == 200
    assert held[-1] <= held[1]


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.polyak_sgd(), optax.lbfgs()])
def test_any_optax_optimiser_trains(optimizer):
    state, _ = play(ff.fedavg(BOWL, optimizer, local_epochs=200), constants([3], [4]))
    assert_close(state.variables["params"]["w"][0], 3, 1e-2)


@pytest.mark.parametrize("opaque", [True, False])
def test_sam_takes_its_gradient_at_the_worst_point_nearby(opaque):
    ascent = optax.chain(optax.contrib.normalize(), optax.sgd(0.1))
    sam = optax.contrib.sam(optax.sgd(0.5), ascent, opaque_mode=opaque)
    state, _ = play(ff.fedavg(BOWL, sam, local_epochs=1 if opaque else 2), constants([3], [4]))
    assert_close(state.variables["params"]["w"][0], 0.5 * 3.1)


def test_mistakes_are_named_before_compiling():
    data = blobs([5, 5])
    with pytest.raises(ff.InputError, match="is 3, but there are only 2 clients"):
        play(AVERAGING, constants([0, 1], [1, 1]), clients_per_round=3)
    with pytest.raises(ff.InputError, match="2 outputs, but the data has 3 classes"):
        ff.init(KEY, ff.fedavg(ff.models.MLP(2), MOMENTUM), data)
    with pytest.raises(ff.InputError, match="one value per example"):
        ff.init(KEY, ff.fedavg(ff.adapt(Tiny(), loss=lambda o, y: o.mean()), MOMENTUM), data)
    with pytest.raises(ff.InputError, match="Augmentation needs images"):
        play(
            ff.fedavg(BOWL, MOMENTUM, augment=ff.augment.flip), federation([[1], [2]], [0, 1], [2])
        )
