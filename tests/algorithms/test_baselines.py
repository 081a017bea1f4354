import numpy as np
import optax
import pytest
from flax import linen as nn

import fedfusion_jax as ff
from tests.support import BOWL, SLOPE, Tiny, assert_close, blobs, constants, play

SGD = optax.sgd(0.1)


def w(state):
    return state.variables["params"]["w"]


def test_fedprox_adds_mu_times_the_distance_to_the_gradient():
    state, _ = play(ff.fedprox(SLOPE, SGD, mu=2.0), constants([[3, 4]], [1]))
    first = -0.1 * np.array([3, 4])
    assert_close(w(state), first - 0.1 * (np.array([3, 4]) + 2 * first))


def test_fedprox_without_mu_is_fedavg():
    data = blobs([9, 20])
    fedprox, fedavg = ff.fedprox(Tiny(), SGD, mu=0.0), ff.fedavg(Tiny(), SGD)
    assert_close(play(fedprox, data)[0].variables, play(fedavg, data)[0].variables, 1e-6)


def test_scaffolds_controls_count_each_clients_own_steps():
    algorithm = ff.scaffold(SLOPE, SGD, local_epochs=3, batch_size=8, schedule=lambda r: 0.5)
    state, _ = play(algorithm, constants([[2, -3]] * 2, [8, 80]))
    assert_close(state.clients["client"]["w"], np.array([[2, -3]] * 2))


def test_scaffold_starts_as_fedavg_and_keeps_the_mean_of_all_controls():
    data = constants(range(1, 11), [4] * 10)
    state, info = play(ff.scaffold(SLOPE, SGD), data, clients_per_round=2)
    assert_close(w(state), w(play(ff.fedavg(SLOPE, SGD), data, clients_per_round=2)[0]))
    controls = np.where(np.isin(range(10), info.clients), range(1, 11), 0)
    assert_close(state.clients["client"]["w"][:, 0], controls)
    assert_close(state.server["server"]["client"]["w"][0], controls.mean())


def test_scaffold_corrects_after_the_momentum_step():
    targets, rate, steps = np.array([1.0, -4.0]), 0.1, 3
    model, controls = 0.0, np.zeros(2)
    for _ in range(3):
        own, trace = np.full(2, model), 0.0
        for _ in range(steps):
            trace = 0.9 * trace + own - targets
            own = own - rate * trace - rate * (controls.mean() - controls)
        controls = controls - controls.mean() + (model - own) / (steps * rate)
        model = np.average(own, weights=[1, 3])
    algorithm = ff.scaffold(BOWL, optax.sgd(rate, 0.9), local_epochs=steps)
    state, _ = play(algorithm, constants(targets, [1, 3]), rounds=3)
    assert_close((w(state)[0], state.clients["client"]["w"][:, 0]), (model, controls))


def test_scaffold_follows_the_optimisers_own_schedule_through_zero():
    targets, rates = np.array([1.0, -4.0]), [0.0, 0.1, 0.2]
    model, controls = 0.0, np.zeros(2)
    for _ in range(3):
        own = np.full(2, model)
        for rate in rates:
            own = own - rate * (own - targets + controls.mean() - controls)
        controls = controls - controls.mean() + (model - own) / sum(rates)
        model = np.average(own, weights=[1, 3])
    algorithm = ff.scaffold(BOWL, optax.sgd(lambda step: 0.1 * step), local_epochs=3)
    state, _ = play(algorithm, constants(targets, [1, 3]), rounds=3)
    assert_close((w(state)[0], state.clients["client"]["w"][:, 0]), (model, controls))


def test_fednova_divides_by_the_published_normaliser():
    gradients, shares, steps, rho = np.array([1, -2]), np.array([0.2, 0.8]), np.array([2, 8]), 0.9
    normalisers = (steps - rho * (1 - rho**steps) / (1 - rho)) / (1 - rho)
    algorithm = ff.fednova(SLOPE, optax.sgd(0.1, rho), batch_size=2)
    state, _ = play(algorithm, constants(gradients, [2, 8]))
    assert_close(w(state)[0], -0.1 * (shares @ normalisers) * (shares @ gradients))


def test_server_momentum_accumulates_from_its_first_round():
    data, options = constants([1], [1]), {"local_epochs": 1, "server_momentum": 0.5}
    state, _ = play(ff.fedavgm(SLOPE, SGD, **options), data, rounds=3)
    assert_close(w(state)[0], -0.1 * (1 + 1.5 + 1.75))
    state, _ = play(ff.fedavgm(SLOPE, SGD, server_round=2, **options), data, rounds=3)
    assert_close(w(state)[0], -0.1 * (1 + 1 + 1.5))


@pytest.mark.parametrize("name", ["fedadam", "fedyogi"])
def test_adaptive_servers_follow_their_recurrences(name):
    model, first, second = (0.0, 0.0, 0.0) if name == "fedadam" else (0.0, 1e-6, 1e-6)
    for step in (1, 2, 3):
        gap = 0.1 * (model - 2)
        first = 0.9 * first + 0.1 * gap
        change = gap**2 - second if name == "fedadam" else np.sign(gap**2 - second) * gap**2
        second += 0.01 * change
        model -= 0.5 * first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 1e-3)
    algorithm = getattr(ff, name)(BOWL, SGD, server_lr=0.5, local_epochs=1)
    assert_close(w(play(algorithm, constants([2], [1]), rounds=3)[0])[0], model, 1e-4)


@pytest.mark.parametrize("name", ["adam", "yogi"])
def test_without_bias_correction_they_are_algorithm_2_of_reddi_et_al(name):
    server = getattr(ff.servers, name)(0.5, bias_correction=False)
    first, second, state = 0.0, 1e-3**2, server.init(np.zeros((), "f"))
    for delta in (0.2, -0.001, 0.05):
        first = 0.9 * first + 0.1 * delta
        if name == "adam":
            second = 0.99 * second + 0.01 * delta**2
        else:
            second -= 0.01 * delta**2 * np.sign(second - delta**2)
        step, state = server.update(np.float32(-delta), state)
        assert_close(step, 0.5 * first / (np.sqrt(second) + 1e-3))
    with pytest.raises(ff.InputError, match="true or false"):
        getattr(ff, f"fed{name}")(BOWL, SGD, bias_correction="no")


def test_fedbn_clients_go_on_from_their_own_layers():
    data = blobs([20, 20])
    for algorithm, kept in (
        (ff.fedbn(Tiny(), SGD), {"mean", "var", "bias", "scale"}),
        (ff.fedavg(Tiny(), SGD, norm_stats="local"), {"mean", "var"}),
    ):
        state, _ = play(algorithm, data)
        assert {path[-1] for path in state.clients["layers"]} == kept
    path = ("batch_stats", "odd", "mean")
    layers = state.clients["layers"]
    moved = {**state.clients, "layers": {**layers, path: layers[path].at[0].add(100)}}
    after = ff.make_round(algorithm)(state.replace(clients=moved), data)[0].clients["layers"][path]
    assert (after[0] > 75).all() and (abs(after[1]) < 5).all()


def test_centralized_trains_on_the_union_of_the_clients_examples():
    algorithm = ff.centralized(Tiny(), SGD, batch_size=8)
    state, info = play(algorithm, blobs([10, 3, 17], fill=np.nan))
    assert_close(state, play(ff.fedavg(Tiny(), SGD, batch_size=8), blobs([30]))[0])
    assert info.clients.tolist() == [-1]
    assert not algorithm.federated and not ff.oracle(Tiny(), SGD).federated


def test_a_function_of_the_cohort_is_an_aggregator():
    algorithm = ff.fedavg(BOWL, optax.sgd(1.0), aggregator=lambda cohort: cohort.ids + 1)
    state, info = play(algorithm, constants([0, 5, 8], [9, 0, 1]))
    assert_close((w(state)[0], info.weights), (6, np.array([0.25, 0, 0.75])))


def test_only_the_oracle_is_shown_labels():
    seen = []
    algorithm = ff.fedavg(BOWL, SGD, aggregator=lambda c: seen.append(c.label_counts) or c.sizes)
    play(algorithm, constants([0], [2]))
    assert seen == [None]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ff.fedfusion(Tiny(), SGD, aggregator=ff.aggregators.mean()), "its own aggregator"),
        (lambda: ff.median(Tiny(), SGD, client=ff.clients.normalised_steps()), "combine"),
        (lambda: ff.fedavgm(Tiny(), SGD, server=SGD), "its own server optimiser"),
        (lambda: ff.ditto(Tiny(), SGD, client=ff.Client(personalise=max)), "Two clients"),
        (lambda: ff.fedbn(Tiny(), SGD, norm_stats="pooled"), "cannot be pooled"),
        (lambda: ff.fedavg(Tiny(), SGD, freeze_round=3), "needs norm_stats=frozen"),
        (lambda: ff.centralized(Tiny(), SGD, aggregator=ff.aggregators.krum()), "has no clients"),
        (lambda: ff.fedavg(Tiny(), SGD, batch_size=0), "batch_size must be"),
        (lambda: ff.fedprox(Tiny(), SGD, mu=-1), "mu must be"),
        (lambda: ff.fedavg(Tiny, SGD), "not a model"),
        (lambda: ff.fedavg(Tiny(), 0.1), "optax"),
        (lambda: ff.fedfusion(ff.models.MLP(3, "none"), SGD), "this model has none"),
        (lambda: ff.fedfusion_plus(nn.Dense(3, use_bias=False), SGD), "output layer"),
        (lambda: ff.fedbn(ff.models.MLP(3, "none"), SGD), "this model has none"),
    ],
)
def test_senseless_choices_are_refused(make, message):
    with pytest.raises(ff.InputError, match=message):
        play(make(), blobs([5, 5, 5]))
