"""What the server does with BatchNorm's running statistics, beyond averaging them."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Tree, Variables
from fedfusion_jax.errors import require_count
from fedfusion_jax.round.stages import Proposal, Server, no_state
from fedfusion_jax.round.views import Broadcast

FREEZE_ROUND = 10

_WORTH_FREEZING = 0.04  # the share of a layer's variance that lies between clients
_SETTLED_ROUNDS = 2


def _pooled(proposal: Proposal) -> Variables:
    averaged, variances = proposal.variables, {}
    for layer in proposal.cohort.anatomy.norm_layers:
        if layer.mean and layer.variance:
            means = trees.at(proposal.cohort.models, layer.mean)
            between = proposal.reduce(jnp.square(means - trees.at(averaged, layer.mean)[None]))
            variances[layer.variance] = trees.at(averaged, layer.variance) + between
    return trees.with_leaves(averaged, variances)


def _pooled_unless(fixed: jax.Array, proposal: Proposal) -> Proposal:
    pooled = _pooled(proposal)
    stats = trees.select(fixed, proposal.cohort.start["batch_stats"], pooled["batch_stats"])
    return proposal._replace(variables={**pooled, "batch_stats": stats})


def pooled_statistics() -> Server:
    """Adds the variance of the clients' means to the variance, by the law of total variance."""
    return Server(
        no_state, lambda given, state, key: (given._replace(variables=_pooled(given)), state)
    )


def frozen_statistics(freeze_round: int = FREEZE_ROUND) -> Server:
    """Pools the statistics, and fixes them from `freeze_round` (FixBN, arXiv 2303.06530).

    Clients then normalise with them, and go on measuring their own.
    """
    require_count("freeze_round", freeze_round)

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        return _pooled_unless(proposal.cohort.round >= freeze_round, proposal), state

    def send(broadcast: Broadcast, state: Tree) -> Broadcast:
        return broadcast._replace(frozen=broadcast.round >= freeze_round)

    return Server(no_state, update, send)


def _is_settled(proposal: Proposal) -> jax.Array:
    """Whether clients' statistics differ much, and by twice what the pooled ones moved."""
    before, after = proposal.cohort.start, _pooled(proposal)
    between, drift = [jnp.zeros(())], [jnp.zeros(())]
    for layer in proposal.cohort.anatomy.norm_layers:
        if layer.mean and layer.variance:
            old, within, whole = (
                trees.at(x, layer.variance) + 1e-5 for x in (before, proposal.variables, after)
            )
            moved = trees.at(after, layer.mean) - trees.at(before, layer.mean)
            between.append((1 - within / whole).mean())
            drift.append((jnp.square(moved) / whole + jnp.square(jnp.log(whole / old) / 2)).mean())
    return jnp.array(between).max() > jnp.maximum(_WORTH_FREEZING, 2 * jnp.array(drift).max())


def settled_statistics() -> Server:
    """Pools the statistics, and fixes them if clients' own differ, once the pooled ones settle.

    Normalising with its own statistics hides from a client how it differs from the others, while
    fixed ones slow down features that are still moving. It reports `frozen`.
    """

    def update(proposal: Proposal, streak: jax.Array, key: jax.Array) -> tuple[Proposal, Tree]:
        fixed = streak >= _SETTLED_ROUNDS
        streak = jnp.where(fixed, streak, (streak + 1) * _is_settled(proposal))
        return _pooled_unless(fixed, proposal)._replace(report={"frozen": fixed}), streak

    def send(broadcast: Broadcast, streak: jax.Array) -> Broadcast:
        return broadcast._replace(frozen=streak >= _SETTLED_ROUNDS)

    return Server(lambda setup: jnp.zeros((), jnp.int32), update, send)
