"""Users' modules, written in several styles, against stock Flax on unpadded batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx

import fedfusion_jax as ff
from fedfusion_jax.core.types import Frozen
from tests.support import KEY, Tiny, assert_close, blobs, play

X = np.random.default_rng(0).normal(size=(6, 4)).astype("f")
MASK = np.arange(6) < 4


class Doubled(nn.BatchNorm):
    def __call__(self, x, **options):
        return 2 * super().__call__(x, **options)


class Unusual(nn.Module):
    """Folds an axis into the batch, subclasses BatchNorm, and has misleading names."""

    @nn.compact
    def __call__(self, x, deterministic):
        x = nn.Dense(6, name="BatchNorm_0")(x).reshape(-1, 3)
        x = Doubled(use_bias=False, name="dense")(x, use_running_average=deterministic)
        return nn.Dense(3)(nn.LayerNorm(name="conv")(x.reshape(-1, 6)))


class Flagless(nn.Module):
    train: bool = False

    def setup(self):
        self.first, self.last = nn.Dense(5), nn.Dense(3)
        self.norm = nn.BatchNorm(use_running_average=not self.train)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)))


class DoubledNnx(nnx.BatchNorm):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Net(nnx.Module):
    def __init__(self, rngs, dropout=0.0):
        self.layers = nnx.List(
            [nnx.Linear(4, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs), DoubledNnx(5, rngs=rngs)]
        )
        self.dropout, self.last = nnx.Dropout(dropout, rngs=rngs), nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        for layer in self.layers:
            x = jnp.tanh(layer(x))
        return self.last(self.dropout(x))


def train_gradient(model, variables, frozen=None):
    def loss(params):
        logits, stats = model.train({**variables, "params": params}, X, MASK, KEY, frozen)
        return jnp.sin(logits[:4]).sum(), stats["batch_stats"]

    return jax.jit(jax.grad(loss, has_aux=True))(variables["params"])


@pytest.mark.parametrize(
    ("module", "training", "flags"),
    [(Unusual(), Unusual(), {"deterministic": False}), (Flagless(), Flagless(train=True), {})],
)
def test_linen_modules_ignore_padding(module, training, flags):
    model = ff.adapt(module)
    variables = model.init(KEY, X)

    def loss(params):
        logits, new = training.apply({**variables, "params": params}, X[:4], **flags, mutable=True)
        return jnp.sin(logits).sum(), new["batch_stats"]

    expected = jax.jit(jax.grad(loss, has_aux=True))(variables["params"])
    assert_close(train_gradient(model, variables), expected, 1e-4)


def test_nnx_modules_ignore_padding_and_are_left_unchanged():
    module = Net(nnx.Rngs(0))
    model = ff.adapt(module)
    grads, stats = train_gradient(model, model.init(KEY, X))
    assert type(module.layers[1]) is nnx.BatchNorm and not module.layers[1].mean[...].any()
    expected = nnx.jit(nnx.grad(lambda net: jnp.sin(net(X[:4])).sum()))(module)
    assert_close(jax.tree.leaves(grads), jax.tree.leaves(expected), 1e-4)
    assert_close(jax.tree.leaves(stats), jax.tree.leaves(nnx.state(module, nnx.BatchStat)))


def test_normalisation_layers_are_found_by_type():
    conv, dense = ff.adapt(Unusual()).anatomy(X).norm_layers
    assert conv.paths == (("params", "conv", "bias"), ("params", "conv", "scale"))
    assert [path[-1] for path in dense.paths] == ["mean", "var", "scale"]
    assert [layer.name for layer in ff.adapt(Net).anatomy(X).norm_layers] == [
        "layers/1",
        "layers/2",
    ]


@pytest.mark.parametrize("module", [Tiny(0.0), Net])
def test_frozen_layers_normalise_as_in_testing_and_still_measure(module):
    model = ff.adapt(module)
    variables = model.init(KEY, X)
    fixed = jax.tree.map(lambda x: x + 0.5, variables["batch_stats"])
    grads, measured = train_gradient(model, variables, Frozen(jnp.array(True), fixed))

    def loss(params):
        return jnp.sin(model.predict({"params": params, "batch_stats": fixed}, X[:4])).sum()

    assert_close(grads, jax.jit(jax.grad(loss))(variables["params"]))
    live = train_gradient(model, variables)
    assert_close(jax.tree.leaves(measured)[:2], jax.tree.leaves(live[1])[:2])
    assert_close(train_gradient(model, variables, Frozen(jnp.array(False), fixed)), live)


@pytest.mark.parametrize("module", [Tiny(0.5), lambda rngs: Net(rngs, 0.5)])
def test_dropout_follows_the_key_in_training_and_is_off_in_testing(module):
    model = ff.adapt(module)
    variables, train = model.init(KEY, X), jax.jit(model.train)
    a, b, c = (train(variables, X, MASK, jax.random.key(seed), None)[0] for seed in (1, 1, 2))
    assert np.array_equal(a, b) and not np.allclose(a, c)
    assert_close(*model.predict(variables, X[[0, 0]]))


def test_an_nnx_model_learns_with_its_own_loss_under_vmapped_clients():
    def brier(logits, y):
        return jnp.square(jax.nn.softmax(logits) - jax.nn.one_hot(y, 3)).sum(1)

    model, data = ff.adapt(lambda rngs: Net(rngs, 0.1), loss=brier), blobs([30, 18])
    algorithm = ff.fedavg(model, optax.sgd(0.2, 0.9), batch_size=8, norm_stats="pooled")
    state, _ = play(algorithm, data, rounds=40, placement=ff.Placement(chunk=2))
    metrics = jax.jit(ff.evaluate, static_argnums=0)(algorithm, state, data)
    assert metrics.test_accuracy > 0.85
    assert_close(
        metrics.test_loss, brier(model.predict(state.variables, data.test.x), data.test.y).mean()
    )
