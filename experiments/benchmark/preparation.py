"""Deal the data once for all contenders, and count the arithmetic in the work."""

import functools
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen as nn

import fedfusion_jax as ff
from experiments.benchmark import encoder
from experiments.benchmark.flax_networks import StockCNN
from experiments.benchmark.work import CLASSES, Split, Work


@functools.cache
def _load(name: str, fashion_mnist: Path) -> ff.Dataset:
    rng = np.random.default_rng(0)
    if name == "random-tokens":
        x = rng.integers(1, encoder.CONFIG["vocab_size"], (4000, encoder.LENGTH))
        x *= np.arange(encoder.LENGTH)[None] < rng.integers(8, encoder.LENGTH + 1, (len(x), 1))
        return ff.from_arrays(x, rng.integers(CLASSES, size=len(x)))
    shapes = {"random": (20_000, 28, 28, 1), "random-rows": (2_500_000, 16)}
    if name not in shapes:
        return ff.load(fashion_mnist if name == "fashion-mnist" else name)
    x = rng.integers(256, size=shapes[name], dtype=np.uint8)
    return ff.from_arrays(x, rng.integers(CLASSES, size=len(x)))


def make_split(work: Work, fashion_mnist: Path) -> Split:
    dataset = _load(work.dataset, fashion_mnist)
    dealt = [
        ff.federate(dataset, work.partition, work.clients, work.examples_per_client, seed)
        for seed in range(work.seeds)
    ]
    rows = [(one.train.index, one.train.start, one.train.size, one.label_counts) for one in dealt]
    return Split(dataset.x, dataset.y, *(np.stack(column) for column in zip(*rows, strict=True)))


def examples_per_repeat(work: Work, split: Split) -> float:
    """Exact, unless clients of unequal size are sampled; then it is the mean."""
    share = (work.clients_per_round or work.clients) / work.clients
    return float(split.size.sum()) * share * work.epochs * work.rounds


def flops_per_example(model: str, shape: tuple[int, ...]) -> int:
    """The arithmetic of the dense layers and direct convolutions in one training step.

    A layer costs one product forward and two backward, but the first needs no input gradient.
    """
    if model == encoder.NAME:
        return encoder.flops_per_example()
    built = {"mlp": ff.models.MLP, "resnet18": ff.models.ResNet18}.get(model, StockCNN)
    products = []

    def count(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if isinstance(layer, nn.Dense | nn.Conv) and context.method_name == "__call__":
            kernel = layer.variables["params"]["kernel"]
            products.append(2 * output.size * math.prod(kernel.shape[:-1]))
        return output

    with nn.intercept_methods(count):
        jax.eval_shape(built(CLASSES).init, jax.random.key(0), np.zeros((1, *shape), np.float32))
    return 3 * sum(products) - products[0]
