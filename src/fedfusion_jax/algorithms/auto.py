"""fedfusion-auto, the method that this project recommends, and its preset fedfusion-plus."""

from functools import partial
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax
from optax import GradientTransformation as Optimizer

from fedfusion_jax import aggregators, clients, samplers, servers
from fedfusion_jax.aggregators.balanced import FADE, NOISE_SHARE, STIFFNESS
from fedfusion_jax.algorithms.composition import Options, preset
from fedfusion_jax.clients.logits import adjusted_later
from fedfusion_jax.clients.step_length import distance_travelled
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.fusion import FusionSettings
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.stages import Client
from fedfusion_jax.servers.muon import MOMENTUM, RATE
from fedfusion_jax.servers.optimizers import ModelOptimizer
from fedfusion_jax.servers.smoothing import SMOOTHING
from fedfusion_jax.servers.target import POPULATION

ADJUSTMENT = 1.0
FATIGUE, COHORT_STIFFNESS = 0.6, 0.3
"""More than the parts' own defaults: under muon a rare kind needs a place, not an equal share."""

_WITH_MUON = {"norm_stats": "shared", "smoothing": 0.9, "target": POPULATION}
_SETTLED_ROUND = 5
_FAR = 2.0  # a sum of rates that takes an output's bias 40% of its way, at a curvature of 1/4


def _usual(options: Options, settled: str) -> tuple[dict[str, Any], bool]:
    """The defaults that suit the server, and whether steps are short while statistics are fixed.

    If the `options` replace muon, clients take long steps, and those need the `settled` policy,
    which fixes the statistics later. The policy is written into the `options`.
    """
    given = [x for name, x in options.items() if name in ("server", "server_optimizer")]
    parts = jax.tree.leaves(given, is_leaf=lambda x: not isinstance(x, list))
    muon = all(isinstance(x, ModelOptimizer) for x in parts if isinstance(x, Optimizer | None))
    start, usual = options.get("freeze_round"), dict[str, Any](_WITH_MUON)
    if not muon:
        usual |= {"norm_stats": settled, "smoothing": SMOOTHING}
        usual["server_round"] = start or _SETTLED_ROUND
    policy = options.setdefault("norm_stats", "frozen" if start else usual["norm_stats"])
    if policy == "frozen":
        options["freeze_round"] = start or _SETTLED_ROUND
    return usual, muon and policy in ("shared", "frozen", "auto")


def _client(short: bool, adjustment: Scalar) -> Client:
    """A client that takes `short` steps on fixed statistics, and else may adjust its logits.

    Under muon it adjusts if it lacks a class, which it would forget, or if it trains long enough to
    fit its own class shares: a mean of such models has the wrong ones. Otherwise those shares are
    part of what the model should learn, unless an `adjustment` of the user's own says otherwise.
    """

    def strength(local: Local) -> Scalar:
        frozen = local.trainer.frozen
        return adjustment * ~frozen.active if short and frozen else adjustment

    def drifts(local: Local) -> Scalar:
        if not (short and local.trainer.frozen):
            return 1.0
        slope: Any = {"value": jnp.ones(()), "value_fn": lambda x: 1 + optax.tree.sum(x)}
        far = local.scale * distance_travelled(local, local.steps, **slope) > _FAR
        return far | ~local.label_counts.all() | (adjustment != ADJUSTMENT)

    client = adjusted_later(strength, drifts)
    return clients.chain(client, clients.short_steps()) if short else client


def fedfusion_auto(
    model: Any,
    optimizer: Optimizer,
    *,
    adjustment: Scalar = ADJUSTMENT,
    fatigue: Scalar = FATIGUE,
    stiffness: Scalar = COHORT_STIFFNESS,
    max_boost: Scalar = FusionSettings.max_boost,
    domains: bool = True,
    server_momentum: Scalar = MOMENTUM,
    server_lr: Scalar = RATE,
    **options: Unpack[Options],
) -> Algorithm:
    """Cohorts and weights that cover the clients' estimated labels and domains, and `server=muon`.

    Clients whose BatchNorm statistics disagree take short steps on shared ones. After its first
    round a client with long steps adjusts its logits, if it would else learn its own skew. The
    smoothed model is moved to `target="population"`. Any part can be replaced through `options`:
    with `aggregators.mean()` and `samplers.uniform()` it is the control.
    """
    usual, short = _usual(options, "auto")
    own: dict[str, Any] = {"stiffness": stiffness, "max_boost": max_boost, "domains": domains}
    parts: dict[str, partial[Any]] = {
        "sampler": partial(samplers.balanced, fatigue=fatigue, domains=domains),
        "client": partial(_client, short, adjustment=adjustment),
        "aggregator": partial(aggregators.covering, **own),
        "server": partial(servers.muon, server_momentum=server_momentum, server_lr=server_lr),
    }
    algorithm = preset(fedfusion_auto, model, optimizer, options, parts, **usual)
    return algorithm._replace(client=algorithm.client._replace(paced=True))


def fedfusion_plus(
    model: Any,
    optimizer: Optimizer,
    *,
    stiffness: Scalar = STIFFNESS,
    max_boost: Scalar = FusionSettings.max_boost,
    fade: Scalar = FADE,
    noise_share: Scalar = NOISE_SHARE,
    server_momentum: Scalar = MOMENTUM,
    server_lr: Scalar = RATE,
    **options: Unpack[Options],
) -> Algorithm:
    """The server and short steps of fedfusion-auto, with weights that even out estimated labels.

    It chooses no cohort and fits no VAE, and suits rounds in which every client takes part. With
    `aggregator=aggregators.mean()` it is the control, which has FedAvg's weights.
    """
    usual, short = _usual(options, "frozen")
    own = {"stiffness": stiffness, "max_boost": max_boost, "fade": fade, "noise_share": noise_share}
    parts: dict[str, partial[Any]] = {
        "client": partial(clients.short_steps if short else Client),
        "aggregator": partial(aggregators.balanced, **own),
        "server": partial(servers.muon, server_momentum=server_momentum, server_lr=server_lr),
    }
    return preset(fedfusion_plus, model, optimizer, options, parts, **usual)
