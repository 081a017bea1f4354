"""From a cohort's replies to the model that the server is handed."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.stages import Aggregate, Aggregator, Proposal, SumAggregator
from fedfusion_jax.round.views import Cohort, HiddenCohort, Total

AnyAggregator = Aggregator | SumAggregator


def _is_inexact(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def terms(
    aggregator: AnyAggregator,
    state: Tree,
    start: Variables,
    model: Variables,
    message: Any,
    size: jax.Array,
    staleness: jax.Array,
) -> Tree:
    """What one client adds to the round's sums: its update by its weight, and its message."""
    update, weight = dict[str, Any](), jnp.zeros(())
    if isinstance(aggregator, SumAggregator):
        update = trees.difference(model, start)
        weight = aggregator.weight(size) * aggregator.discount(staleness)
        if aggregator.private:  # an integer, such as a count of steps, would tell the client's size
            update = jax.tree.map(lambda x, like: x * _is_inexact(like), update, start)
        if aggregator.prepare:
            update, message = aggregator.prepare(update, message, state)
    weight = jnp.where(size > 0, weight, 0)
    return optax.tree.scale(weight, update), optax.tree.scale(size > 0, message)


def _sums(aggregator: AnyAggregator, state: Tree, cohort: Cohort, weights: jax.Array) -> Tree:
    """The sum of the `terms` of a cohort whose models are at hand."""
    if isinstance(aggregator, SumAggregator) and aggregator.prepare:
        own = functools.partial(terms, aggregator, state, cohort.start)
        each = jax.vmap(own)(cohort.models, cohort.messages, cohort.sizes, cohort.staleness)
        return jax.tree.map(lambda x: x.sum(0), each)
    # As a product with the models, so that clusters need no copy of them each.
    models = trees.weighted_sum(weights, optax.tree.cast(cohort.models, jnp.float32))
    update = jax.tree.map(lambda total, start: total - weights.sum() * start, models, cohort.start)
    return update, trees.weighted_sum(cohort.present * 1.0, cohort.messages)


def _checked(verdict: Aggregate, cohort: Cohort) -> Aggregate:
    if jnp.shape(verdict.weights) != cohort.ids.shape:
        raise InputError(
            f"An aggregator must return one weight per client, shape {cohort.ids.shape}, but it "
            f"returned shape {jnp.shape(verdict.weights)}."
        )
    if unknown := set(verdict.update or ()) - set(cohort.start):
        raise InputError(
            f"An aggregator's update has the layout of cohort.start, as in {{'params': ...}}, but "
            f"it has {min(unknown)!r} at its top."
        )
    weights = jnp.where(cohort.present, verdict.weights, 0)
    return verdict._replace(weights=jnp.where(cohort.present, weights / weights.sum(), 0))


def _as_model(verdict: Aggregate, cohort: Cohort, reduce: Any) -> Variables:
    """Integers, such as a count of steps, move by whole numbers: a float would lose a large one."""

    def moved(start: jax.Array, change: jax.Array) -> jax.Array:
        return start + (change if _is_inexact(start) else jnp.round(change).astype(int))

    def reduced(start: jax.Array, stacked: jax.Array) -> jax.Array:
        if _is_inexact(start):
            return reduce(stacked)
        return moved(start, reduce(trees.difference(stacked, start[None])))

    def combined(name: str) -> Tree:
        if verdict.update and name in verdict.update:
            return jax.tree.map(moved, cohort.start[name], verdict.update[name])
        if name == "params" and not verdict.reduce:
            return cohort.average(verdict.weights)
        return jax.tree.map(reduced, cohort.start[name], cohort.models[name])

    return optax.tree.cast_like({name: combined(name) for name in cohort.start}, cohort.start)


def aggregate(
    aggregator: AnyAggregator,
    cohort: Cohort,
    sums: Tree | None,
    current: Variables,
    state: Tree,
    key: jax.Array,
) -> tuple[Proposal, jax.Array, Tree]:
    """What the server is handed, the clients' weights, and the aggregator's next state.

    `sums` is the sum of the clients' `terms`, if that was taken as they trained.
    """
    if isinstance(aggregator, SumAggregator):
        whole = jnp.where(cohort.present, aggregator.weight(cohort.sizes), 0)
        weights = whole * aggregator.discount(cohort.staleness)
        update, message = sums or _sums(aggregator, state, cohort, weights)
        facts = cohort.start, cohort.round, cohort.anatomy, cohort.population, cohort.asked
        total, state = aggregator.update(Total(update, message, whole.sum(), *facts), state, key)
        mean = optax.tree.scale(1 / total.weight, total.update)
        if aggregator.private:
            mean = jax.tree.map(lambda x, like: x * _is_inexact(like), mean, cohort.start)
        verdict, message = Aggregate(weights, total.report, update=mean), total.message
        is_mean = not aggregator.private
    else:
        verdict, state = aggregator.update(cohort, state, key)
        message = (sums or _sums(aggregator, state, cohort, cohort.shares))[1]
        is_mean = not (verdict.reduce or verdict.update)
    verdict = _checked(verdict, cohort)
    reduce = verdict.reduce or functools.partial(trees.weighted_sum, verdict.weights)
    variables, weights = _as_model(verdict, cohort, reduce), verdict.weights
    proposal = Proposal(
        variables, current, cohort, reduce, weights if is_mean else None, message, verdict.report
    )
    if aggregator.private:
        hidden: Any = HiddenCohort(cohort)
        proposal = proposal._replace(cohort=hidden, reduce=lambda stacked: hidden.shares)
    return proposal, weights, state
