"""From a data set of each task to a trained model."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

import fedfusion_jax as ff
from fedfusion_jax.settings import building
from fedfusion_jax.settings.config import Config
from fedfusion_jax.settings.registry import ALGORITHMS
from tests.support import KEY, assert_close, play

RNG = np.random.default_rng(0)
X, SITE = RNG.normal(size=(60, 3)).astype("f"), np.repeat(["a", "b", "c"], [10, 20, 30])
Y = (X @ [2, -1, 0.5] + 3 + RNG.normal(size=60)).astype("f")
TOKENS = RNG.integers(1, 5, (60, 6)) * (np.arange(6) < RNG.integers(2, 7, (60, 1)))
SGD = optax.sgd(0.3)


class Smallest(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        x = nn.one_hot(x, 5) if x.dtype == jnp.int32 else x
        return nn.Dense(self.width)(nn.LayerNorm()(x))


def dataset(task, **options):
    x, y = {"regression": (X, Y), "multilabel": (X, X[:, :2] > 0), "next-token": (TOKENS, None)}[
        task
    ]
    return ff.from_arrays(x, y, client=SITE, task=task, **options)


def test_a_linear_regression_reaches_the_least_squares_answer_in_the_targets_units():
    rows = ff.from_arrays(X, 5000 + 800 * Y, client=SITE, task="regression")
    data = ff.federate(rows, "natural")
    exact = {"exact": lambda outputs, y: jnp.isin(y, rows.y_test)}
    algorithm = ff.fedavg(ff.models.Linear(1), SGD, local_epochs=1, batch_size=32, metrics=exact)
    state, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 80)
    inputs = np.c_[rows.x, np.ones(len(rows.x))]
    answer, (squares,), *_ = np.linalg.lstsq(inputs, rows.y.astype(float))
    predicted = rows.x_test @ answer[:3] + answer[3]
    outputs = np.asarray(algorithm.model.predict(state.variables, rows.x_test))
    assert_close(data.target.in_units(outputs)[:, 0], predicted, 1e-4)
    error = np.mean((predicted - rows.y_test) ** 2)
    found = history.test_rmse, history.test_loss, history.train_loss, history.test_exact
    assert_close([x[-1] for x in found], [error**0.5, error, squares / len(inputs), 1], 1e-4)


def test_defaults_beat_the_mean_on_a_heavy_tail():
    x = RNG.normal(size=(600, 4))
    cost = np.exp(7 + x @ [0.6, 0.4, -0.3, 0] + RNG.normal(0, 0.05, 600))
    config, rows = Config(task="regression"), ff.from_arrays(x, cost, task="regression")
    algorithm = building.algorithm_for(config, "fedavg", building.build_model(config, rows))
    data = ff.federate(rows, "iid", 4)
    assert ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 20)[1].test_r2[-1] > 0.5


def test_each_token_counts_alike_in_a_step_and_padding_not_at_all():
    def predict(variables, x):
        return jnp.broadcast_to(variables["params"]["b"], (*x.shape, 5))

    unigram = ff.adapt(ff.models.Linear(5))._replace(
        init=lambda key, x: {"params": {"b": jnp.zeros(5)}, "batch_stats": {}},
        train=lambda variables, x, *_: (predict(variables, x), {}),
        predict=predict,
        anatomy=lambda x: ff.core.types.Anatomy(),
    )
    data = ff.federate(dataset("next-token"), "natural")
    state, _ = play(ff.centralized(unigram, optax.sgd(1), local_epochs=1, batch_size=64), data)
    tokens = np.asarray(data.train.y)[np.asarray(data.train.y) > 0]
    assert_close(state.variables["params"]["b"], np.bincount(tokens) / len(tokens) - 1 / 5)


@pytest.mark.parametrize("task", ["multilabel", "regression", "next-token"])
def test_every_algorithm_takes_every_task_or_says_why_not(task):
    source, config, refused = dataset(task), Config(task=task), set()
    data = ff.federate(source, "natural").replace(fitted=False)  # or privacy would refuse it
    model = ff.adapt(Smallest(source.classes))
    model = model._replace(
        train=jax.jit(model.train), predict=jax.jit(model.predict)
    )  # traced once
    adapted = ff.lora(nn.Sequential([Smallest(4), nn.Dense(source.classes)]), 2)
    for name in ALGORITHMS:
        spec = name + ":concurrency=3" * (name in ("fedbuff", "fedasync"))
        spec += ":byzantine=0" * (name == "krum")  # 3 clients are too few for its default
        own = adapted if name.endswith("-lora") else model
        algorithm = building.algorithm_for(config, spec, own)
        try:
            state = jax.eval_shape(lambda a=algorithm: ff.init(KEY, a, data))
            jax.eval_shape(ff.make_round(algorithm), state, data)
        except ff.InputError as error:
            assert f"the task is {task}" in str(error)
            refused.add(name)
    assert refused == {"fedfusion-plus", "oracle"}


@pytest.mark.parametrize(
    ("task", "module", "message"),
    [
        ("regression", ff.models.Linear(2), "2 outputs, but the data has 1 targets"),
        ("multilabel", ff.models.Linear(3), "3 outputs, but the data has 2 targets"),
        ("next-token", ff.models.Linear(5), "logits at each of a sequence's 5 places"),
        ("next-token", ff.models.Transformer(4), "4 outputs, but the data has 5 token ids"),
    ],
)
def test_a_model_that_does_not_fit_the_task_is_refused(task, module, message):
    data = ff.federate(dataset(task), "natural")
    with pytest.raises(ff.InputError, match=message):
        jax.eval_shape(lambda: ff.init(KEY, ff.fedavg(module, SGD), data))


@pytest.mark.parametrize("partition", ["natural", "natural:1,2", "iid", "quantity:5", "noise:0.1"])
def test_a_held_out_sites_examples_are_marked_and_go_to_no_client_that_trains(partition):
    source = dataset("regression", holdout_clients=["b"])
    data = ff.federate(source, partition, None if "natural" in partition else 4)
    assert sorted(data.test.y[data.unseen]) == sorted(Y[SITE == "b"])
    sizes = np.append(data.train.size, 0)[data.test.owners]
    assert (sizes > 0).tolist() == (~data.unseen).tolist()
    assert data.label_counts[:, 0].tolist() == data.train.size.tolist()


def test_partitions_stack_for_vmap_without_copying_the_features():
    source = dataset("regression")
    each = [ff.federate(source, "quantity:1", 3, seed=seed) for seed in range(2)]
    data, axes = ff.FederatedData.stack(each)
    assert data.train.x is each[0].train.x
    assert data.test.x is each[1].test.x

    def first_clients_sum(data):
        return data.train.y.sum(where=data.train.owners == 0)

    sums = jax.jit(jax.vmap(first_clients_sum, (axes,)))(data)
    assert_close(sums, np.array([d.train.y[d.train.index[: d.train.size[0]]].sum() for d in each]))
    with pytest.raises(ff.InputError, match="equally many clients"):
        ff.FederatedData.stack([each[0], ff.federate(source, "iid", 2)])


def test_a_metric_is_named_after_its_function_and_may_not_hide_another(tmp_path):
    (file := tmp_path / "own.py").write_text("bias = rmse = lambda out, y: out - y\nthree = 3\n")

    def build(spec):
        return building.build_metrics(Config(task="regression", metric=(spec,)))

    assert build(f"{file}:bias")["bias"].measure(5, 3) == 2
    refused = {f"{file}:rmse": "already", f"{file}:three": "a function", "mae": "always scored"}
    for spec, message in refused.items():
        with pytest.raises(ff.InputError, match=message):
            build(spec)


def test_more_steps_than_can_be_counted_are_refused():
    data = ff.federate(dataset("regression"), "natural")
    algorithm = ff.fedavg(ff.models.Linear(1), SGD, local_epochs=10**9, batch_size=4)
    with pytest.raises(ff.InputError, match="too many steps to count"):
        play(algorithm, data)


@pytest.mark.parametrize(
    "module", [ff.models.Transformer(9, width=8), ff.models.BiLSTM(2, 9, width=4)]
)
def test_padding_at_either_end_is_masked(module):
    rows = jnp.array([[3, 4, 5, 0, 0], [0, 0, 3, 4, 5], [0, 0, 8, 8, 8]])
    right, left, other = jax.jit(lambda: module.init_with_output(KEY, rows)[0])()
    if right.ndim == 2:
        assert_close(left[:2], other[:2])  # padding sees nothing of what follows
        right, left = right[:3], left[2:]
    assert_close(right, left)


def test_a_loss_of_ones_own_is_given_the_targets_as_they_are():
    counts = np.tile([0.0, 10, 20, 50], 10)
    dataset = ff.from_arrays(
        np.zeros((40, 1)), counts, np.zeros((4, 1)), counts[:4], task="regression"
    )
    poisson = ff.adapt(ff.models.Linear(1), loss=lambda rate, y: jnp.exp(rate) - rate * y)
    algorithm, data = (
        ff.fedavg(poisson, optax.sgd(0.03), local_epochs=50),
        ff.federate(dataset, "iid", 1),
    )
    state, history = ff.simulate(algorithm, ff.init(jax.random.key(0), algorithm, data), data, 1)
    assert np.exp(state.variables["params"]["output"]["bias"][0]) == pytest.approx(20, rel=1e-3)
    assert history.test_loss[0] == pytest.approx(20 - 20 * np.log(20), rel=1e-3)
