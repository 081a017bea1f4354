import jax
import numpy as np
import optax
from sklearn.metrics import adjusted_rand_score

import fedfusion_jax as ff
from tests.support import BOWL, KEY, Tiny, assert_close, constants, federation

RATE, CLIENTS, ROUNDS = 0.1, 12, 6
PLAIN = {"local_epochs": 1, "server_momentum": 0.0, "smoothing": 0.0}
ALGORITHM = ff.fedfusion_personal(BOWL, optax.sgd(RATE), **PLAIN)


def in_turn(population, state, key):
    """Nine of the first eleven clients. The last never trains."""
    return ff.Selection((np.arange(9) + 2 * (population.round - 1)) % (CLIENTS - 1)), state


@jax.jit
def run(data):
    algorithm = ALGORITHM._replace(sampler=ff.Sampler(lambda setup: (), in_turn))
    state, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, ROUNDS)
    return state, history, ff.evaluate_clients(algorithm, state, data)["loss"]


def targets_of(groups):
    rng = np.random.default_rng(0)
    return rng.normal(size=(3, 60))[groups] + 0.1 * rng.normal(size=(CLIENTS, 60))


def apart(targets, groups, cohorts):
    """Each client's loss under FedAvg within its own group."""
    models = np.zeros((3, 60))
    for ids in np.array(cohorts):
        for group in set(groups[ids]):
            models[group] += RATE * (targets[ids[groups[ids] == group]].mean(0) - models[group])
    return np.square(models[groups] - targets).sum(1) / 2


def test_it_is_fedavg_within_each_hidden_group_and_places_a_client_that_never_trained():
    groups = np.array([0, 1, 2, 0, 1, 2, 0, 1, 0, 0, 2, 1])
    targets = targets_of(groups)
    state, history, losses = run(constants(targets, [2] * CLIENTS))
    assert_close(losses, apart(targets, groups, history.clients), 1e-4)
    numbers = history.allocations.argmax(-1).ravel()  # one numbering, over all the rounds
    assert adjusted_rand_score(groups[history.clients].ravel(), numbers) == 1
    assert not jax.tree.leaves(state.clients)


def test_without_groups_it_is_fedavg():
    groups = np.zeros(CLIENTS, int)
    _, history, losses = run(constants(targets_of(groups), [2] * CLIENTS))
    assert (history.domains == 1).all()
    assert_close(losses, apart(targets_of(groups), groups, history.clients), 1e-4)


def test_components_with_the_same_inputs_share_all_but_the_output_layer():
    """Group 1 has group 0's inputs under other labels, and group 2 has other inputs."""
    rng, groups = np.random.default_rng(0), np.repeat(range(3), 4 * 60)
    y = np.tile(range(3), len(groups) // 3)
    x = (
        0.3 * rng.normal(size=(len(y), 4))
        + 3 * np.eye(4)[y] * np.where(groups == 2, -1, 1)[:, None]
    )
    data = federation(x, (y + (groups == 1)) % 3, [60] * CLIENTS, 3)
    algorithm = ff.fedfusion_personal(Tiny(0.0), optax.sgd(RATE), batch_size=60, smoothing=0.25)
    one_round = jax.jit(ff.make_round(algorithm))
    state = ff.init(KEY, algorithm, data)
    for _ in range(5):
        before = state.server["server"]["clusters"]
        state, info = one_round(state, data)
    after, numbers = state.server["server"]["clusters"], info.allocations.argmax(1)
    assert adjusted_rand_score(groups[::60], numbers) == 1
    params = after["model"]["params"]
    body, head = (params[name]["kernel"][numbers[::4]] for name in ("Dense_0", "output"))
    assert_close(body[0], body[1])
    assert min(abs(body[0] - body[2]).max(), abs(head[0] - head[1]).max()) > 0.01
    expected = jax.tree.map(lambda a, b: 0.25 * a + 0.75 * b, before["model"], after["model"])
    assert_close(after["smoothed"], expected)
