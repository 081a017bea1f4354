"""The deep networks, in their usual forms for 32×32 images: a 3×3 stem and no first pool."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from fedfusion_jax.models.layers import Classifier, Conv, Dense, as_images, normalise


def _conv(x: jax.Array, features: int, size: int, stride: int = 1, groups: int = 1) -> jax.Array:
    return Conv(
        features, (size, size), stride, size // 2, feature_group_count=groups, use_bias=False
    )(x)


class ResNet18(Classifier):
    """He et al., arXiv 1512.03385: four stages of two residual blocks."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def unit(x: jax.Array, features: int, size: int, stride: int = 1) -> jax.Array:
            return normalise(_conv(x, features, size, stride), self.norm, train)

        x = nn.relu(unit(as_images(x, "resnet18"), 64, 3))
        for features, first_stride in ((64, 1), (128, 2), (256, 2), (512, 2)):
            for stride in (first_stride, 1):
                branch = unit(nn.relu(unit(x, features, 3, stride)), features, 3)
                x = nn.relu(branch + (x if stride == 1 else unit(x, features, 1, stride)))
        return Dense(self.classes, name="output")(x.mean((1, 2)))


class MobileNetV2(Classifier):
    """Sandler et al., arXiv 1801.04381: inverted residual blocks with depthwise convolutions."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def unit(x: jax.Array, *shape: int) -> jax.Array:
            return normalise(_conv(x, *shape), self.norm, train)

        x = nn.relu6(unit(as_images(x, "mobilenetv2"), 32, 3))
        stages = (  # expansion, features, blocks, first stride
            (1, 16, 1, 1),
            (6, 24, 2, 1),
            (6, 32, 3, 2),
            (6, 64, 4, 2),
            (6, 96, 3, 1),
            (6, 160, 3, 2),
            (6, 320, 1, 1),
        )
        for expansion, features, blocks, first_stride in stages:
            for stride in [first_stride] + [1] * (blocks - 1):
                wide = expansion * x.shape[-1]
                branch = x if expansion == 1 else nn.relu6(unit(x, wide, 1))
                branch = unit(nn.relu6(unit(branch, wide, 3, stride, wide)), features, 1)
                x = x + branch if stride == 1 and x.shape == branch.shape else branch
        return Dense(self.classes, name="output")(nn.relu6(unit(x, 1280, 1)).mean((1, 2)))


class DenseNet121(Classifier):
    """Huang et al., arXiv 1608.06993: dense blocks of 6, 12, 24 and 16 layers."""

    growth: int = 32

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def activate(x: jax.Array) -> jax.Array:
            return nn.relu(normalise(x, self.norm, train))

        x = _conv(as_images(x, "densenet121", 8), 2 * self.growth, 3)
        for block, layers in enumerate((6, 12, 24, 16)):
            if block:
                x = nn.avg_pool(_conv(activate(x), x.shape[-1] // 2, 1), (2, 2), (2, 2))
            for _ in range(layers):
                new = _conv(activate(_conv(activate(x), 4 * self.growth, 1)), self.growth, 3)
                x = jnp.concatenate([x, new], -1)
        return Dense(self.classes, name="output")(activate(x).mean((1, 2)))
