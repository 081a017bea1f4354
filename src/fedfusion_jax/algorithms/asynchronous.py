"""The published asynchronous methods."""

from functools import partial
from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax import aggregators, clients, servers, timing
from fedfusion_jax.aggregators.base import EXPONENT
from fedfusion_jax.algorithms.composition import Options, preset, variant
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.stages import Timing


def _timing(concurrency: int | None, options: Options) -> Timing:
    given = options.get("timing") or Timing()
    if given.deadline is not None or given.over_select > 1:
        raise InputError("An asynchronous method has no deadline. Give that to fedavg instead.")
    return timing.asynchronous(given.concurrency if concurrency is None else concurrency)


def fedbuff(
    model: Any,
    optimizer: Optimizer,
    *,
    concurrency: int | None = None,
    exponent: Scalar = EXPONENT,
    server_momentum: Scalar = 0.0,
    server_lr: Scalar = 1.0,
    **options: Unpack[Options],
) -> Algorithm:
    """Steps with each buffer of updates, the stale ones discounted (Nguyen et al., 2106.06639).

    It is `timing.asynchronous` with `aggregators.discounted`, and the buffer is the cohort.
    Clients weigh by their examples, as in Papaya (Huba et al., arXiv 2111.04877).
    """
    options["timing"] = _timing(concurrency, options)
    parts = {
        "aggregator": partial(aggregators.discounted, exponent=exponent),
        "server": partial(servers.momentum, server_momentum=server_momentum, server_lr=server_lr),
    }
    return preset(fedbuff, model, optimizer, options, parts)


def fedasync(
    model: Any,
    optimizer: Optimizer,
    *,
    concurrency: int | None = None,
    mixing: Scalar = 0.6,
    exponent: Scalar = EXPONENT,
    mu: Scalar = 0.005,
    **options: Unpack[Options],
) -> Algorithm:
    """Mixes each model into the global one as it arrives (Xie et al., arXiv 1903.03934).

    A round is one arrival, whatever the cohort's size. The model's share is `mixing` times its
    discount for staleness, and `mu` is the clients' proximal weight ρ.
    """
    options["timing"] = _timing(concurrency, options)._replace(buffer=1, whole_models=True)
    rule, client = aggregators.discounted(exponent, mixing), clients.proximal(mu)
    return variant("fedasync", model, optimizer, options, aggregator=rule, client=client)
