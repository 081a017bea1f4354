"""Each personalised method against a plain loop from its paper, on y = x·body·head + bias."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.algorithms import personal, references
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.types import Anatomy, Model
from fedfusion_jax.evaluation.scoring import measure
from tests.support import KEY, assert_close, play

SIZES, RATE, EPOCHS, ROUNDS = np.array([5, 8, 3, 4]), 0.05, 2, 4
X = np.random.default_rng(0).normal(size=(SIZES.sum(), 4)).astype("f")
Y = (X @ [1, 2, 0, -1] * np.repeat([1, 1, -1, -1], SIZES)).astype("f")
ROWS = np.split(np.arange(len(X)), np.cumsum(SIZES)[:-1])
CLIENTS = range(len(SIZES))
FIRST = np.array([0.5, -0.3, 0.2, 0, 0.8, 0.1])  # the body's weights, the head's, and its bias
BODY = np.arange(6) < 4
EXAMPLES = Examples(*map(jnp.asarray, (X, Y, np.arange(len(X)), np.cumsum(SIZES) - SIZES, SIZES)))
DATA = ff.FederatedData(EXAMPLES, EXAMPLES, jnp.asarray(SIZES[:, None]), task="regression")


def predict(variables, x):
    params = variables["params"]
    return x @ params["body"] * params["kernel"] + params["bias"]


PARAMS = {"body": jnp.array(FIRST[:4]), "kernel": jnp.array(FIRST[4]), "bias": jnp.array(FIRST[5])}
MODEL = Model(
    init=lambda key, x: {"params": PARAMS, "batch_stats": {}},
    train=lambda variables, x, *_: (predict(variables, x), {}),
    predict=predict,
    loss=lambda outputs, y: jnp.square(outputs - y),
    anatomy=lambda x: Anatomy(output_layer=(("params", "bias"), ("params", "kernel"))),
)


def errors(w, k):
    return X[ROWS[k]] @ w[:4] * w[4] + w[5] - Y[ROWS[k]]


def loss(w, k):
    return np.mean(errors(w, k) ** 2)


def gradient(w, k):
    x = X[ROWS[k]]
    return 2 * errors(w, k) @ np.c_[x * w[4], x @ w[:4], np.ones(len(x))] / len(x)


def descend(w, k, steps=EPOCHS, moving=True):
    for _ in range(steps):
        w = w - RATE * moving * gradient(w, k)
    return w


def average(models, members=CLIENTS):
    return np.average([models[k] for k in members], 0, SIZES[list(members)])


def build(factory, momentum=None, **options):
    return factory(MODEL, optax.sgd(RATE, momentum), local_epochs=EPOCHS, batch_size=8, **options)


def check(factory, own_models, **options):
    """Every client's score, and the headline, must be those of `own_models`."""
    algorithm = build(factory, **options)

    @jax.jit
    def run(data):
        state, info = jax.lax.scan(
            lambda state, _: ff.make_round(algorithm)(state, data),
            ff.init(KEY, algorithm, data),
            length=ROUNDS,
        )
        overall, by_client = measure(algorithm, ff.Placement(), state, data)
        return state, info, overall.test_loss, by_client["loss"]

    state, info, headline, by_client = run(DATA)
    expected = np.array([loss(own_models[k], k) for k in CLIENTS])
    assert_close(by_client, expected)
    assert_close(headline, np.average(expected, weights=SIZES))
    return state, info


def test_local_trains_alone_and_sends_nothing():
    state, info = check(references.local, [descend(FIRST, k, ROUNDS * EPOCHS) for k in CLIENTS])
    assert_close(state.variables["params"], PARAMS, 0)
    assert info.bytes_up.sum() == info.bytes_down.sum() == 0


def test_finetune():
    w = FIRST
    for _ in range(ROUNDS):
        w = average([descend(w, k) for k in CLIENTS])
    check(personal.finetune, [descend(w, k, 3) for k in CLIENTS], epochs=3)


def test_ditto():
    w, own = FIRST, [FIRST] * 4
    for _ in range(ROUNDS):
        for k in CLIENTS:
            for _ in range(EPOCHS):
                own[k] = own[k] - RATE * (gradient(own[k], k) + 0.7 * (own[k] - w))
        w = average([descend(w, k) for k in CLIENTS])
    check(personal.ditto, own, pull=0.7)


def with_shared_body(train):
    own = [FIRST] * 4
    for _ in range(ROUNDS):
        own = [train(own[k], k) for k in CLIENTS]
        own = [np.where(BODY, average(own), w) for w in own]
    return own


def test_fedper():
    check(personal.fedper, with_shared_body(descend))


def test_fedrep():
    own = with_shared_body(lambda w, k: descend(descend(w, k, 3, ~BODY), k, EPOCHS, BODY))
    check(personal.fedrep, own, head_epochs=3)


def test_fedrep_fits_the_head_of_a_client_that_has_not_trained():
    algorithm = build(personal.fedrep, head_epochs=3)
    losses = ff.evaluate_clients(algorithm, ff.init(KEY, algorithm, DATA), DATA)["loss"]
    assert_close(losses, np.array([loss(descend(FIRST, k, 3, ~BODY), k) for k in CLIENTS]))


def test_a_users_own_method_is_scored_as_the_built_in_one():
    check(ff.fedavg, with_shared_body(descend), local=["kernel", "bias"])
    check(ff.fedavg, [FIRST] * 4, client=ff.Client(personalise=lambda *_: MODEL.init(KEY, X)))


def test_apfl_moves_alpha_by_plain_steps_whatever_the_optimisers_momentum():
    w, own, alpha = FIRST, [FIRST] * 4, np.full(4, 0.25)
    for _ in range(ROUNDS):
        copies = [w] * 4
        for k in CLIENTS:
            traces = np.zeros((2, 6))
            for _ in range(EPOCHS):
                slope = gradient(alpha[k] * own[k] + (1 - alpha[k]) * copies[k], k)
                traces = 0.5 * traces + [alpha[k] * slope, gradient(copies[k], k)]
                alpha[k] = np.clip(alpha[k] - RATE * (own[k] - copies[k]) @ slope, 0, 1)
                own[k], copies[k] = [own[k], copies[k]] - RATE * traces
        w = average(copies)
    assert abs(alpha - 0.25).max() > 0.01
    mixed = [alpha[k] * own[k] + (1 - alpha[k]) * w for k in CLIENTS]
    check(personal.apfl, mixed, alpha=0.25, momentum=0.5)


def test_apfl_with_a_fixed_alpha_of_one_is_training_alone():
    alone = [descend(FIRST, k, ROUNDS * EPOCHS) for k in CLIENTS]
    check(personal.apfl, alone, alpha=1, adaptive=False)


def choices(models):
    return np.array([np.argmin([loss(w, k) for w in models]) for k in CLIENTS])


def ifca_round(models):
    chosen = choices(models)
    trained = [descend(models[chosen[k]], k) for k in CLIENTS]
    members = [np.flatnonzero(chosen == j) for j in range(len(models))]
    return [
        average(trained, own) if len(own) else w for own, w in zip(members, models, strict=True)
    ]


def test_ifca_from_random_models():
    state = ff.init(KEY, build(personal.ifca, clusters=3, random_start=True), DATA)
    first = state.server["server"]["clusters"]["model"]["params"]
    models = list(np.c_[first["body"], first["kernel"], first["bias"]])
    assert len(np.unique(models, axis=0)) > 1
    for _ in range(ROUNDS):
        models = ifca_round(models)
    _, info = check(personal.ifca, np.array(models)[choices(models)], clusters=3, random_start=True)
    assert info.bytes_down[0] == 3 * info.bytes_up[0]


def test_ifca_founds_a_cluster_from_the_worst_served_client_and_finds_the_groups():
    (w,) = ifca_round([FIRST])
    worst, trained = np.argmax([loss(w, k) for k in CLIENTS]), [descend(w, k) for k in CLIENTS]
    models = [average(trained, [k for k in CLIENTS if k != worst]), trained[worst]]
    for _ in range(ROUNDS - 2):
        models = ifca_round(models)
    assert choices(models).tolist() == [1, 1, 0, 0]
    state, info = check(personal.ifca, np.array(models)[choices(models)], clusters=2)
    assert info.allocations[-1].argmax(1).tolist() == [1, 1, 0, 0]
    assert_close(state.variables["params"]["body"], models[0][:4])


def test_clusters_take_any_aggregator_server_and_uplink():
    members, models, traces, owed = (
        ([0, 1, 3], [2]),
        [FIRST] * 2,
        np.zeros((2, 6)),
        np.zeros((4, 6)),
    )
    for _ in range(ROUNDS):
        for j, own in enumerate(members):
            updates = owed[own] + [descend(models[j], k) - models[j] for k in own]
            sent = updates * (np.abs(updates) >= np.sort(np.abs(updates))[:, -3:-2])
            owed[own], traces[j] = updates - sent, 0.5 * traces[j] + np.median(sent, 0)
            models[j] = models[j] + traces[j]
    server = ff.servers.by_cluster([0, 0, 1, 0], ff.aggregators.median(), optax.sgd(1.0, 0.5))
    _, info = check(
        ff.fedavg, [models[j] for j in (0, 0, 1, 0)], server=server, uplink=ff.uplinks.topk(0.5)
    )
    assert_close(info.weights[0], np.array([17, 17, 9, 17]) / 60)


def test_colluding_attackers_forge_an_update_to_the_model_of_their_own_cluster():
    server, attack = ff.servers.by_cluster([0, 1, 2, 3]), ff.attacks.ipm(1, scale=0.0)
    state, info = play(build(ff.fedavg, server=server, attack=attack), DATA, 3)
    bodies = state.server["server"]["own"]["clusters"]["model"]["params"]["body"]
    steps = [0 if k in info.attackers else 3 * EPOCHS for k in CLIENTS]
    assert_close(bodies, np.array([descend(FIRST, k, steps[k])[:4] for k in CLIENTS]))


def test_an_attacker_flips_the_step_from_the_model_of_its_own_cluster():
    still = personal.ifca(
        MODEL, optax.sgd(0.0), clusters=3, random_start=True, attack=ff.attacks.sign_flip(3)
    )
    before = ff.init(KEY, still, DATA)
    after, info = jax.jit(ff.make_round(still))(before, DATA)
    assert info.allocations[info.attackers, 1:].any()
    assert_close(*(state.server["server"]["clusters"]["model"] for state in (after, before)))


@pytest.mark.parametrize(
    ("factory", "options", "message"),
    [
        (
            references.local,
            {"smoothing": 0.5},
            "local shares nothing, so it takes no such smoothing",
        ),
        (personal.ifca, {"client": ff.clients.control_variates()}, "move between clusters"),
        (personal.ifca, {"privacy": ff.aggregators.private(noise=1)}, "void the privacy"),
        (personal.ifca, {"clusters": 5}, "clusters is 5, but there are 4 clients"),
        (ff.fedavg, {"server": ff.servers.by_cluster([0, 1])}, "each of the 4 clients"),
        (ff.fedavgm, {"server": ff.servers.by_cluster([0] * 4)}, "aggregates for itself"),
        (ff.fednova, {"server": ff.servers.by_cluster([0] * 4)}, "aggregates for itself"),
        (personal.apfl, {"client": ff.clients.proximal()}, "takes no other client"),
        (personal.apfl, {"alpha": 1.5}, "alpha"),
    ],
)
def test_an_option_that_could_not_act_is_refused(factory, options, message):
    with pytest.raises(ff.InputError, match=message):
        play(build(factory, **options), DATA)
