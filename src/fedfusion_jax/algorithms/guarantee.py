"""The combinations that would make a stated ε untrue."""

from collections.abc import Mapping
from typing import Any

from fedfusion_jax import aggregators, samplers
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.algorithm import Algorithm


def require_guarantee(algorithm: Algorithm, options: Mapping[str, Any]) -> None:
    """Refuse any part through which a client could reach the model, other than the noised sum.

    The server's parts need no check here, since the round hides the cohort from them.
    """
    attack = algorithm.attack
    causes = {
        "This aggregator chooses its weights from the clients' models or labels. Start from "
        "dp-fedavg, or give aggregator=fedavg.": "privacy" in options
        and options.get("aggregator") not in (None, aggregators.mean()),
        "Only cohorts drawn by a coin for each client are accounted for. Give sampler=poisson.": (
            algorithm.sampler != samplers.poisson()
        ),
        f"The server remembers {' and '.join(algorithm.memories)} from the clients' replies, "
        f"without noise. Leave out the parts that read that.": algorithm.memories,
        "calibrate changes the model from sums over the clients' examples, without noise. Leave "
        "it out.": algorithm.calibration,
        "Under a deadline, over-selection or concurrency, one client's size decides whose replies "
        "count, and no accounting covers that. Leave those out.": algorithm.timing,
        "These attackers repeat what honest clients send, so one client counts more than once. "
        "Choose an attack in which each acts alone.": attack and attack.collude,
    }
    for cause in (cause for cause, holds in causes.items() if holds):
        raise InputError(f"This would void the privacy guarantee. {cause}")
