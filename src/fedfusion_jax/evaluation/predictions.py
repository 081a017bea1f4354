"""Passes of the global model, or of the clients' own, over the test examples."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.objective import aligned, in_units
from fedfusion_jax.core.types import Model, Tree, Variables
from fedfusion_jax.round.batches import Shard
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.placement import Placement

if TYPE_CHECKING:
    from fedfusion_jax.data.encoding.target import TargetScale

MOST_KEPT = 2**21
"""Up to so many outputs are kept between passes. More are computed again, a batch at a time."""

Measure = Callable[[jax.Array, jax.Array], Tree]
"""`(outputs, rows) -> values`, with a leading axis over the batch."""

Pass = Callable[[Measure], Tree]
"""`(measure) -> values`, with a leading axis over the test examples."""


def predict(model: Model, variables: Variables, test: Examples, rows: jax.Array) -> jax.Array:
    x, y = test.take(rows)
    return aligned(model.predict(variables, x), y)


def by_global_model(
    model: Model, variables: Variables, test: Examples, placement: Placement, batch_size: int
) -> Pass:
    examples = len(test.y)
    each = -(-examples // placement.count)
    batches = -(-each // batch_size)
    shape = (placement.count, batches, -(-each // batches))
    table = placement.mine(jnp.minimum(jnp.arange(math.prod(shape)), examples - 1).reshape(shape))

    def run(measure: Measure) -> Tree:
        values = jax.lax.map(
            lambda rows: measure(predict(model, variables, test, rows), rows), table
        )
        return jax.tree.map(lambda v: jax.lax.collapse(v, 0, 2)[:examples], placement.join(values))

    return run


def by_own_models(clients: Clients, shared: Pass, placement: Placement) -> Pass:
    """Each example under its client's own model. One that nobody holds is left to `shared`."""
    model, test = clients.algorithm.model, clients.data.test

    def run(measure: Measure) -> Tree:
        def score(values: Tree, client: jax.Array) -> tuple[Tree, None]:
            variables = clients.own_model(client)

            def enter(values: Tree, rows: jax.Array, mask: jax.Array) -> Tree:
                new = measure(predict(model, variables, test, rows), rows)
                return jax.tree.map(lambda everyone, own: everyone.at[rows].set(own), values, new)

            return Shard.of(test, client).fold(enter, values), None

        def choose(own: jax.Array, other: jax.Array) -> jax.Array:
            held = (test.owners < len(test.size)).reshape(-1, *[1] * (own.ndim - 1))
            return jnp.where(held, own.astype(other.dtype), other)

        others, slots = shared(measure), placement.mine(placement.deal(test.size))
        own = jax.lax.scan(score, jax.tree.map(jnp.zeros_like, others), slots)[0]
        return jax.tree.map(choose, placement.total(own), others)

    return run


def with_units(run: Pass, target: "TargetScale") -> Pass:
    """`run`, with a regression's outputs in the units of the test targets."""
    return lambda measure: run(lambda outputs, rows: measure(in_units(outputs, target), rows))


def kept_if_small(run: Pass, size: int) -> Pass:
    """`run`, which predicts only once if the `size` of all its outputs allows."""
    if size > MOST_KEPT:
        return run
    outputs = run(lambda outputs, rows: outputs)
    return lambda measure: measure(outputs, jnp.arange(len(outputs)))
