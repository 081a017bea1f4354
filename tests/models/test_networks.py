import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax import models
from tests.support import KEY, assert_close, federation, play

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("module", "shape", "count"),
    [
        (models.LeNet(10, "none"), (28, 28, 1), 44_426),  # NIID-Bench
        (models.Linear(10), (28, 28, 1), 7850),
        (models.MLP(10), (784,), 785 * 128 + 129 * 128 + 129 * 10 + 4 * 128),
        (models.CNN(10), (28, 28, 1), 26 * 16 + 401 * 32 + 2 * 48 + 1569 * 60 + 61 * 10),
        # torchvision's counts for 1,000 classes, less 40 taps where its stem is 7×7.
        (models.ResNet18(1000), (32, 32, 3), 11_689_512 - 40 * 3 * 64),
        (models.DenseNet121(1000), (32, 32, 3), 7_978_856 - 40 * 3 * 64 - 128),  # and its norm
        (models.MobileNetV2(1000), (32, 32, 3), 3_504_872),
    ],
)
def test_parameter_counts_are_the_published_ones(module, shape, count):
    variables = jax.eval_shape(ff.adapt(module).init, KEY, jnp.zeros((1, *shape)))
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


@pytest.mark.parametrize(
    ("module", "channels"),
    [
        (models.CNN(3), 1),
        (models.CNN(3, "group"), 1),
        (models.LeNet(3, "layer"), 3),
        (models.CNN4(3), 2),
    ],
)
def test_tuned_networks_equal_stock_flax_on_the_real_rows(module, channels):
    x, mask = RNG.normal(size=(5, 20, 22, channels)).astype("f"), np.arange(5) < 4
    model = ff.adapt(module, tuned=True)
    variables = model.init(KEY, x)

    def ours(params):
        logits, stats = model.train({**variables, "params": params}, x, mask, KEY, None)
        return jnp.sin(logits[:4]).sum(), stats["batch_stats"]

    def stock(params):
        logits, new = module.apply({**variables, "params": params}, x[:4], True, mutable=True)
        return jnp.sin(logits).sum(), new["batch_stats"]

    results = [
        jax.jit(jax.value_and_grad(f, has_aux=True))(variables["params"]) for f in (ours, stock)
    ]
    assert_close(*results, 1e-3)


@pytest.mark.parametrize(
    "module", [models.LeNet(2, "group"), models.CNN4(2), models.BiLSTM(2, 9, width=4)]
)
def test_a_fusion_round_is_finite(module):
    text = isinstance(module, models.BiLSTM)
    x = RNG.integers(0, 9, (8, 5)) if text else RNG.normal(size=(8, 20, 20, 1))
    data = ff.federate(ff.from_arrays(x, np.arange(8) % 2, x, np.arange(8) % 2), "iid", 2)
    state, info = play(ff.fedfusion(module, optax.sgd(0.01), batch_size=4, max_steps=25), data)
    chex.assert_tree_all_finite((state.variables, info))
    assert info.dropped == 0


def test_the_lstm_ignores_padding_and_reads_order():
    module, tokens = models.BiLSTM(2, 9, width=4), jnp.array([[3, 1, 4, 0, 0], [4, 1, 3, 0, 0]])
    variables = jax.jit(module.init)(KEY, tokens)
    logits = jax.jit(module.apply)(variables, tokens)
    assert_close(logits, jax.jit(module.apply)(variables, tokens[:, :3]))
    assert not np.allclose(*logits)


def test_the_transformer_sees_only_earlier_real_tokens():
    model = ff.adapt(models.Transformer(9, width=8, depth=1))
    tokens = jnp.array([[3, 1, 4, 1, 5], [3, 1, 4, 8, 0], [0, 3, 0, 1, 4], [1, 3, 4, 1, 5]])
    logits = jax.jit(lambda: model.predict(model.init(KEY, tokens), tokens))()
    assert logits.shape == (4, 5, 9) and np.isfinite(logits).all()
    assert_close(logits[1, :3], logits[0, :3])
    assert_close(logits[2, np.array([1, 3, 4])], logits[0, :3])
    assert not np.allclose(logits[1, 3], logits[0, 3])
    assert not np.allclose(logits[3, 4], logits[0, 4])
    assert len(model.anatomy(tokens).norm_layers) == 3


def test_bfloat16_stays_near_float32_and_keeps_float32_weights():
    data = federation(RNG.normal(size=(16, 8, 8, 1)), np.arange(16) % 2, [10, 6])
    low, full = (
        play(ff.fedavg(ff.adapt(models.CNN(2), dtype=dtype), optax.sgd(0.01)), data)[0].variables
        for dtype in (jnp.bfloat16, None)
    )
    chex.assert_trees_all_equal_dtypes(low, full)
    assert_close(low, full, 1e-2)
    assert not np.array_equal(low["params"]["output"]["kernel"], full["params"]["output"]["kernel"])


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        (models.LeNet(2), (8, 8, 1), "at least 16×16"),
        (models.ResNet18(2), (64,), "needs images"),
        (models.BiLSTM(2, 9), (8,), "token ids"),
        (models.Linear(2, "layer"), (8,), "no layer norm"),
        (models.MLP(2, "bach"), (8,), "Unknown norm"),
    ],
)
def test_a_model_that_does_not_suit_the_data_says_so(module, shape, message):
    with pytest.raises(ff.InputError, match=message):
        ff.adapt(module).init(KEY, jnp.zeros((1, *shape)))
