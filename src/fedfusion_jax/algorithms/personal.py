"""Methods that give each client a model of its own. Their test scores are those models'."""

from functools import partial
from typing import Any, Unpack

from optax import GradientTransformation as Optimizer

from fedfusion_jax import servers
from fedfusion_jax.algorithms.composition import Options, compose, preset, variant
from fedfusion_jax.clients import personal
from fedfusion_jax.clients.apfl import ALPHA, mixing
from fedfusion_jax.clients.personal import HEAD_EPOCHS, PULL, TUNING_EPOCHS
from fedfusion_jax.core.types import Anatomy, Path, Scalar, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion.estimates import SETTINGS
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.servers.lowest_loss import CLUSTERS
from fedfusion_jax.servers.smoothing import SMOOTHING


def _head(variables: Variables, anatomy: Anatomy) -> tuple[Path, ...]:
    if anatomy.output_layer is None:
        raise InputError(
            "FedPer and FedRep keep the output layer on each client, and found none with a "
            "`kernel`. Name the arrays to keep, as in fedper:local=head."
        )
    return anatomy.output_layer


def ditto(
    model: Any, optimizer: Optimizer, *, pull: Scalar = PULL, **options: Unpack[Options]
) -> Algorithm:
    """Each client also trains a model that is pulled to FedAvg's (Li et al., arXiv 2012.04221)."""
    return variant("ditto", model, optimizer, options, client=personal.tethered(pull))


def fedper(model: Any, optimizer: Optimizer, **options: Unpack[Options]) -> Algorithm:
    """Clients keep their output layer, or `local` (Arivazhagan et al., arXiv 1912.00818)."""
    return compose(model, optimizer, options, {"local": _head})


def fedrep(
    model: Any, optimizer: Optimizer, *, head_epochs: int = HEAD_EPOCHS, **options: Unpack[Options]
) -> Algorithm:
    """`fedper`, with the head trained before the rest (Collins et al., arXiv 2102.07078)."""
    options.setdefault("local", _head)
    return variant("fedrep", model, optimizer, options, client=personal.head_first(head_epochs))


def apfl(
    model: Any,
    optimizer: Optimizer,
    *,
    alpha: Scalar = ALPHA,
    adaptive: bool = True,
    **options: Unpack[Options],
) -> Algorithm:
    """Each client mixes a model of its own with FedAvg's (Deng et al., arXiv 2003.13461)."""
    return variant("apfl", model, optimizer, options, client=mixing(alpha, adaptive))


def finetune(
    model: Any, optimizer: Optimizer, *, epochs: int = TUNING_EPOCHS, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg, whose model each client trains for `epochs` more before every test."""
    return variant("finetune", model, optimizer, options, client=personal.fine_tuning(epochs))


def ifca(
    model: Any,
    optimizer: Optimizer,
    *,
    clusters: int = CLUSTERS,
    random_start: bool = False,
    **options: Unpack[Options],
) -> Algorithm:
    """Each client trains the best for it of several models (Ghosh et al., arXiv 2006.04088).

    It is `servers.by_cluster` with `servers.lowest_loss`, and any aggregator and server.
    """
    return compose(model, optimizer, options, clusters=servers.lowest_loss(clusters, random_start))


def fedfusion_personal(
    model: Any,
    optimizer: Optimizer,
    *,
    components: int = SETTINGS.components,
    server_momentum: Scalar = 0.5,
    server_lr: Scalar = 1.0,
    **options: Unpack[Options],
) -> Algorithm:
    """A model for each distribution that the VAE finds, of at most `components`.

    It is `servers.by_cluster` with `servers.vae_components`. Each client trains, and is scored
    with, the model of its own. The global model is the largest component's. Without groups among
    the clients there is one, and this is FedAvgM with `smoothing`.
    """
    server = partial(servers.momentum, server_momentum=server_momentum, server_lr=server_lr)
    parts, clusters = {"server": server}, servers.vae_components(components)
    return preset(
        fedfusion_personal, model, optimizer, options, parts, clusters, smoothing=SMOOTHING
    )
