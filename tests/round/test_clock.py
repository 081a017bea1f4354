"""Deadlines against hand calculations, and asynchronous rounds against an event loop."""

import functools
import heapq

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import fedfusion_jax as ff
from fedfusion_jax.round.play import round_keys
from tests.support import BOWL, KEY, SLOPE, Tiny, assert_close, blobs, constants, play

RATE, ROUNDS = 0.3, 12
SGD = optax.sgd(RATE)


def timed(data, seconds_per_example, link=np.inf, dropout=0.0):
    columns = np.broadcast_arrays(seconds_per_example, link, link, dropout)
    return data.replace(profiles=ff.Profiles(*(jnp.asarray(x, jnp.float32) for x in columns)))


FIVE = timed(constants([1, 2, 4, 8, 16], [2] * 5), [1, 2, 3, 4, 10], link=8)
"""With 4 bytes each way and one epoch, they take 3, 5, 7, 9 and 21 seconds."""


def averaging(**options):
    return ff.fedavg(BOWL, optax.sgd(1.0), local_epochs=1, **options)


@pytest.mark.parametrize(
    ("timing", "cohort", "used", "seconds", "wasted"),
    [
        (None, None, 5, 21, 0),
        (ff.timing.deadline(8), None, 3, 8, 8 + 8),
        (ff.timing.deadline(30), None, 5, 21, 0),
        (ff.timing.deadline(8, over_select=2.5), 2, 2, 5, 3 * 5),
        (ff.timing.deadline(4, over_select=2.5), 2, 1, 4, 4 * 4),
    ],
)
def test_a_synchronous_round_by_hand(timing, cohort, used, seconds, wasted):
    state, info = play(averaging(timing=timing), FIVE, 2, clients_per_round=cohort)
    assert info.clients[info.weights > 0].tolist() == list(range(used))
    assert_close(state.variables["params"]["w"][0], np.mean([1, 2, 4, 8, 16][:used]))
    assert (info.seconds, info.wasted, info.staleness) == (2 * seconds, wasted, 0)
    assert (info.bytes_down, info.bytes_up) == (5 * 4, used * 4)


def test_compression_saves_time():
    data = timed(constants(np.ones((1, 1024)), [1]), [1], link=1)
    _, info = play(averaging(uplink=ff.uplinks.sign()), data)
    assert info.seconds == 4096 + 1 + (128 + 4)


def test_clients_drop_out_as_often_as_their_profiles_say():
    data, algorithm = timed(FIVE, [1] * 5, dropout=[0, 0.2, 0.5, 0.8, 0]), averaging()
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 500)
    trained = np.bincount(history.clients.ravel())[:5] / 500
    assert_close(trained, np.array([1, 0.8, 0.5, 0.2, 1]), 0.05)
    assert_close(history.wasted, 2.0 * (history.clients == 5).sum(1))


def test_a_paced_client_takes_the_steps_that_fit():
    options = {"client": ff.Client(paced=True), "batch_size": 1, "local_epochs": 2}
    algorithm = ff.fedavg(SLOPE, optax.sgd(1.0), timing=ff.timing.deadline(9.5), **options)
    state, info = play(algorithm, FIVE)  # the last has no time even for one step
    assert_close(state.variables["params"]["w"][0], -(4 * 1 + 4 * 2 + 2 * 4 + 2 * 8) / 4)
    assert (info.seconds, info.wasted) == (9.5, 9.5)


@functools.cache
def scan(name, concurrency, size):
    algorithm = getattr(ff, name)(BOWL, SGD, concurrency=concurrency, local_epochs=1)
    one_round = ff.make_round(algorithm, clients_per_round=size)

    def step(data, state, _):
        """With what the round draws: the sampler's choice, the others' order, and who drops out."""
        keys, clients = round_keys(state), data.clients
        order, luck = jax.random.split(keys.clock)
        lots = jax.vmap(lambda k: jax.random.uniform(jax.random.fold_in(luck, k)))(
            jnp.arange(clients)
        )
        draws = (
            jax.random.uniform(keys.sampler, (clients,)),
            jax.random.uniform(order, (clients,)),
            lots,
        )
        state, info = one_round(state, data)
        return state, (info, state.variables["params"]["w"][0], draws)

    return jax.jit(
        lambda key, data: jax.lax.scan(
            functools.partial(step, data), ff.init(key, algorithm, data), length=ROUNDS
        )[1]
    )


def event_loop(merge, targets, durations, dropout, concurrency, size, draws):
    """Each step's arrivals, time, mean staleness, wasted seconds and model."""
    heap, now, model = [], 0.0, 0.0
    for version, (wishes, order, luck) in enumerate(zip(*draws, strict=True)):
        idle = sorted(set(range(len(targets))) - {job[1] for job in heap}, key=lambda k: -wishes[k])
        queue = [
            k for part in (idle[:size], idle[size:]) for k in sorted(part, key=lambda k: -order[k])
        ]
        queue, buffer, wasted = queue[: concurrency + 2 * size], [], 0.0
        while len(buffer) < size and (heap or queue):
            if queue and len(heap) < concurrency and not (heap and heap[0][0] <= now):
                k = queue.pop(0)
                heapq.heappush(heap, (now + durations[k], k, version, model, luck[k] < dropout[k]))
                continue
            now, k, sent, start, lost = heapq.heappop(heap)
            wasted += lost * durations[k]
            buffer += [] if lost else [(k, version - sent, start)]
        model = merge(model, buffer) if buffer else model
        staleness = np.mean([stale for _, stale, _ in buffer]) if buffer else np.nan
        yield sorted(k for k, *_ in buffer), (now, staleness, wasted, model)


@pytest.mark.parametrize(("name", "size"), [("fedbuff", 3), ("fedasync", 1)])
@given(seed=st.integers(0, 10**6), tied=st.booleans())
def test_an_event_loop_gives_the_same_arrivals_and_models(name, size, seed, tied):
    rng, sizes = np.random.default_rng(seed), np.array([1, 2, 3, 4] * 3)
    targets, dropout = rng.normal(size=12), rng.uniform(0, 0.5, 12) * (seed % 2)
    speeds = rng.integers(1, 3, 12) if tied else rng.lognormal(size=12)
    links = 2.0 ** rng.integers(0, 4, 12)
    data = timed(constants(targets, sizes.tolist()), speeds, links, dropout)
    info, models, draws = jax.device_get(scan(name, 5, size)(jax.random.key(seed), data))

    def merge(model, buffer):
        if name == "fedasync":
            ((k, stale, start),) = buffer
            share = 0.6 / np.sqrt(1 + stale)
            return (1 - share) * model + share * (start + RATE * (targets[k] - start))
        moves = [RATE * (targets[k] - start) / np.sqrt(1 + stale) for k, stale, start in buffer]
        return model + np.average(moves, weights=[sizes[k] for k, *_ in buffer])

    steps = event_loop(merge, targets, sizes * speeds + 8 / links, dropout, 5, size, draws)
    arrivals, figures = zip(*steps, strict=True)
    assert [ids[ids < 12].tolist() for ids in info.clients] == list(arrivals)
    found = np.stack([info.seconds, info.staleness, info.wasted, models], 1)
    assert_close(found, np.array(figures), 1e-4, equal_nan=True)


def test_with_equal_speeds_and_a_concurrency_of_one_cohort_fedbuff_is_fedavg():
    data, runs = blobs([6] * 7), []
    for algorithm in (
        ff.fedavg(Tiny(), SGD, batch_size=4),
        ff.fedbuff(Tiny(), SGD, batch_size=4, concurrency=3),
    ):
        state, info = play(algorithm, data, 4, clients_per_round=3)
        runs.append((state.variables, info.clients, info.bytes_up, info.bytes_down))
    assert_close(*runs)


def test_any_aggregator_can_read_staleness_and_memory_follows_the_concurrency():
    def sizes_of_state(clients):
        data = constants(np.ones((clients, 100)), [1] * clients)
        state = jax.eval_shape(lambda: ff.init(KEY, algorithm, data))
        return sum(leaf.size for leaf in jax.tree.leaves(state))

    rule = ff.Aggregator(
        lambda _: (), lambda c, s, key: (ff.Aggregate(c.shares, {"late": c.staleness}), s)
    )
    algorithm = averaging(aggregator=rule, timing=ff.timing.asynchronous(2))
    data = timed(constants([0] * 3, [1] * 3), [1, 1, 100])
    _, history = ff.simulate(
        algorithm, ff.init(KEY, algorithm, data), data, 150, clients_per_round=1
    )
    assert history.late[history.clients == 2].tolist() == [pytest.approx(100, abs=1)]
    assert sizes_of_state(3) == sizes_of_state(300) < 5 * 100


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.fedbuff(BOWL, SGD), "--concurrency 20"),
        (lambda: ff.fedbuff(BOWL, SGD, concurrency=9), "only 5 clients"),
        (lambda: ff.fedbuff(BOWL, SGD, concurrency=2), "--clients-per-round 10"),
        (lambda: ff.fedbuff(BOWL, SGD, timing=ff.timing.deadline(1)), "has no deadline"),
        (lambda: ff.ifca(BOWL, SGD, timing=ff.timing.asynchronous(5)), "a model of its own"),
        (lambda: ff.dp_fedavg(BOWL, SGD, timing=ff.timing.deadline(1)), "void the privacy"),
        (lambda: averaging(timing=ff.timing.deadline(over_select=2)), "clients to spare"),
        (lambda: averaging(aggregator=ff.aggregators.discounted()), "Give a concurrency"),
        (lambda: averaging(timing=ff.timing.deadline(0)), "deadline must be"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ff.InputError, match=message):
        play(make(), FIVE)


def test_so_is_a_state_that_was_made_for_another_timing():
    one_round = ff.make_round(averaging(timing=ff.timing.asynchronous(5)))
    with pytest.raises(ff.InputError, match="other profiles or timing"):
        one_round(ff.init(KEY, averaging(), FIVE), FIVE)
