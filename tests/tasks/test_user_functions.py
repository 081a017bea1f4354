"""A user's loss, hook or metric gets the exact targets, and never counts padding."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import fedfusion_jax as ff
from fedfusion_jax.core.coupling import find_coupling
from fedfusion_jax.errors import resuming
from tests.support import KEY, assert_close, play

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 3)).astype("f")
Y = np.c_[365 * RNG.exponential(np.exp(-X[:, 0])), RNG.random(60) < 0.7].astype("f")
CLIENT_ROWS, TEST_ROWS = (slice(0, 5), slice(5, 44)), (slice(44, 50), slice(50, 60))
DATASET = ff.from_arrays(
    *(X[:44], Y[:44], X[44:], Y[44:]),
    client=np.repeat([0, 1], [5, 39]),
    client_test=np.repeat([0, 1], [6, 10]),
    task="regression",
)
DATA = ff.federate(DATASET, "natural")
FULL_BATCH = {"local_epochs": 1, "batch_size": 48}
LINEAR, SGD = ff.models.Linear(2), optax.sgd(0.1)


def is_stored(y):
    return (y[:, None] == Y[None]).all(2).any(1)


def predict_linear(variables, x):
    layer = jax.device_get(variables["params"]["output"])
    return x @ layer["kernel"] + layer["bias"][None]


def trace_simulation(algorithm):
    jax.eval_shape(lambda: ff.simulate(algorithm, ff.init(KEY, algorithm, DATA), DATA, 1))


def test_a_loss_gets_the_exact_targets_in_training_and_evaluation():
    model = ff.adapt(LINEAR, loss=lambda outputs, y: is_stored(y) + 0 * outputs[:, 0])
    algorithm = ff.fedavg(model, SGD, **FULL_BATCH)
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, DATA), DATA, 1)
    assert_close((history.train_loss[0], history.test_loss[0]), (1, 1), 1e-6)


def test_a_fold_that_ignores_the_mask_sums_each_exact_target_once():
    def report(params, local):
        def add_batch(total, batch):
            return total + jnp.array([is_stored(batch.y).sum(), batch.y[:, 0].sum()])

        stored_count, total_time = local.fold(add_batch, jnp.zeros(2))
        return {"stored_count": stored_count, "total_time": total_time}

    _, info = play(ff.fedavg(LINEAR, SGD, client=ff.ClientRule(report=report)), DATA)
    assert_close((info.stored_count, info.total_time), (44 / 2, Y[:44, 0].sum() / 2))


def test_a_hook_compares_outputs_and_targets_in_their_units_at_the_usual_rate():
    def compute_event_loss(outputs, params, local):
        return (local.batch.y[:, 1] == 1) * jnp.square(outputs - local.batch.y).mean(1)

    client = ff.ClientRule(loss=compute_event_loss)
    algorithm = ff.fedavg(LINEAR, SGD, client=client, **FULL_BATCH)
    initial, y = ff.init(KEY, algorithm, DATA).variables, Y[:44]
    errors = (predict_linear(initial, X[:44]) - (y - y.mean(0)) / y.std(0)) * y[:, 1:]
    expected_kernel = initial["params"]["output"]["kernel"] - 0.1 * X[:44].T @ errors / 44
    assert_close(play(algorithm, DATA)[0].variables["params"]["output"]["kernel"], expected_kernel)


def compute_cox_loss(outputs, y, mask):
    at_risk = (y[None, :, 0] >= y[:, None, 0]) & mask[None]
    log_hazards = jnp.where(at_risk, outputs[None, :, 0], -1e9)
    return y[:, 1] * (jax.nn.logsumexp(log_hazards, 1) - outputs[:, 0])


def sum_cox_losses(variables, rows):
    """Return the negative log partial likelihood of `rows`, by a plain loop."""
    risks, (times, events) = predict_linear(variables, X[rows])[:, 0], Y[rows].T
    return sum(logsumexp(risks[times >= times[i]]) - risks[i] for i in np.flatnonzero(events))


@pytest.mark.parametrize("make_algorithm", [ff.fedavg, ff.apfl])
def test_a_loss_with_a_mask_trains_as_on_unpadded_batches(make_algorithm):
    algorithm = make_algorithm(ff.adapt(LINEAR, loss=compute_cox_loss), SGD, **FULL_BATCH)
    initial = ff.init(KEY, algorithm, DATA).variables
    expected = sum(sum_cox_losses(initial, rows) for rows in CLIENT_ROWS) / 44
    assert_close(play(algorithm, DATA)[1].train_loss, expected)


def test_a_function_with_a_mask_is_evaluated_on_each_clients_examples_alone():
    def compute_range(outputs, y, mask):
        return y[:, 0].max(where=mask, initial=0) - y[:, 0].min(where=mask, initial=1e9)

    model = ff.adapt(LINEAR, loss=compute_cox_loss)
    algorithm = ff.fedavg(model, SGD, metrics={"range": compute_range})
    state = ff.init(KEY, algorithm, DATA)
    overall, by_client = (f(algorithm, state, DATA) for f in (ff.evaluate, ff.evaluate_clients))
    groups = [slice(44, 60), *TEST_ROWS]
    expected_losses = [sum_cox_losses(state.variables, rows) / len(Y[rows]) for rows in groups]
    assert_close([overall.test_loss, *by_client["loss"]], expected_losses)
    assert_close([overall.test_range, *by_client["range"]], [np.ptp(Y[r, 0]) for r in groups])


COUPLED_LOSSES = {
    "pairwise": lambda outputs, y: compute_cox_loss(outputs, y, jnp.ones(len(y), bool)),
    "centred": lambda outputs, y: jnp.square(outputs - outputs.mean(0)[None]).sum(1),
    "weighted": lambda outputs, y: outputs[:, 0] * y[:, 1] / y[:, 1].sum(),
    "cumulative": lambda outputs, y: jax.lax.cumlogsumexp(outputs[:, 0]),
    "ranked": lambda outputs, y: outputs[:, 0] * jnp.argsort(y[:, 0]),
    "rolled": lambda outputs, y: (outputs - jnp.roll(outputs, 1, 0)).sum(1),
    "reversed": lambda outputs, y: (outputs - outputs[::-1]).sum(1),
    "indexed": lambda outputs, y: outputs[(np.arange(len(y)) + 1) % len(y), :].sum(1),
    "scanned": lambda outputs, y: jax.lax.scan(lambda c, x: (c + x, c), 0.0, outputs[:, 0])[1],
    "scaled": lambda outputs, y: outputs[:, 0] / len(y),
    "jitted": jax.jit(lambda outputs, y: jax.nn.log_softmax(outputs[:, 0])),
}
INDEPENDENT_LOSSES = {
    "huber": lambda outputs, y: optax.huber_loss(outputs, y).mean(1),
    "selected": lambda outputs, y: outputs[jnp.arange(len(y)), y[:, 1].astype(int)],
    "mapped": lambda outputs, y: jax.lax.map(jnp.sum, outputs) + jax.vmap(jnp.dot)(outputs, y),
    "sorted": lambda outputs, y: jnp.sort(outputs, 1).cumsum(1)[:, -1],
    "flattened": lambda outputs, y: jnp.abs(outputs.ravel() - y.ravel()).reshape(-1, 2).sum(1),
    "padded": lambda outputs, y: sum(
        jnp.pad(outputs, [(0, 0), (1, 1)], mode).sum(1)
        for mode in ("minimum", "mean", "edge", "reflect", "wrap", "linear_ramp")
    ),
    "wide": lambda outputs, y: (outputs @ jnp.ones((2, 8 * 127))).sum(1),
}


@pytest.mark.parametrize("name", COUPLED_LOSSES)
def test_a_coupled_loss_without_a_mask_is_rejected(name):
    algorithm = ff.fedavg(ff.adapt(LINEAR, loss=COUPLED_LOSSES[name]), SGD)
    with pytest.raises(ff.InputError, match=r"The loss couples .*test_user_functions.*`mask`"):
        jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))


@pytest.mark.parametrize("name", INDEPENDENT_LOSSES)
def test_a_loss_on_each_example_alone_is_not_coupled(name):
    assert find_coupling(INDEPENDENT_LOSSES[name], Y, Y) is None


def test_a_run_that_began_with_a_coupled_loss_resumes_with_a_warning():
    algorithm = ff.fedavg(ff.adapt(LINEAR, loss=COUPLED_LOSSES["centred"]), SGD)
    with resuming(), pytest.warns(ff.InputWarning, match="The loss couples"):
        trace_simulation(algorithm)


def test_a_coupled_metric_without_a_mask_is_rejected():
    with pytest.raises(ff.InputError, match="The metric spread couples"):
        trace_simulation(ff.fedavg(LINEAR, SGD, metrics={"spread": COUPLED_LOSSES["centred"]}))


def create_hooks(get_mask):
    def compute_loss(outputs, params, local):
        features = local.batch_features(params)
        centre = features.mean(0, keepdims=True, where=get_mask(local))
        return local.loss(outputs) + jnp.square(features - centre).sum(1)

    def scale_gradient(grads, params, local):
        return optax.tree.scale(local.batch.y.mean(where=get_mask(local)), grads)

    return {"loss": compute_loss, "gradient": scale_gradient}


@pytest.mark.parametrize("name", ["loss", "gradient"])
def test_a_coupled_hook_is_rejected_unless_it_reads_the_mask(name):
    def create_algorithm(get_mask):
        return ff.fedavg(LINEAR, SGD, client=ff.ClientRule(**{name: create_hooks(get_mask)[name]}))

    trace_simulation(create_algorithm(lambda local: local.batch.mask[:, None]))
    with pytest.raises(ff.InputError, match=f"{name} hook couples .* local.batch.mask"):
        trace_simulation(create_algorithm(lambda local: None))
