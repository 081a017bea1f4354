"""Averaging clients in small random groups before another rule sees them."""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Setup, Tree
from fedfusion_jax.errors import InputError, refuse_idle, require_count, warn
from fedfusion_jax.round.aggregation import AnyAggregator
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort


def bucketed(inner: AnyAggregator, buckets: int) -> AnyAggregator:
    """`inner` on the means of random groups of `buckets` clients, drawn anew in each round.

    From Karimireddy, He and Jaggi, arXiv 2006.09365. The means differ less than the clients do, so
    a robust rule no longer takes an unusual client for an attacker. Under a robust rule a group's
    clients count alike, and otherwise by their sizes. Of `inner`'s report, single numbers are kept.
    """
    require_count("buckets", buckets)
    if not isinstance(inner, Aggregator):
        refuse_idle(
            "buckets leaves a sum as it is. Give it with a rule such as aggregator=median, or "
            "leave it out."
        )
        return inner

    def init(setup: Setup) -> Tree:
        state = inner.init(setup)
        other = jax.eval_shape(lambda: inner.init(setup._replace(clients=setup.clients + 1)))
        by_client = jax.tree.map(jnp.shape, state) != jax.tree.map(jnp.shape, other)
        if by_client or inner.remembers or inner.reads_labels:
            raise InputError(
                "buckets hides which client is which, and this aggregator keeps or reads something "
                "for each client. Leave buckets out, or use a rule such as aggregator=median."
            )
        return state

    def update(cohort: Cohort, state: Tree, key: jax.Array) -> tuple[Aggregate, Tree]:
        if buckets >= len(cohort.ids):
            warn(
                f"With buckets={buckets}, a round's {len(cohort.ids)} clients are one group, so "
                f"the rule sees only their mean. Lower it."
            )
        deal, key = jax.random.split(key)
        lots = jax.random.uniform(deal, cohort.ids.shape) - cohort.present  # the absent come last
        groups = jnp.arange(-(-len(lots) // buckets))
        member = (jnp.argsort(jnp.argsort(lots)) // buckets)[None] == groups[:, None]
        within = member * (cohort.present if inner.robust else cohort.sizes)[None]
        sizes = (member * cohort.sizes[None]).sum(1)
        # The first absent place holds the global model, which stands in for an empty group's.
        nobody = jax.nn.one_hot(jnp.argmin(cohort.present), len(lots))
        within = jnp.where(sizes[:, None] > 0, within / within.sum(1, keepdims=True), nobody[None])

        def means(stacked: Tree) -> Tree:
            return jax.vmap(trees.weighted_sum, (0, None))(within, stacked)

        def by_client(weights: jax.Array) -> jax.Array:
            return trees.weighted_sum(jnp.where(sizes > 0, weights, 0), within)

        fields = ("steps", "losses", "lengths", "staleness", "messages", "reports")
        grouped = dataclasses.replace(
            cohort,
            ids=groups,
            sizes=sizes,
            models=means(cohort.models),
            average=lambda weights: cohort.average(by_client(weights)),
            **means(optax.tree.cast({name: getattr(cohort, name) for name in fields}, jnp.float32)),
        )
        (weights, report, reduce, moved), state = inner.update(grouped, state, key)
        return Aggregate(
            by_client(weights),
            {name: x for name, x in report.items() if getattr(x, "shape", None) == ()},
            reduce and (lambda stacked: reduce(means(stacked))),
            moved,
        ), state

    return inner._replace(init=init, update=update)
