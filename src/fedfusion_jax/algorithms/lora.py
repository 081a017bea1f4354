"""Two ways to average LoRA's adapters exactly. FedAvg's mean of each factor is not their mean."""

from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax.algorithms.composition import Options, compose, variant
from fedfusion_jax.clients.residuals import exact_residuals
from fedfusion_jax.core import adapters
from fedfusion_jax.core.filters import as_filter
from fedfusion_jax.core.types import Anatomy, Path, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.algorithm import Algorithm


def ffa_lora(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """FedAvg with LoRA's first factor frozen (Sun et al., arXiv 2403.12313).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.ffa_lora(ff.lora(ff.models.MLP(10), 4), optax.adamw(0.001))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    37024 37024
    """
    chosen = as_filter(options.get("trainable") or "*")

    def trainable(variables: Variables, anatomy: Anatomy) -> list[Path]:
        if not adapters.layers_in(variables):
            raise InputError("FFA-LoRA needs a model with adapters. Add --lora RANK, or ff.lora.")
        return [path for path in chosen(variables, anatomy) if path[-1] != adapters.A]

    return compose(model, optimizer, options | {"trainable": trainable})


def fedex_lora(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """FedAvg that adds LoRA's averaging error to the base (Singhal et al., arXiv 2410.09432).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> algorithm = ff.fedex_lora(ff.lora(ff.models.MLP(10), 4), optax.adamw(0.001))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    49312 135328
    """
    if (timing := options.get("timing")) and timing.concurrency:
        raise InputError("FedEx-LoRA is exact only if all clients have one base. Use ffa-lora.")
    return variant("fedex-lora", model, optimizer, options, client=exact_residuals())
