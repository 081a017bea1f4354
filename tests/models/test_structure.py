"""Output layers without a bias, and embeddings, as the stages see them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, traverse_util

import fedfusion_jax as ff
from fedfusion_jax.core.representation import representation
from fedfusion_jax.engine import states
from tests.support import KEY, assert_close

TOKENS = np.random.default_rng(0).integers(1, 12, (60, 6)).astype(np.int32)
DATA = ff.federate(ff.from_arrays(TOKENS, TOKENS[:, 0] % 3), "iid", clients=3)


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, tokens, return_features=False):
        def create_table(name, *shape):
            return self.param(name, nn.initializers.normal(), shape)

        x = nn.Embed(12, 4, name="words")(tokens) + create_table("positions", 1, 6, 4)
        x += jnp.take(create_table("shapes", 12, 4), tokens, axis=0)
        matrix = create_table("mixing", 4, 4)
        x = x.mean(1) @ (matrix / jnp.linalg.norm(matrix))
        x = jnp.tanh(nn.Dense(3, name="hidden")(x))  # as wide as the output, and with a bias
        return x if return_features else nn.Dense(3, use_bias=False, name="head")(x)


def test_only_hidden_matrices_are_orthogonalised():
    algorithm = ff.fedfusion_auto(Tagger(), optax.sgd(0.1))
    state = jax.eval_shape(lambda: ff.init(KEY, algorithm, DATA))
    assert state.anatomy.output_layer == (("params", "head", "kernel"),)
    norms = traverse_util.flatten_dict(state.server["server"]["optimizer"]["norms"])
    assert set(norms) == {("mixing",), ("hidden", "kernel")}


def test_the_features_of_an_output_layer_without_a_bias_are_its_inputs():
    variables, layer = Tagger().init(KEY, TOKENS), (("params", "head", "kernel"),)
    features, _ = representation(lambda v: (Tagger().apply(v, TOKENS), ()), variables, layer)
    assert_close(features, Tagger().apply(variables, TOKENS, return_features=True))


def test_fedper_keeps_an_output_layer_without_a_bias_on_the_clients():
    state = jax.eval_shape(lambda: ff.init(KEY, ff.fedper(Tagger(), optax.sgd(0.1)), DATA))
    assert state.anatomy.local == (("params", "head", "kernel"),)


def test_a_method_that_reads_the_bias_names_the_layer_without_one():
    with pytest.raises(ff.InputError, match=r"needs a bias .* head has none"):
        jax.eval_shape(lambda: ff.init(KEY, ff.fedfusion_plus(Tagger(), optax.sgd(0.1)), DATA))


def test_a_state_that_orthogonalised_an_embedding_is_migrated():
    state = ff.init(KEY, ff.fedfusion_auto(Tagger(), optax.sgd(0.1)), DATA)
    arrays, prefix = states.pack(state), "state:server:server:optimizer"
    del arrays[f"{prefix}:squares:words:embedding"]
    del arrays["state:server:aggregator:reference_loss"]
    del arrays["state:server:server:target:class_shares"]
    arrays[f"{prefix}:norms:words:embedding"] = np.float32(2)
    migrated = states.unpack(arrays, state, "")
    moments = migrated.server["server"]["optimizer"]["squares"]["words"]["embedding"]
    assert_close(moments, np.full((12, 4), 1 / 48))
    assert_close(migrated.variables, state.variables)
