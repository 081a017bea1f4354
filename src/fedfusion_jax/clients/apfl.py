"""APFL's client."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from fedfusion_jax.clients.step_length import distance_travelled
from fedfusion_jax.core.coupling import bind_mask
from fedfusion_jax.core.types import Model, Scalar, Setup, Tree, Variables
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.round.local import Hooks, Local
from fedfusion_jax.round.stages import Client
from fedfusion_jax.round.views import Reply

ALPHA = 0.5


def _mixed(own: Variables, shared: Variables, alpha: jax.Array) -> Variables:
    return {**own, "params": optax.incremental_update(own["params"], shared["params"], alpha)}


def _side(pair: Variables, name: str) -> Variables:
    return {collection: sides[name] for collection, sides in pair.items()}


def _paired(shared: Variables, own: Variables) -> Variables:
    return {name: {"shared": shared[name], "own": own[name]} for name in shared}


def _side_by_side(model: Model) -> Model:
    """The shared model and the mixture as one, which takes both their steps on each batch."""

    def train(pair: Variables, *batch: Any) -> tuple[Any, Variables]:
        shared, alpha = _side(pair, "shared"), pair["params"]["alpha"]
        first, changed = model.train(shared, *batch)
        second, own = model.train(_mixed(_side(pair, "own"), stop_gradient(shared), alpha), *batch)
        return (first, second), _paired(changed, own)

    def loss(outputs: Any, y: jax.Array, mask: jax.Array) -> jax.Array:
        shared, mixed = (bind_mask(model.loss, mask)(each, y) for each in outputs)
        return shared + (mixed - stop_gradient(mixed))  # whose value is the shared model's

    return model._replace(train=train, loss=loss)


def _optimizer(local: Local, adaptive: bool) -> optax.GradientTransformation:
    """The client's own for the two models, and plain steps at its rate, within [0, 1], for α."""
    plain = optax.chain(
        optax.sgd(lambda step: adaptive * distance_travelled(local, 1, step)),
        optax.stateless_with_tree_map(lambda move, alpha: jnp.clip(alpha + move, 0, 1) - alpha),
    )
    labels = {"shared": "model", "own": "model", "alpha": "alpha"}
    return optax.partition({"model": local.optimizer, "alpha": plain}, labels)


def mixing(alpha: Scalar = ALPHA, adaptive: bool = True) -> Client:
    """APFL: is scored with α·v + (1 − α)·w, where v is its own model and w the global one.

    Each step moves w on its own loss, and v and, if `adaptive`, α on the loss of the mixture.
    """
    require_range("alpha", alpha, 0, 1, closed=True)

    def init(setup: Setup) -> Tree:
        return {"own": setup.variables, "alpha": jnp.asarray(alpha, jnp.float32)}

    def update(variables: Variables, state: Tree, local: Local) -> tuple[Reply, Tree]:
        pair = _paired(variables, state["own"])
        pair["params"]["alpha"] = state["alpha"]
        if local.trainer.hooks != Hooks():
            raise InputError("APFL takes steps of its own, so it takes no other client.")
        local = local.replace(trainer=local.trainer._replace(optimizer=_optimizer(local, adaptive)))
        reply = local.train(pair, model=_side_by_side(local.model))
        learnt = reply.model["params"]["alpha"]
        state = {"own": _side(reply.model, "own"), "alpha": learnt}
        return reply._replace(model=_side(reply.model, "shared"), report={"alpha": learnt}), state

    return Client(
        init, update, lambda shared, state, _: _mixed(state["own"], shared, state["alpha"])
    )
