"""ResNet-18 in its form for ImageNet, and how PyTorch's weights for it become Flax's."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import linen as nn

from fedfusion_jax.errors import InputError
from fedfusion_jax.models.layers import Classifier, Conv, Dense, as_images, normalise

_MEAN, _STD = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)], "f").reshape(2, 1, 1, 1, 3)
_LAYERS = {"downsample.0": "conv3", "downsample.1": "bn3", "fc.": "output."}
_ARRAYS = {
    "weight": ("params", "scale"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


def _unit(
    x: jax.Array, number: int, features: int, size: int, stride: int, norm: str, train: bool
) -> jax.Array:
    conv = Conv(features, (size, size), stride, size // 2, use_bias=False, name=f"conv{number}")
    return normalise(conv(x), norm, train, f"bn{number}")


class _Block(nn.Module):
    features: int
    stride: int
    norm: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        branch = nn.relu(_unit(x, 1, self.features, 3, self.stride, self.norm, train))
        branch = _unit(branch, 2, self.features, 3, 1, self.norm, train)
        if self.stride > 1:
            x = _unit(x, 3, self.features, 1, self.stride, self.norm, train)
        return nn.relu(x + branch)


class _Stage(_Block):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for name, stride in (("0", self.stride), ("1", 1)):
            x = _Block(self.features, stride, self.norm, name=name)(x, train)
        return x


class ImageNetResNet18(Classifier):
    """He et al., arXiv 1512.03385, with the 7×7 stem and the pool, as in timm and torchvision.

    It takes grey or RGB pixels from 0 to 1, and standardises them as ImageNet's were.
    """

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        x = as_images(x, "resnet18-imagenet")
        if x.shape[-1] not in (1, 3):
            raise InputError(
                f"resnet18-imagenet needs grey or RGB images, but these have {x.shape[-1]} "
                f"channels. Use the model resnet18, which takes any number."
            )
        x = ((x - _MEAN) / _STD).astype(x.dtype)
        x = nn.relu(_unit(x, 1, 64, 7, 2, self.norm, train))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for number, features in enumerate((64, 128, 256, 512), 1):
            x = _Stage(features, min(number, 2), self.norm, name=f"layer{number}")(x, train)
        return Dense(self.classes, name="output")(x.mean((1, 2)))


def is_pytorch_resnet(tensors: Mapping[str, np.ndarray]) -> bool:
    return "layer4.1.bn2.running_var" in tensors


def from_pytorch(tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A ResNet's `state_dict` under the names of `ImageNetResNet18`, as `params/conv1/kernel`."""
    flat = {}
    for name, tensor in tensors.items():
        for theirs, ours in _LAYERS.items():
            name = name.replace(theirs, ours)
        *layer, leaf = name.split(".")
        if tensor.ndim > 1:  # (out, in, ...) becomes (..., in, out)
            flat["/".join(["params", *layer, "kernel"])] = np.moveaxis(tensor, (0, 1), (-1, -2))
        elif leaf != "num_batches_tracked":
            collection, leaf = _ARRAYS.get(leaf, ("params", leaf))
            flat["/".join([collection, *layer, leaf])] = tensor
    return flat
