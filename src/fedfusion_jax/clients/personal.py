"""Clients that are scored with models of their own."""

import jax
import jax.numpy as jnp

from fedfusion_jax.clients.proximal import proximal
from fedfusion_jax.core.types import Scalar, Tree, Variables
from fedfusion_jax.errors import require_count, require_range
from fedfusion_jax.round.local import Hooks, Local, Step
from fedfusion_jax.round.stages import Client
from fedfusion_jax.round.views import Reply

PULL, HEAD_EPOCHS, TUNING_EPOCHS = 0.1, 2, 1


def tethered(pull: Scalar = PULL) -> Client:
    """Ditto: also trains a model v of its own on its loss + λ/2·‖v − w‖², where λ is `pull`."""
    require_range("pull", pull, 0)

    def update(variables: Variables, own: Variables, local: Local) -> tuple[Reply, Variables]:
        return local.train(variables), local.train(own, proximal(pull)).model

    return Client(lambda setup: setup.variables, update, lambda variables, own, local: own)


def _moving(head: bool, hooks: Hooks) -> Hooks:
    """With `hooks`, moves only the arrays that the client keeps, or only the others."""

    def update(updates: Tree, local: Step) -> Tree:
        def one(keys: Tree, leaf: jax.Array) -> jax.Array:
            kept = ("params", *(entry.key for entry in keys)) in local.anatomy.local
            return leaf if kept == head else jnp.zeros_like(leaf)

        return jax.tree.map_with_path(one, hooks.update(updates, local))

    return hooks._replace(update=update)


def head_first(head_epochs: int = HEAD_EPOCHS) -> Client:
    """FedRep: trains the arrays that it keeps, and then, with those fixed, the shared ones.

    A client that has not trained yet fits its head before it is scored.
    """
    require_count("head_epochs", head_epochs)

    def fitted(variables: Variables, local: Local, epochs: int | jax.Array) -> Variables:
        return local.train(variables, Client(hooks=_moving(True, Hooks())), epochs).model

    def update(variables: Variables, new: Tree, local: Local) -> tuple[Reply, Tree]:
        body = local.replace(
            trainer=local.trainer._replace(hooks=_moving(False, local.trainer.hooks))
        )
        return body.train(fitted(variables, local, head_epochs)), jnp.zeros_like(new)

    return Client(
        lambda setup: jnp.ones((), bool),
        update,
        lambda variables, new, local: fitted(variables, local, new * head_epochs),
    )


def fine_tuning(epochs: int = TUNING_EPOCHS) -> Client:
    """Is scored with the global model after `epochs` more on its own examples."""
    require_count("epochs", epochs)
    return Client(personalise=lambda shared, _, local: local.train(shared, Client(), epochs).model)
