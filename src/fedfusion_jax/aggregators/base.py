"""Aggregators from plain functions, and the weighted mean."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Scalar
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.round.stages import Aggregate, Aggregator, SumAggregator, no_state
from fedfusion_jax.round.views import Cohort

EXPONENT = 0.5


def stateless(rule: Callable[[Cohort], Aggregate]) -> Aggregator:
    return Aggregator(no_state, lambda cohort, state, key: (rule(cohort), state))


def from_weights(rule: Callable[[Cohort], jax.Array]) -> Aggregator:
    """An aggregator from a function that gives each client a non-negative weight of any scale.

    Absent clients and negative weights get 0. If no finite weight is left, FedAvg's are used.
    """

    def normalised(cohort: Cohort) -> Aggregate:
        weights = jnp.asarray(rule(cohort), jnp.float32)
        if weights.shape != cohort.sizes.shape:
            raise InputError(
                f"An aggregator function must return one weight per client, shape "
                f"{cohort.sizes.shape}, but it returned shape {weights.shape}."
            )
        weights = jnp.where(cohort.present, jnp.maximum(weights, 0), 0)
        total = weights.sum()
        usable = jnp.isfinite(total) & (total > 0)
        return Aggregate(jnp.where(usable, weights / total, cohort.shares), {"fallback": ~usable})

    return stateless(normalised)


def mean() -> SumAggregator:
    """Weights in proportion to example counts, as in FedAvg. It needs only the sum.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "dirichlet:0.5", clients=4)
    >>> aggregator = ff.aggregators.mean()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(info.weights.round(2))
    [0.24 0.21 0.26 0.28]
    """
    return SumAggregator()


def discounted(exponent: Scalar = EXPONENT, mixing: Scalar = 1.0) -> SumAggregator:
    """FedAvg's mean, with each update multiplied by `mixing` / (1 + staleness) ^ `exponent`.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=40, profiles="lognormal")
    >>> parts = {"aggregator": ff.aggregators.discounted(), "timing": ff.timing.asynchronous(20)}
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), **parts)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3, clients_per_round=10)
    >>> print(history.staleness)
    [0.  1.  1.1]
    """
    require_range("exponent", exponent, 0)
    require_range("mixing", mixing, 1e-6, 1, closed=True)
    return SumAggregator(discount=lambda staleness: mixing * (1.0 + staleness) ** -exponent)
