"""The weights of fedfusion-auto: fusion over remembered labels and domains."""

import math

import jax
import jax.numpy as jnp

from fedfusion_jax.aggregators.estimates import NAME, distributions
from fedfusion_jax.core.types import Scalar, Setup, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.fusion import FusionSettings, screening
from fedfusion_jax.fusion.balancing import even_weights
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort

STIFFNESS = 0.005


def covering(
    stiffness: Scalar = STIFFNESS,
    max_boost: Scalar = FusionSettings.max_boost,
    domains: bool = True,
) -> Aggregator:
    """Weights near FedAvg's under which the estimated labels and domains are nearest to uniform.

    Args:
      stiffness: the pull towards FedAvg's weights.
      max_boost: a client's weight is at most this many times its share of the examples.
      domains: whether the VAE looks for domains. Without it, only labels count.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> aggregator = ff.aggregators.covering()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(info.weights.round(2))
    [0.16 0.13 0.16 0.08 0.48]
    """
    require_range("stiffness", stiffness, 1e-6)
    require_range("max_boost", max_boost, 1)

    def init(setup: Setup) -> Tree:
        return {"reference_loss": jnp.zeros((), jnp.float32)}

    def update(cohort: Cohort, state: Tree, key: jax.Array) -> tuple[Aggregate, Tree]:
        estimates, present = cohort.remembered[NAME], cohort.present[:, None]
        # The highest median loss so far, and at least that of guessing among the classes.
        chance_loss = math.log(max(estimates.records.mixes.shape[1], 1))
        median_loss = screening.median(cohort.losses, cohort.present).astype(jnp.float32)
        reference_loss = jnp.maximum(state["reference_loss"], jnp.maximum(median_loss, chance_loss))
        length_ratios = screening.excesses(cohort.lengths, cohort.steps)
        discounts = screening.compute_length_discounts(
            length_ratios, cohort.losses, cohort.present, reference_loss
        )
        weights = even_weights(
            estimates, cohort.ids, cohort.shares, discounts, stiffness, max_boost
        )
        report = {
            "allocations": jnp.where(present, estimates.allocations(cohort.ids), 0),
            "component_weights": estimates.domains.weights,
            "label_mixes": jnp.where(present, estimates.of(cohort.ids).mixes, 0),
        }
        return Aggregate(weights, report), {"reference_loss": reference_loss}

    return Aggregator(init, update, remembers=(distributions(domains),))
