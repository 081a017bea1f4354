"""`cnn` and `mlp` as a user would write them, with nothing but Flax's own layers."""

import jax
from flax import linen as nn


class StockCNN(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for features in (16, 32):
            x = nn.Conv(features, (5, 5))(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
            x = nn.relu(nn.max_pool(x, (2, 2), strides=(2, 2)))
        return nn.Dense(self.classes)(nn.relu(nn.Dense(60)(x.reshape(len(x), -1))))


class StockMLP(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for _ in range(2):
            x = nn.Dense(128)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not train, momentum=0.9)(x))
        return nn.Dense(self.classes)(x)
