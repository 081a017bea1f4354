"""The weights of fedfusion-plus: fusion with the classes as its components."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.representation import require_output_bias
from fedfusion_jax.core.types import Scalar, Setup, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.fusion.label_mix import NOISE_SHARE, estimate_label_mix, output_moves
from fedfusion_jax.fusion.settings import FusionSettings
from fedfusion_jax.fusion.simplex import balancing_weights
from fedfusion_jax.fusion.weights import cap_weights
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.tasks import require_classes

STIFFNESS, FADE = 0.005, 2.0


def balanced(
    stiffness: Scalar = STIFFNESS,
    max_boost: Scalar = FusionSettings.max_boost,
    fade: Scalar = FADE,
    noise_share: Scalar = NOISE_SHARE,
) -> Aggregator:
    """Weights near FedAvg's under which the clients' estimated labels are nearest to uniform.

    The estimates come from the returned output layers, never from labels, and are averaged over a
    client's rounds. They are reported as `allocations`, and their weighted mean as
    `component_weights`.

    Args:
      stiffness: the pull towards FedAvg's weights.
      max_boost: a client's weight is at most this many times its share of the examples.
      fade: round r's estimate counts in proportion to r to the power of minus this. Early rounds
        tell most, since a trained model's bias also follows its mistakes.
      noise_share: see `estimate_label_mix`.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> aggregator = ff.aggregators.balanced()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(info.weights.round(2))
    [0.16 0.13 0.16 0.08 0.48]
    """
    require_range("stiffness", stiffness, 1e-6)
    require_range("max_boost", max_boost, 1)
    require_range("fade", fade, 0, 5)
    require_range("noise_share", noise_share, 0, 0.5)

    def init(setup: Setup) -> jax.Array:
        require_classes(setup.anatomy.task, "fedfusion-plus", "Use fedfusion or fedfusion-auto")
        bias, _ = require_output_bias(setup.anatomy, "fedfusion-plus")
        (outputs,) = trees.at(setup.variables, bias).shape
        return jnp.zeros((setup.clients, max(outputs, 2)))

    def update(cohort: Cohort, evidence: Tree, key: jax.Array) -> tuple[Aggregate, Tree]:
        layer = require_output_bias(cohort.anatomy, "fedfusion-plus")
        latest = estimate_label_mix(*output_moves(cohort.models, cohort.start, layer), noise_share)
        latest = jnp.where(cohort.present[:, None], latest, 0)
        own = evidence[cohort.ids] + latest * cohort.round.astype(jnp.float32) ** -fade
        mixes = jnp.where(cohort.present[:, None], own / own.sum(1, keepdims=True), 0)
        uniform = jnp.full(mixes.shape[1], 1 / mixes.shape[1])
        weights = balancing_weights(mixes, uniform, cohort.shares, stiffness)
        weights = cap_weights(weights, cohort.shares, max_boost)
        fallback = ~trees.all_finite(weights) & cohort.present.any()
        weights = jnp.where(fallback, cohort.shares, weights)
        report = {
            "allocations": mixes,
            "component_weights": (weights[:, None] * mixes).sum(0),
            "fallback": fallback,
        }
        return Aggregate(weights, report), evidence.at[cohort.ids].set(own.astype(evidence.dtype))

    return Aggregator(init, update)
