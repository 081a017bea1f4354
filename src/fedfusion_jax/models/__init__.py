"""The built-in networks. Each is an ordinary Linen module."""

from fedfusion_jax.models.imagenet import ImageNetResNet18
from fedfusion_jax.models.large import DenseNet121, MobileNetV2, ResNet18
from fedfusion_jax.models.small import CNN, CNN4, MLP, LeNet, Linear
from fedfusion_jax.models.text import BiLSTM, Transformer

__all__ = [
    "CNN",
    "CNN4",
    "MLP",
    "BiLSTM",
    "DenseNet121",
    "ImageNetResNet18",
    "LeNet",
    "Linear",
    "MobileNetV2",
    "ResNet18",
    "Transformer",
]
