"""Telling from BatchNorm's statistics whether clients should normalise with their own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import NormLayer, Path, Tree
from fedfusion_jax.fusion import screening
from fedfusion_jax.round.stages import Proposal, Server
from fedfusion_jax.round.views import Broadcast, Cohort

_BEGIN, _END = 0.02, 0.005  # the first is higher, since long steps make even like clients differ
_FRESH = 0.3  # a round's share in the global statistics
_EPSILON = 1e-5


def _joined(tree: Tree, paths: list[Path], rows: int) -> jax.Array:
    """`(rows, channels of all layers)`, since each operation takes time to compile."""
    return jnp.hstack([trees.at(tree, path).reshape(rows, -1) for path in paths])


def _measured(cohort: Cohort, paths: list[Path], kept: jax.Array) -> jax.Array:
    """What each client measured, given that its running average `kept` a share of what was sent."""
    sent, running = _joined(cohort.start, paths, 1), _joined(cohort.models, paths, len(kept))
    return sent + (running - sent) / (1 - kept)


def _pooled(proposal: Proposal, layers: list[NormLayer]) -> tuple[dict[Path, jax.Array], jax.Array]:
    """The next statistics, and the largest share of a layer's variance that is between clients."""
    cohort, momenta = proposal.cohort, dict(proposal.cohort.anatomy.momenta)
    paths = [[layer.statistics[at] for layer in layers] for at in (0, 1)]
    widths = [trees.at(cohort.start, path).size for path in paths[0]]
    momentum = np.repeat([momenta.get(layer.name, 0.0) for layer in layers], widths)
    kept = jnp.power(momentum[None], jnp.maximum(cohort.steps, 1)[:, None])
    sent = [_joined(cohort.start, own, 1)[0] for own in paths]
    means, variances = (_measured(cohort, own, kept) for own in paths)

    # A client whose inputs are in other units must not set the scale for all.
    shifts, variances = means - sent[0][None], jnp.where(variances > 0, variances, sent[1][None])
    factors = screening.restraints((shifts**2 + variances).sum(1), cohort.present)[:, None]
    shifts, variances = (jnp.nan_to_num(x) for x in (shifts * factors**0.5, variances * factors))
    shift = proposal.reduce(shifts)
    between = proposal.reduce(jnp.square(shifts - shift[None]))
    variance = proposal.reduce(variances) + between

    ends, fresh = np.cumsum(widths)[:-1], jnp.maximum(_FRESH, 1 / cohort.round)
    pooled = optax.incremental_update([sent[0] + shift, variance], sent, fresh)
    leaves = {
        path: values.reshape(trees.at(cohort.start, path).shape)
        for own, joined in zip(paths, pooled, strict=True)
        for path, values in zip(own, jnp.split(joined, ends), strict=True)
    }
    shares = [x.mean() for x in jnp.split(between / (variance + _EPSILON), ends)]
    return leaves, jnp.array(shares).max()


def shared_statistics() -> Server:
    """Pools the statistics, and has clients train on them for as long as their own disagree.

    Sharing begins when over 2% of some layer's variance lies between the clients, beyond the 1/n
    that samples of n examples differ by, and ends under 0.5%. It reports that share as
    `disagreement`, and `frozen`.
    """

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        cohort, report = proposal.cohort, dict(state)
        if layers := [layer for layer in cohort.anatomy.norm_layers if layer.statistics[1:]]:
            leaves, share = _pooled(proposal, layers)
            report["disagreement"] = share - proposal.reduce(1 / jnp.maximum(cohort.sizes, 1))
            state = {"frozen": report["disagreement"] > jnp.where(state["frozen"], _END, _BEGIN)}
            variables = trees.with_leaves(proposal.variables, leaves)
            proposal = proposal._replace(variables=optax.tree.cast_like(variables, cohort.start))
        return proposal._replace(report=report), state

    def send(broadcast: Broadcast, state: Tree) -> Broadcast:
        return broadcast._replace(frozen=state["frozen"])

    return Server(lambda setup: {"frozen": jnp.zeros((), bool)}, update, send)
