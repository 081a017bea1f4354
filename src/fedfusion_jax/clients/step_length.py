"""Measuring the clients' optimiser, so that no rule has to be told its settings a second time."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.local import Local, optimizer_step

_ACCUMULATORS = (optax.MultiStepsState, optax.ApplyEvery)


def _is_schedule(state: Tree) -> bool:
    return getattr(state, "_fields", ()) == ("count",)  # as both of optax's kinds are


def distance_travelled(
    local: Local, steps: jax.Array | int, first: jax.Array | int = 0, **values: Any
) -> jax.Array:
    """How far `steps` steps move a parameter whose gradient is always 1, from a fresh state.

    For SGD, one step gives the learning rate η, and τ steps with momentum ρ give η times FedNova's
    normaliser (τ − ρ(1 − ρ^τ)/(1 − ρ))/(1 − ρ). The optimiser's own schedules begin at `first`.
    The `values` are for an optimiser that asks for the loss.
    """
    zeros = jax.tree.map(lambda leaf: jnp.zeros((1,) * leaf.ndim, leaf.dtype), local.start)
    ones, optimizer = jax.tree.map(jnp.ones_like, zeros), local.optimizer

    def begin(part: Tree) -> Tree:
        if isinstance(part, _ACCUMULATORS) and isinstance(steps, int):
            raise InputError(
                "SCAFFOLD and APFL need the learning rate of each step, and an optimiser that "
                "accumulates gradients has none. Raise batch_size instead."
            )
        return part._replace(count=part.count + first) if _is_schedule(part) else part

    def step(_: jax.Array, carry: Tree) -> Tree:
        state, distance = carry
        updates, state = optimizer_step(optimizer, ones, state, zeros, lambda *_: ones, **values)
        return state, distance - optax.tree.sum(updates) / len(jax.tree.leaves(updates))

    fresh = optimizer.init(zeros)
    state = jax.tree.map(
        begin, fresh, is_leaf=lambda x: _is_schedule(x) or isinstance(x, _ACCUMULATORS)
    )
    return jax.lax.fori_loop(0, steps, step, (state, jnp.zeros(())))[1]
