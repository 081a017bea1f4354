"""Sown losses are trained, and a module that couples examples never counts padding."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import fedfusion_jax as ff
from tests.support import KEY, assert_close, blobs, play

pytestmark = pytest.mark.filterwarnings("ignore:Using 'Module.sow")
DATA = blobs([6], rows=6)  # a batch of 8 has two rows of padding
X, Y = DATA.train.x, DATA.train.y


class Quantiser(nn.Module):
    """As in a VQ-VAE, only a sown loss has a gradient for `codebook`."""

    collection: str = "losses"

    @nn.compact
    def __call__(self, x):
        codebook = self.param("codebook", nn.initializers.ones, (1, 4))
        gain = jax.lax.stop_gradient(self.param("gain", nn.initializers.ones, ()))
        self.sow(self.collection, "commitment_loss", jnp.square(x - codebook))
        self.sow(self.collection, "size", jnp.square(codebook).sum())
        return nn.Dense(3)(gain * x + jax.lax.stop_gradient(codebook))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x = nn.Dense(4)(x)
        self.sow("losses", "activity", jnp.square(x).sum(1))
        return x, None


class Stack(nn.Module):
    collections: tuple[str, ...] = ("params", "losses")

    @nn.compact
    def __call__(self, x):
        axes = dict.fromkeys(self.collections, 0)
        x, _ = nn.scan(Block, variable_axes=axes, split_rngs={"params": True}, length=8)()(x, None)
        return nn.Dense(3)(x)


class AuxiliaryLoss(nnx.Variable):
    pass


class NnxSowing(nnx.Module):
    def __init__(self, variable_type):
        self.output, self.variable_type = nnx.Linear(4, 3, rngs=nnx.Rngs(0)), variable_type

    def __call__(self, x):
        self.sow(self.variable_type, "logit_loss", jnp.square(self.output(x)).sum(1))
        return self.output(x)


class Centring(nn.Module):
    in_inference: bool = False

    @nn.compact
    def __call__(self, x, train, batch_mask):
        if train or self.in_inference:
            x -= x.mean(0, keepdims=True, where=batch_mask[:, None])
        return nn.Dense(3)(x)


class BatchAttention(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.softmax(x @ x.T) @ x if train else x)


def compute_cross_entropy(logits):
    return optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()


def assert_step_minimises(module, compute_objective):
    """Compare one padded step with a plain gradient step on `compute_objective(params)`."""
    algorithm = ff.fedavg(module, optax.sgd(0.1), batch_size=8, local_epochs=1)
    params = ff.init(KEY, algorithm, DATA).variables["params"]
    loss, grads = jax.jit(jax.value_and_grad(compute_objective))(params)
    state, info = play(algorithm, DATA)
    assert_close(state.variables["params"], jax.tree.map(lambda w, g: w - 0.1 * g, params, grads))
    assert_close(info.train_loss, loss)


def test_a_linen_modules_sown_losses_train_parameters_that_its_outputs_do_not():
    def compute_objective(params):
        codebook = params["codebook"]
        penalty = jnp.square(X - codebook).sum(1).mean() + jnp.square(codebook).sum()
        return compute_cross_entropy(Quantiser().apply({"params": params}, X)) + penalty

    assert_step_minimises(Quantiser(), compute_objective)


def test_losses_sown_by_as_many_scanned_layers_as_the_batch_has_rows_are_summed():
    def compute_objective(params):
        logits, sown = Stack().apply({"params": params}, X, mutable="losses")
        return compute_cross_entropy(logits) + jax.tree.leaves(sown)[0].sum(0).mean()

    assert_step_minimises(Stack(), compute_objective)


@pytest.mark.parametrize("variable_type", [AuxiliaryLoss, "losses"])
def test_an_nnx_modules_sown_losses_are_trained(variable_type):
    def compute_objective(params):
        logits = X @ params["output"]["kernel"] + params["output"]["bias"][None]
        return compute_cross_entropy(logits) + jnp.square(logits).sum(1).mean()

    module = NnxSowing(variable_type)
    module(X)  # what this call sows must not be added
    assert_step_minimises(module, compute_objective)


def test_a_module_with_a_batch_mask_trains_as_on_an_unpadded_batch():
    def compute_objective(params):
        logits = nn.Dense(3).apply({"params": params["Dense_0"]}, X - X.mean(0)[None])
        return compute_cross_entropy(logits)

    assert_step_minimises(Centring(), compute_objective)


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Quantiser("intermediates"), "sows intermediates/commitment_loss, which would not be"),
        (Stack(("params",)), "sows losses/ScanBlock_0/activity, which would not be"),
        (NnxSowing(nnx.Intermediate), "sows Intermediate/logit_loss, which would not be"),
        (BatchAttention(), "In training mode the model couples .* `batch_mask`"),
        (ff.lora(nn.Sequential([nn.Dense(4), BatchAttention()]), 2), "In training mode"),
        (Centring(in_inference=True), "In inference mode the model couples"),
    ],
)
def test_a_module_that_would_train_wrongly_is_rejected(module, message):
    with pytest.raises(ff.InputError, match=message):
        jax.eval_shape(lambda: ff.init(KEY, ff.fedavg(module, optax.sgd(0.1)), DATA))
