"""Weights from the clients' true label counts: a reference, not a federated method."""

import jax.numpy as jnp

from fedfusion_jax.aggregators.base import stateless
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.errors import require_range
from fedfusion_jax.fusion.simplex import balancing_weights
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.tasks import require_classes

STIFFNESS = 0.01


def oracle(stiffness: Scalar = STIFFNESS) -> Aggregator:
    """Weights under which the cohort's labels are nearest to uniform.

    `stiffness` pulls them towards FedAvg's, so that they do not fall on a handful of clients.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> aggregator = ff.aggregators.oracle()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(info.weights.round(2))
    [0.13 0.14 0.12 0.16 0.45]
    """
    require_range("stiffness", stiffness, 1e-6)

    def rule(cohort: Cohort) -> Aggregate:
        require_classes(cohort.anatomy.task, "oracle", "Use fedfusion")
        counts = cohort.label_counts
        assert counts is not None
        mixes = counts / jnp.maximum(counts.sum(1, keepdims=True), 1)
        uniform = jnp.full(counts.shape[1], 1 / counts.shape[1])
        return Aggregate(balancing_weights(mixes, uniform, cohort.shares, stiffness))

    return stateless(rule)._replace(reads_labels=True)
