"""The linear model, the perceptron and the small convolutional networks."""

import jax
from flax import linen as nn

from fedfusion_jax.errors import InputError
from fedfusion_jax.models.layers import Classifier, Conv, Dense, as_images, normalise


def _pool(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (2, 2), (2, 2))


def _head(x: jax.Array, widths: tuple[int, ...], classes: int) -> jax.Array:
    x = x.reshape(len(x), -1)
    for number, width in enumerate(widths, 1):
        x = nn.relu(Dense(width, name=f"dense{number}")(x))
    return Dense(classes, name="output")(x)


class Linear(Classifier):
    """Flatten; output. It is logistic or linear regression, as the loss decides."""

    norm: str = "none"

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        if self.norm != "none":
            raise InputError(f"linear has no {self.norm} norm. Leave out --norm, or use mlp.")
        return Dense(self.classes, name="output")(x.reshape(len(x), -1))


class MLP(Classifier):
    """Flatten; dense, norm and ReLU for each of `widths`; output."""

    widths: tuple[int, ...] = (128, 128)

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = x.reshape(len(x), -1)
        for number, width in enumerate(self.widths, 1):
            x = Dense(width, name=f"dense{number}")(x)
            x = nn.relu(normalise(x, self.norm, train, f"norm{number}"))
        return Dense(self.classes, name="output")(x)


class CNN(Classifier):
    """The Fashion-MNIST network of FedFusion's authors: 5×5 convolutions of 16 and 32, dense 60."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images(x, "cnn", 4)
        for number, features in enumerate((16, 32), 1):
            x = Conv(features, (5, 5), name=f"conv{number}")(x)
            x = nn.relu(_pool(normalise(x, self.norm, train, f"norm{number}")))
        return _head(x, (60,), self.classes)


class LeNet(Classifier):
    """Valid 5×5 convolutions of 6 and 16, dense 120 and 84; NIID-Bench's under `norm="none"`."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images(x, "lenet", 16)
        for number, features in enumerate((6, 16), 1):
            x = Conv(features, (5, 5), padding=0, name=f"conv{number}")(x)
            # ReLU commutes with max-pooling, and has a quarter of the work after it.
            x = nn.relu(_pool(normalise(x, self.norm, train, f"norm{number}")))
        return _head(x, (120, 84), self.classes)


class CNN4(Classifier):
    """Valid convolutions 5×5×32 twice, pool, 3×3×64 twice, pool; dense 120 and 64."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images(x, "cnn4", 20)
        for number, (features, size) in enumerate(((32, 5), (32, 5), (64, 3), (64, 3)), 1):
            x = nn.relu(Conv(features, (size, size), padding=0, name=f"conv{number}")(x))
            x = normalise(x, self.norm, train, f"norm{number}")
            if number % 2 == 0:
                x = _pool(x)
        return _head(x, (120, 64), self.classes)
