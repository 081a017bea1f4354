"""Adapt a trained network to mirrored digits. Only Flax's LoRA adapters train and travel."""

import functools

import jax
import optax
from flax import nnx

import fedfusion_jax as ff


class Net(nnx.Module):
    def __init__(self, rngs: nnx.Rngs, rank: int = 0) -> None:
        layer = functools.partial(nnx.LoRALinear, lora_rank=rank) if rank else nnx.Linear
        self.hidden, self.output = layer(64, 256, rngs=rngs), layer(256, 10, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.output(nnx.relu(self.hidden(x.reshape(len(x), -1))))


key, optimizer, digits = jax.random.key(0), optax.adam(0.01), ff.load("digits")
upright = ff.federate(digits, "iid", clients=1)
pretraining = ff.fedavg(Net, optimizer, local_epochs=4)
pretrained, _ = jax.jit(ff.make_round(pretraining))(ff.init(key, pretraining, upright), upright)

x, x_test = digits.x[:, :, ::-1], digits.x_test[:, :, ::-1]
mirrored = ff.federate(ff.from_arrays(x, digits.y, x_test, digits.y_test), "iid", clients=5)
lora = ff.fedavg(functools.partial(Net, rank=4), optimizer, trainable="*/lora")
first = ff.init(key, lora, mirrored, pretrained.variables)  # the adapters start fresh
last, history = ff.simulate(lora, first, mirrored, 10)

before = jax.jit(ff.evaluate, static_argnums=0)(lora, first, mirrored).test_accuracy
print(f"Accuracy on mirrored digits: {before:.1%} before, {history.test_accuracy[-1]:.1%} after")
