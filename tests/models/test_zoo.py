"""A user's module means what Flax says it means."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx
from flax.traverse_util import flatten_dict

import fedfusion_jax as ff
from fedfusion_jax.core.types import Frozen
from tests.models import zoo
from tests.support import KEY, assert_close, blobs

pytestmark = pytest.mark.filterwarnings("error::fedfusion_jax.InputWarning")

DATA = blobs([6], rows=6)  # each step has these, and two rows of padding
X, Y, STEPS = DATA.train.x, DATA.train.y, 3
MASK = np.ones(6, bool)
RATE, DECAY = 0.1, 0.1


def loss_of(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def stepped(params, grads):
    def one(path, value, grad):
        return value if "frozen" in str(path) else value - RATE * (grad + DECAY * value)

    return jax.tree.map_with_path(one, params, grads)


def one_round(model, **options):
    optimizer = optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE))
    algorithm = ff.fedavg(model, optimizer, batch_size=8, local_epochs=STEPS, **options)
    first = ff.init(KEY, algorithm, DATA)

    @jax.jit
    def play(state):
        state, _ = ff.make_round(algorithm)(state, DATA)
        return state, algorithm.model.loss(algorithm.model.predict(state.variables, X), Y).mean()

    last, test_loss = play(first)
    for path, value in flatten_dict(first.variables).items():
        assert ("frozen" in str(path) or path[0] == "constants") == (path in last.anatomy.fixed)
        if path in last.anatomy.fixed:
            np.testing.assert_array_equal(flatten_dict(last.variables)[path], value)
    return first.variables, last.variables, test_loss


@pytest.mark.parametrize("kind", [zoo.Lifted, zoo.Rearranged, zoo.Stateful, zoo.PartlyFrozen])
def test_a_linen_client_equals_a_plain_loop(kind):
    variables, trained, test_loss = one_round(kind())

    def apply(variables, train):
        mutable = ["batch_stats", "counters"] if train else []
        if kind is zoo.PartlyFrozen:
            return kind(train).apply(variables, X, mutable=mutable)
        return kind().apply(variables, X, train, mutable=mutable)

    @jax.jit
    def step(variables):
        def objective(params):
            logits, changed = apply({**variables, "params": params}, True)
            return loss_of(logits), changed

        grads, changed = jax.grad(objective, has_aux=True)(variables["params"])
        after = {**variables, **changed, "params": stepped(variables["params"], grads)}
        return after, loss_of(apply(after, False)[0])

    for _ in range(STEPS):
        variables, expected_loss = step(variables)
    assert_close(trained, variables, 1e-4)
    assert_close(test_loss, expected_loss, 1e-4)
    if kind is zoo.Stateful:
        assert trained.keys() == {"params", "batch_stats", "constants", "counters"}
        assert trained["counters"]["steps"].item() == 2**24 + STEPS


@pytest.mark.parametrize("kind", [zoo.NnxLifted, zoo.NnxStateful])
def test_an_nnx_client_equals_a_plain_loop(kind):
    module = kind(nnx.Rngs(0))
    _, trained, test_loss = one_round(module)

    @nnx.jit
    def step(module):
        grads = nnx.grad(lambda module: loss_of(module(X)))(module)
        nnx.update(module, stepped(nnx.state(module, nnx.Param), grads))
        nnx.pop(module, nnx.Intermediate)

    for _ in range(STEPS):
        step(module)
    states = nnx.state(module, nnx.Param, nnx.BatchStat, ...)
    for name, state in zip(("params", "batch_stats", "state"), states, strict=True):
        if jax.tree.leaves(state):
            assert_close(trained[name], nnx.to_pure_dict(state), 1e-4)
    module.eval()
    assert_close(test_loss, nnx.jit(lambda module: loss_of(module(X)))(module), 1e-4)


def test_each_seed_draws_its_own_nnx_variables():
    model = ff.adapt(zoo.NnxStateful)
    a, b = (model.init(jax.random.key(seed), X)["state"]["frozen_projection"] for seed in (0, 1))
    assert not np.allclose(a, b)


@pytest.mark.parametrize("module", [zoo.Lifted(), zoo.NnxLifted])
def test_frozen_statistics_reach_stacked_layers(module):
    model = ff.adapt(module)
    variables = model.init(KEY, X)
    sent = jax.tree.map(lambda x: x + jax.random.uniform(KEY, x.shape), variables["batch_stats"])
    logits, changed = jax.jit(model.train)(variables, X, MASK, KEY, Frozen(jnp.array(True), sent))
    assert_close(logits, jax.jit(model.predict)({**variables, "batch_stats": sent}, X))
    chex.assert_trees_all_equal_shapes(changed["batch_stats"], sent)


def test_streams_and_scanned_steps_draw_independently():
    model = ff.adapt(zoo.Noisy())
    draws = jax.jit(model.train)(model.init(KEY, X), X, MASK, KEY, None)[0]
    agreement = (draws[:, :, None] == draws[:, None]).mean((0, 3))
    assert_close(agreement, (1 + np.eye(4)) / 2, 0.07)


def test_dropout_draws_what_flax_draws_from_the_key():
    model = ff.adapt(zoo.Dropping())
    variables = model.init(KEY, X)
    expected = zoo.Dropping().apply(variables, X, True, rngs={"dropout": KEY})
    assert_close(model.train(variables, X, MASK, KEY, None)[0], expected)


@pytest.mark.parametrize(
    "module",
    [
        zoo.Attending(),
        zoo.Attending(False),
        nn.Sequential([zoo.Dropping()]),
        nn.remat(zoo.Dropping, static_argnums=2)(),
        nn.jit(zoo.Dropping, static_argnames="train")(),
        nn.vmap(zoo.Dropping, {"params": None}, {"params": False, "dropout": True}, (0, None))(),
        zoo.DroppingIfItCan(),
        zoo.NnxAttending,
    ],
)
def test_noise_is_on_in_training_and_off_in_testing(module):
    model = ff.adapt(module)

    @jax.jit
    def outputs(keys):
        variables = model.init(KEY, X)
        train = jax.vmap(lambda key: model.train(variables, X, MASK, key, None)[0])
        return train(keys), model.predict(variables, X)

    trained, tested = outputs(jax.random.split(KEY, 4000))
    assert not np.allclose(trained[0], trained[1])
    assert_close(tested, trained.mean(0), 0.2)
    assert not any(np.allclose(tested, draw) for draw in trained[:3])


class Ending(nn.Module):
    width: int
    last: object

    @nn.compact
    def __call__(self, x):
        return self.last(nn.Dense(self.width)(x))


@pytest.mark.parametrize(
    ("width", "last"),
    [
        (1, nn.sigmoid),
        (1, lambda z: (1 + jnp.tanh(z[:, 0] / 2)) / 2),
        (1, nn.log_sigmoid),
        (3, nn.softmax),
        (3, nn.log_softmax),
        (3, nn.sigmoid),
    ],
)
def test_probabilities_have_the_loss_of_their_logits(width, last):
    model, plain = ff.adapt(Ending(width, last)), ff.adapt(Ending(width, lambda z: z))
    variables, y = plain.init(KEY, X), Y % max(width, 2)

    def losses(model):
        trained = model.train(variables, X, MASK, KEY, None)[0]
        return model.loss(trained, y), model.loss(model.predict(variables, X), y)

    assert_close(*jax.jit(lambda: (losses(model), losses(plain)))(), 1e-3)


@pytest.mark.parametrize(
    ("last", "options"), [(lambda z: 3 * jnp.tanh(z), {}), (nn.sigmoid, {"logits": False})]
)
def test_other_bounded_outputs_stay_as_they_are(last, options):
    model = ff.adapt(Ending(1, last), **options)
    variables = model.init(KEY, X)
    assert_close(model.predict(variables, X), Ending(1, last).apply(variables, X))


class Pair(nn.Module):
    @nn.compact
    def __call__(self, left, right, train):
        return nn.Dense(3)(left) * nn.Dense(3)(right)


@pytest.mark.parametrize(
    "inputs", [lambda x: (x[:, :1], x[:, 1:]), lambda x: {"right": x[:, 1:], "left": x[:, :1]}]
)
def test_a_batch_is_split_into_several_inputs(inputs):
    model = ff.adapt(Pair(), inputs=inputs)
    variables = model.init(KEY, X)
    assert_close(model.predict(variables, X), Pair().apply(variables, X[:, :1], X[:, 1:], False))


class Odd(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x, train):
        return self.body(self, nn.Dense(3)(x), train)


def carried(module, x, train):
    return x + module.variable("memory", "carry", jnp.zeros, x.shape).value


def keyed(module, x, train):
    module.variable("memory", "key", jax.random.key, 0)
    return x


def ghostly(module, x, train):
    return jnp.concatenate([nn.BatchNorm(not train)(half) for half in jnp.split(x, 2)])


def tracking(module, x, train):
    seen = module.variable("memory", "seen", jnp.zeros, 3)
    if train:
        seen.value = x.mean(0)
    return x


def sowing(module, x, train):
    module.sow("losses", "size", x.sum())
    return x


def begin(model):
    return jax.eval_shape(lambda: ff.init(KEY, ff.fedavg(model, optax.sgd(0.1)), DATA))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Pair(), "needs the argument 'right'"),
        (Odd(carried), "memory/carry changes its shape"),
        (Odd(keyed), "memory/key is not one array of numbers"),
        (Odd(tracking), "In training mode the model couples the examples"),
        (Odd(sowing), "Sow a loss as one value for each example"),
        (Odd(ghostly), "BatchNorm_0: its input splits"),
        (Odd(lambda module, x, train: (x, x) if train else x), "in training it returns a tuple"),
        (Odd(lambda module, x, train: jax.lax.stop_gradient(x)), "nothing would train"),
    ],
)
def test_what_cannot_run_as_in_flax_is_refused_by_name(module, message):
    with pytest.raises(ff.InputError, match=message):
        begin(module)


class Unclear(nn.Module):
    @nn.compact
    def __call__(self, x, learning=False):
        return nn.BatchNorm(not learning)(x)


def in_testing_mode():
    module = nnx.Sequential(zoo.NnxBlock(nnx.Rngs(0)))
    module.eval()
    return module


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Unclear, "If 'learning' is its mode"),
        (in_testing_mode, "keep their statistics"),
        (lambda: ff.adapt(Ending(1, nn.sigmoid), loss=lambda p, y: p[:, 0]), "a probability"),
    ],
)
def test_a_doubtful_module_gets_a_warning(make, message):
    with pytest.warns(ff.InputWarning, match=message):
        model = make()
        model = model if isinstance(model, tuple) else ff.adapt(model)
        jax.eval_shape(lambda: model.predict(model.init(KEY, X), X))
        model.anatomy(X)


def counting(module, x, train):
    steps = module.variable("counters", "steps", lambda: jnp.array(2**24, jnp.int32))
    if train:
        steps.value += 1
    return x


def test_counts_are_averaged_and_rounded():
    data = blobs([8, 8, 20])  # 2, 2 and 5 steps, whose mean by examples is 3.67
    algorithm = ff.fedavg(Odd(counting), optax.sgd(0.1), batch_size=4, local_epochs=1)
    state, info = jax.jit(ff.make_round(algorithm))(ff.init(KEY, algorithm, data), data)
    assert state.variables["counters"]["steps"].item() == 2**24 + 4
    assert info.dropped == 0


@pytest.mark.parametrize(("sizes", "batch_size"), [([4, 4, 4], 1), ([1, 1, 4], 4)])
def test_batch_norm_on_single_examples_gets_a_warning(sizes, batch_size):
    def begin_with(norm):
        algorithm = ff.fedavg(ff.models.MLP(3, norm, (2,)), optax.sgd(0.1), batch_size=batch_size)
        jax.eval_shape(lambda: ff.init(KEY, algorithm, data))

    data = blobs(sizes)
    begin_with("layer")
    with pytest.warns(ff.InputWarning, match="BatchNorm .* one example"):
        begin_with("batch")
