import json
import subprocess
import sys
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.clients import Spec
from fedfusion_jax.integrations.conventions import find_norm_layers
from fedfusion_jax.integrations.in_memory import _client


def specs_of(shapes):
    return {name: Spec(tuple(shape), "float32") for name, shape in shapes.items()}


def found(specs, chosen=None):
    """Each layer's name, and how many of its tensors are read."""
    return {layer.name: len(layer.paths) for layer in find_norm_layers(specs, chosen)}


def test_pytorch():
    nn = pytest.importorskip("torch").nn
    layers = {
        "conv": nn.Conv2d(4, 4, 1),
        "a": nn.BatchNorm2d(4),
        "b": nn.BatchNorm1d(4, affine=False),
        "c": nn.GroupNorm(2, 4),
        "d": nn.LayerNorm((3, 4)),
        "final_norm": nn.RMSNorm(4),
        "act": nn.PReLU(4),
        "norm_table": nn.Embedding(4, 4),
        "head": nn.Linear(1, 1),
        "rnn": nn.LSTM(4, 4),
    }
    specs = _client("model", nn.ModuleDict(layers).state_dict()).specs
    assert found(specs) == {"a": 4, "b": 2, "c": 2, "d": 2, "final_norm": 1}


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.BatchNorm(use_running_average=True, name="first")(linen.Dense(4)(x))
            return linen.RMSNorm()(linen.LayerNorm(name="second")(x))

    variables = jax.eval_shape(Net().init, jax.random.key(0), jnp.ones((2, 4)))
    assert found(_client("model", variables).specs) == {"first": 4, "second": 2, "RMSNorm_0": 1}


def test_nnx():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    assert found(_client("model", nnx.state(model)).specs) == {"layers/0": 4}


@pytest.mark.skipif(not find_spec("keras") or not find_spec("tensorflow"), reason="needs Keras")
def test_keras():
    script = """
import json, keras
from keras import layers as L
from fedfusion_jax.integrations.in_memory import _client
model = keras.Sequential(
    [L.Input((4,)), L.Dense(4), L.BatchNormalization(name="a"), L.LayerNormalization(name="b")],
    name="net",
)
client = _client("model", {v.path: v for v in model.weights})
print(json.dumps({name: tensor.shape for name, tensor in client.read(client.specs)}))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert found(specs_of(json.loads(output))) == {"net/a": 4, "net/b": 2}


def test_tensorflow_suffixes():
    names = ("gamma", "beta", "moving_mean", "moving_variance")
    (layer,) = find_norm_layers(specs_of({f"bn/{name}:0": (3,) for name in names}))
    assert layer.variance == ("bn/moving_variance:0",)
    assert layer.shift == ("bn/beta:0",)


def test_explicit_names():
    specs = specs_of({"arr_0": (3,), "arr_1": (3,), "odd.weight": (3,)})
    with pytest.raises(InputError, match=r"none was recognised.*arr_0.*--norm-layers"):
        find_norm_layers(specs)
    layers = find_norm_layers(specs, ["odd", {"mean": "arr_1", "variance": "arr_0"}])
    assert [layer.paths for layer in layers] == [(("odd.weight",),), (("arr_1",), ("arr_0",))]
    for wrong, message in [("even", "'even'"), ({"mean": "x"}, "'x'"), ({"mu": "arr_0"}, "'mu'")]:
        with pytest.raises(InputError, match=message):
            find_norm_layers(specs, [wrong])
