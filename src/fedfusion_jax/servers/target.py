"""Moving the model's output from the class shares that it was taught to those that it is for."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import traverse_util

from fedfusion_jax.aggregators.estimates import NAME, distributions
from fedfusion_jax.core import trees
from fedfusion_jax.core.representation import get_output_bias
from fedfusion_jax.core.types import Setup, Tree, Variables
from fedfusion_jax.errors import InputError, refuse_idle
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.stages import Proposal, Server
from fedfusion_jax.round.views import Broadcast, Cohort
from fedfusion_jax.tasks import has_classes

POPULATION, BALANCED = "population", "balanced"
ADJUSTMENT = "adjustment"
"""Under this name a client reports how much of its own class shares its loss allowed for."""
CLASS_SHARES = "class_shares"
"""The extra that holds the population's class shares, if there is no output bias to shift."""

Target = str | Sequence[float]

_FRESH = 0.3  # a round's share in what the model counts as having been taught
_DOUBT = 0.02  # the share of an estimated mix that is spread over all classes
_ITERATIONS = 20


def _widened(values: jax.Array, width: int, mode: str = "constant") -> jax.Array:
    """`values` with `width` entries on their last axis, as a model may have outputs to spare."""
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])], mode)


def shifted(logits: Any, shifts: jax.Array) -> jax.Array:
    """`logits` plus `shifts`, whose last axis has one for each class."""
    if logits.ndim < shifts.ndim or logits.shape[-1] == 1:  # one logit, for class 1
        return logits + (shifts[..., -1] - shifts[..., 0]).reshape(logits.shape)
    return logits + _widened(shifts, logits.shape[-1], "minimum")


def _plus(variables: Variables, sign: int, added: Tree) -> Variables:
    flat = traverse_util.flatten_dict(added).items()
    return trees.with_leaves(variables, {p: trees.at(variables, p) + sign * x for p, x in flat})


def _shares(counts: jax.Array) -> jax.Array:
    return counts / counts.sum(-1, keepdims=True)


def _given_shares(target: Target) -> np.ndarray:
    try:
        shares = np.array(target.split("+") if isinstance(target, str) else target, float)
    except (TypeError, ValueError):
        shares = np.zeros(0)
    if shares.ndim != 1 or len(shares) < 2 or not (np.isfinite(shares) & (shares > 0)).all():
        raise InputError(
            f"target must be {POPULATION}, {BALANCED}, none, or a positive share for each class, "
            f"as in 0.9+0.1, not {target!r}."
        )
    return shares


def _mixes(cohort: Cohort, pool: jax.Array) -> jax.Array:
    """`(cohort, classes)`: each client's class shares, as well as the server knows them.

    Estimates tell how clients differ, but not how rare a class is. So each class is scaled until
    they add up to the `pool`'s shares. Without estimates, every client counts as the pool.
    """
    if NAME not in cohort.remembered:
        return jnp.broadcast_to(pool, (len(cohort.ids), len(pool)))
    estimates = cohort.remembered[NAME]
    own, known = estimates.of(cohort.ids), estimates.of(estimates.recent)
    mixes, others = (x.mixes + _DOUBT / len(pool) for x in (own, known))

    def rescale(_: jax.Array, scales: jax.Array) -> jax.Array:
        total = _shares((known.steps + 1e-9) @ _shares(others * scales[None]))
        return _shares(scales * pool / total)

    return _shares(mixes * jax.lax.fori_loop(0, _ITERATIONS, rescale, pool)[None])


def targeted(target: Target = POPULATION) -> Server:
    """Shifts the output's bias, so that the model's probabilities hold for `target`'s class shares.

    The shift is the log of those shares, less the log of the shares that the weighted cohorts have
    taught the model. Clients train without it. The server asks once for the class counts of all
    clients together, and never for those of any one.

    An output layer without a bias cannot be shifted. The clients are then sent the population's
    shares, and those that adjust their logits do so relative to them.

    Args:
      target: `"population"` for the training examples of all clients together, `"balanced"`,
        or a share for each class.
    """
    name = target if isinstance(target, str) and target in (POPULATION, BALANCED) else None
    given = None if name else _given_shares(target)

    def init(setup: Setup) -> Tree:
        anatomy, path = setup.anatomy, get_output_bias(setup.anatomy)
        if not (has_classes(anatomy.task) and path and path not in anatomy.local):
            if name != POPULATION:
                refuse_idle(
                    "target needs a task with classes, and an output layer with a bias that all "
                    "clients train together. Leave it out."
                )
            if has_classes(anatomy.task) and anatomy.output_layer and not path:
                return {CLASS_SHARES: jnp.zeros(max(setup.output_shape[1], 2), "float32")}
            return {}
        bias = trees.at(setup.variables, path)
        state = {k: jnp.zeros(max(bias.size, 2), "float32") for k in ("wanted", "pool", "taught")}
        return state | {"added": traverse_util.unflatten_dict({path: jnp.zeros_like(bias)})}

    def begun(cohort: Cohort, state: Tree) -> Tree:
        wanted = pool = cohort.class_counts()
        if given is not None and len(given) != len(pool):
            raise InputError(
                f"target has {len(given)} shares, but the data has {len(pool)} classes. Give one "
                f"for each, in the order of the classes."
            )
        if name != POPULATION:
            wanted = jnp.ones(len(pool)) if given is None else jnp.asarray(given)
        # A class without examples gets a tiny share, so that the logarithms are finite.
        wanted, pool = (
            jnp.maximum(_widened(_shares(x.astype("float32")), len(state["pool"])), 1e-7)
            for x in (wanted, pool)
        )
        return state | {"wanted": wanted, "pool": pool, "taught": wanted}

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        if not state:
            return proposal, state
        cohort = proposal.cohort
        if CLASS_SHARES in state:
            shares = _shares(cohort.class_counts().astype("float32"))
            return proposal, {CLASS_SHARES: _widened(shares, len(state[CLASS_SHARES]))}
        state = jax.lax.cond(state["pool"].any(), lambda: state, lambda: begun(cohort, state))
        left = 1 - cohort.reports.get(ADJUSTMENT, jnp.zeros(len(cohort.ids)))
        taught = _shares(proposal.reduce(_shares(_mixes(cohort, state["pool"]) ** left[:, None])))
        taught = optax.incremental_update(taught.astype("float32"), state["taught"], _FRESH)
        shifts = jnp.log(state["wanted"] / taught)
        added = jax.tree.map(lambda x: shifted(0 * x, shifts).astype(x.dtype), state["added"])
        variables = _plus(proposal.variables, 1, added)
        return proposal._replace(variables=variables), state | {"taught": taught, "added": added}

    def send(broadcast: Broadcast, state: Tree) -> Broadcast:
        if CLASS_SHARES in state:
            return broadcast._replace(extras={**broadcast.extras, **state})
        return broadcast._replace(variables=_plus(broadcast.variables, -1, state.get("added", {})))

    return Server(init, update, send, discloses="the class counts of all clients together")


def with_estimates(algorithm: Algorithm) -> Algorithm:
    """`algorithm` with a server that estimates the clients' label mixes, unless a part does."""
    added = () if NAME in algorithm.memories else (distributions(False),)
    server = algorithm.server._replace(remembers=algorithm.server.remembers + added)
    return algorithm._replace(server=server)


def has_target(server: Tree) -> bool:
    """Whether the server with this state moves its model's output bias to a target."""
    return isinstance(server, dict) and "added" in server.get("target", {})


def compute_client_shifts(server: Tree, label_counts: jax.Array) -> jax.Array:
    """Return the `(clients, classes)` shifts of the logits to each client's class shares.

    The model is taken to hold for the target in the `server` state or, without one, for all
    clients together. A client's counts are padded with one example for each class, distributed by
    those shares, so that a few examples rule no class out.
    """
    shares = server["target"]["wanted"] if has_target(server) else _shares(label_counts.sum(0))
    padding = shares[None] * label_counts.shape[1]
    return jnp.where(padding > 0, jnp.log1p(_widened(label_counts, padding.size) / padding), 0)


def own_shifts(server: Tree, label_counts: jax.Array) -> jax.Array | None:
    """`compute_client_shifts` if the `server` state has a target, and else None."""
    return compute_client_shifts(server, label_counts) if has_target(server) else None
