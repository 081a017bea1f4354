"""What the round promises to the parts of each stage."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from tests.support import BOWL, KEY, SLOPE, Tiny, assert_close, blobs, constants, play

STEP = optax.sgd(1.0)


def nothing(setup):
    return ()


def w(state):
    return state.variables["params"]["w"][0]


def test_repeated_and_unknown_ids_leave_their_places_empty():
    sampler = ff.Sampler(nothing, lambda _, s, key: (ff.Selection(jnp.array([2, -1, 2, 9, 0])), s))
    algorithm = ff.scaffold(BOWL, STEP, local_epochs=1, sampler=sampler)
    state, info = play(algorithm, constants([1, 50, 5], [1, 1, 3]))
    assert info.clients.tolist() == [0, 2, 3, 3, 3]
    assert_close((w(state), info.weights), (4, np.array([0.25, 0.75, 0, 0, 0])))
    assert_close(state.clients["client"]["w"][:, 0], np.array([-1, 0, -5]))


@pytest.mark.parametrize(("asked", "mean"), [(None, 6), (2, 2)])
def test_only_clients_that_are_online_train(asked, mean):
    algorithm, data = ff.fedavg(BOWL, STEP), constants(range(20), [1] * 20)
    state = ff.init(KEY, algorithm, data)
    _, history = ff.simulate(algorithm, state, data, 300, clients_per_round=asked, online=0.3)
    trained = np.bincount(history.clients.ravel(), minlength=21)[:20] / 300
    assert trained.sum() == pytest.approx(mean, rel=0.05)
    assert np.abs(trained - mean / 20).max() < 0.09


def test_hooks_know_the_clients_id_labels_batch_and_key():
    def loss(outputs, params, local):
        real = local.batch.mask.sum() + 0 * local.loss(outputs)
        return real + 10 * local.id + 100 * local.label_counts[0]

    rule = ff.ClientRule(loss=loss, report=lambda _, local: {"draw": jax.random.uniform(local.key)})
    shown = ff.Aggregator(
        nothing, lambda c, s, key: (ff.Aggregate(c.shares, {"seen": (c.losses, c.reports)}), s)
    )
    algorithm = ff.fedavg(BOWL, STEP, client=rule, aggregator=shown)
    _, info = play(algorithm, constants([0, 0], [3, 5]))
    losses, reports = info.seen
    assert losses.tolist() == [303, 515] and len(set(reports["draw"].tolist())) == 2
    assert_close(info.draw, reports["draw"].mean())


def test_client_rules_and_uplinks_chain_in_order():
    def link(change):
        return ff.Uplink(nothing, lambda u, s, local: (ff.Message(jax.tree.map(change, u)), s))

    double = ff.ClientRule(loss=lambda outputs, params, local: 2 * local.loss(outputs))
    pull = ff.ClientRule(loss=lambda outputs, p, local: local.loss(outputs) - 5 * p["w"][0])
    rule = ff.clients.chain(double, pull, ff.clients.control_variates())
    uplink = ff.uplinks.chain(link(lambda x: x + 1), link(lambda x: 10 * x))
    algorithm = ff.fedavg(SLOPE, STEP, local_epochs=1, client=rule, uplink=uplink)
    assert w(play(algorithm, constants([-1], [1]))[0]) == 10 * (2 + 5 + 1)


@pytest.mark.parametrize("placement", [None, ff.Placement(jax.devices()[:2], chunk=2)])
def test_an_aggregator_that_needs_only_the_sum_is_shown_nothing_about_one_client(placement):
    def update(total, state, key):
        shown = [total.update, total.message, total.weight, total.start, total.round]
        assert all(leaf.shape in ((), (1,)) for leaf in jax.tree.leaves(shown))
        assert len(total) == len(shown) + 4  # the anatomy, two counts of clients and its report
        return total._replace(weight=1.0, report={"weight": total.weight} | total.message), state

    def train(variables, state, local):
        return local.train(variables)._replace(message={"id": local.id}), state

    parts = {
        "aggregator": ff.SumAggregator(nothing, update, jnp.sqrt),
        "client": ff.Client(update=train),
    }
    data = constants([1, 10, np.nan, 100, 1000], [4, 9, 1, 0, 1])
    state, info = play(ff.fedavg(BOWL, STEP, **parts), data, placement=placement)
    assert_close((w(state), info.weight, info.id), (2 + 30 + 1000, 2 + 3 + 1, 0 + 1 + 4))


def test_each_client_is_sent_its_own_model_and_extras_and_all_of_it_counts_as_bytes():
    def send_to(broadcast, state, local):
        own = jax.tree.map(lambda x: x + 10 * local.id, broadcast.variables)
        return broadcast._replace(variables=own, extras={"step": jnp.ones(3)}, note=-local.id)

    def train(variables, state, local):
        reply = local.train(variables)
        examples = local.fold(lambda total, batch: total + batch.x[:, 0] @ batch.mask, 0.0)
        return reply._replace(message={"sum": examples * local.extras["step"][:2]}), state

    def serve(proposal, state, key):
        seen = proposal.cohort.notes, proposal.cohort.messages["sum"], proposal.message["sum"]
        return proposal._replace(report={"seen": seen}), state

    server, data = ff.Server(nothing, serve, send_to=send_to), constants([1, 2], [1, 40])
    algorithm = ff.fedavg(
        SLOPE, STEP, local_epochs=1, client=ff.Client(update=train, server=server)
    )
    state, info = play(algorithm, data)
    assert_close(w(state), (-1 + 40 * (10 - 2)) / 41)
    assert [x.tolist() for x in info.seen] == [[0, -1], [[1, 1], [80, 80]], [81, 81]]
    assert (info.bytes_down, info.bytes_up) == (2 * (4 + 12), 2 * (4 + 8))
    losses = ff.evaluate_clients(algorithm, state, data)["loss"]
    assert_close(losses, np.array([w(state), 2 * (w(state) + 10)]))


def test_in_a_chain_each_client_reads_its_own_state():
    def train(variables, visits, local):
        return local.train(variables), local.memory + 1

    pull = ff.ClientRule(lambda grads, w, local: {"w": local.memory}, init=lambda w: -jnp.ones(1))
    clients = [pull, ff.Client(lambda setup: jnp.zeros(()), train)]
    state, _ = play(ff.fedavg(SLOPE, STEP, client=clients), constants([0], [1]), 3)
    assert (w(state), state.clients["client"][1]) == (6, 3)


def test_what_a_client_keeps_stays_off_the_server():
    rule = ff.ClientRule(init=optax.tree.zeros_like, remember=lambda params, local: params)
    state = ff.init(KEY, ff.fedavg(BOWL, STEP, client=rule), constants([1, 2], [1, 1]))
    assert jax.tree.leaves(state.clients["client"]) and not jax.tree.leaves(state.server)


def test_the_spellings_of_the_last_release_give_the_same_parts():
    parts = ff.clients.proximal(0.5), optax.sgd(0.5)
    algorithm = ff.fedavg(SLOPE, STEP, client_rule=parts[0], server_optimizer=parts[1])
    assert w(play(algorithm, constants([-1], [1]))[0]) == 0.5 * (1 + 0.5)


def test_weights_of_any_scale_are_normalised():
    rule = ff.Aggregator(nothing, lambda c, s, key: (ff.Aggregate(jnp.array([1.0, 7, 3])), s))
    state, info = play(ff.fedavg(BOWL, STEP, aggregator=rule), constants([4, 0, 8], [1, 0, 1]))
    assert_close((w(state), info.weights), (7, np.array([0.25, 0, 0.75])))


def test_stages_share_a_memory_and_every_report_arrives():
    def note(cohort, visits, key):
        return {"visits": visits.sum()}, visits.at[cohort.ids].add(1)

    def least_visited(population, state, key):
        return ff.Selection(population.remembered["visits"].argmin(keepdims=True), {"a": 1}), state

    def serve(proposal, state, key):
        return proposal._replace(report={"b": proposal.cohort.remembered["visits"]}), state

    memory = (ff.Memory("visits", lambda setup: jnp.zeros(setup.clients), note),)
    parts = {
        "sampler": ff.Sampler(nothing, least_visited, memory),
        "server": ff.Server(nothing, serve, remembers=memory),
    }
    algorithm, data = ff.fedavg(BOWL, STEP, smoothing=0.5, **parts), constants([1, 2, 3], [1] * 3)
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 4)
    assert history.clients[:, 0].tolist() == [0, 1, 2, 0] and history.b[-1].tolist() == [2, 1, 1]
    assert history.visits.tolist() == [0, 1, 2, 3] and history.a.tolist() == [1] * 4


def test_arrays_that_do_not_train_are_neither_changed_nor_copied_for_clients():
    data, decaying = blobs([9, 20]), optax.adamw(0.1, weight_decay=0.5)
    algorithm = ff.scaffold(Tiny(), decaying, trainable=["output", "*/scale"], local="output/bias")
    before, (after, _) = ff.init(KEY, algorithm, data), play(algorithm, data, rounds=2)
    moved = jax.tree.map(
        lambda a, b: bool((a != b).any()), before.variables["params"], after.variables["params"]
    )
    assert moved == {
        "Dense_0": {"kernel": False},
        "odd": {"bias": False, "scale": True},
        "output": {"bias": True, "kernel": True},
    }
    assert len(jax.tree.leaves(after.clients["client"])) == 3
    assert list(after.clients["layers"]) == [("params", "output", "bias")]
    assert np.isfinite(ff.evaluate(algorithm, after, data).client_accuracy_mean)


@pytest.mark.parametrize("rounds", [0, 3])
def test_variables_that_the_caller_replaces_are_what_clients_train(rounds):
    algorithm, data = ff.fedavg(SLOPE, STEP, local_epochs=1, smoothing=0.5), constants([-1], [1])
    state = play(algorithm, data, rounds)[0] if rounds else ff.init(KEY, algorithm, data)
    state = state.replace(variables={"params": {"w": jnp.array([100.0])}, "batch_stats": {}})
    assert w(ff.make_round(algorithm)(state, data)[0]) == 100.5


def test_a_metric_is_added_in_one_place():
    algorithm = ff.fedavg(Tiny(), optax.sgd(0.1), metrics={"label": lambda outputs, y: y})
    data = blobs([9, 20])
    state, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 3, eval_every=2)
    metrics = jax.jit(ff.evaluate, static_argnums=0)(algorithm, state, data)
    assert np.isnan(history.test_label[0])
    assert_close((history.test_label[-1], metrics.test_label), (data.test.y.mean(),) * 2)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"trainable": "outptu"}, "matches none.*output/kernel"),
        ({"sampler": ff.aggregators.mean()}, "must be a fedfusion_jax.Sampler"),
        ({"client": ff.ClientRule(loss=lambda o, p, _: o.mean())}, "one value per example"),
        (
            {
                "client": ff.ClientRule(report=lambda *_: {"fallback": 1}),
                "aggregator": lambda c: c.sizes,
            },
            "both report or send 'fallback'",
        ),
        (
            {
                "sampler": ff.samplers.balanced(domains=False),
                "aggregator": ff.aggregators.covering(),
            },
            "different memories named 'distributions'",
        ),
        (
            {
                "client": ff.Client(
                    update=lambda v, s, local: (local.train(v)._replace(message=1), s)
                )
            },
            "message must be a dictionary",
        ),
        ({"aggregator": ff.aggregators.krum(1000)}, "only 2 clients"),
    ],
)
def test_a_part_that_cannot_work_is_named(parts, message):
    with pytest.raises(ff.InputError, match=message):
        play(ff.fedavg(Tiny(), STEP, **parts), blobs([5, 5]))
