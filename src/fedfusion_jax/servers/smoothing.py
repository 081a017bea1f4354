"""A moving average of the models."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core.types import Scalar, Setup, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.stages import Proposal, Server
from fedfusion_jax.round.views import Broadcast

SMOOTHING = 0.7

_SPANS = 8  # a growing average looks back over the rounds so far, divided by this


def _averaged(collection: str, fresh: Callable[[jax.Array], Scalar]) -> Server:
    """Averages one collection, in which round t's iterate has the weight `fresh(t)`."""

    def init(setup: Setup) -> Tree:
        first = setup.variables[collection]
        return jax.tree.map(jnp.copy, dict.fromkeys(("iterate", "mean"), first))

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        iterate, past = proposal.variables[collection], proposal.current[collection]
        mean = optax.incremental_update(iterate, past, fresh(proposal.cohort.round))
        mean = optax.tree.cast_like(mean, iterate)
        state = {"iterate": iterate, "mean": mean}
        return proposal._replace(variables={**proposal.variables, collection: mean}), state

    def send(broadcast: Broadcast, state: Tree) -> Broadcast:
        def one(given: jax.Array, mean: jax.Array, iterate: jax.Array) -> jax.Array:
            if not jnp.issubdtype(mean.dtype, jnp.inexact):  # a count of steps, say
                return iterate
            # XLA may compute the average twice, and round it differently.
            slack = 8 * jnp.finfo(mean.dtype).eps * (jnp.abs(mean) + jnp.abs(iterate))
            return jnp.where(jnp.abs(given - mean) <= slack, iterate, given)

        sent = jax.tree.map(one, broadcast.variables[collection], state["mean"], state["iterate"])
        return broadcast._replace(variables={**broadcast.variables, collection: sent})

    return Server(init, update, send)


def smoothed(smoothing: Scalar, first_round: int = 1) -> Server:
    """Makes the global model a moving average of the iterates, with `smoothing` on the past.

    Clients train the iterate. If the caller replaces the global model, they train that instead.
    """
    require_range("smoothing", smoothing, 0, 1)
    return _averaged("params", lambda now: jnp.where(now >= first_round, 1 - smoothing, 1))


def gradually_smoothed(smoothing: Scalar, first_round: int = 1) -> dict[str, Server]:
    """The parts of `smoothed` for a server that takes long steps from the start, as muon does.

    The weight on the past grows to `smoothing` with the rounds, so that a short run does not lag.
    BatchNorm's statistics are averaged too, since the latest do not fit the averaged parameters.
    """
    require_range("smoothing", smoothing, 0, 1)

    def fresh(now: jax.Array) -> jax.Array:
        return jnp.maximum(1 - smoothing, _SPANS / (_SPANS + jnp.maximum(now - first_round, 0)))

    return {
        "smoothing": _averaged("params", fresh),
        "smoothed_statistics": _averaged("batch_stats", fresh),
    }
