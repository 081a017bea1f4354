"""What one round hands to the next, and what it tells the caller."""

from typing import Any

import jax
from flax import struct

from fedfusion_jax.core.types import Anatomy, Tree, Variables


class State(struct.PyTreeNode):
    """Everything that one round hands to the next."""

    variables: Variables
    server: Tree  # the states of the stages that run on the server
    clients: Tree  # leaves are (clients, ...); there are none for stateless clients
    round: jax.Array  # () int32: rounds done
    key: jax.Array
    anatomy: Anatomy = struct.field(pytree_node=False)
    secret: jax.Array | None = None  # of a private run; see `round.secret`


class Info(struct.PyTreeNode):
    """What a round reports. An entry of `report` is an attribute too, as in `info.allocations`."""

    round: jax.Array  # () counted from 1
    clients: jax.Array  # (cohort,) ids, ascending; -1 is all clients pooled
    weights: jax.Array  # (cohort,)
    train_loss: jax.Array  # () mean over the examples trained on
    dropped: jax.Array  # () clients left out for non-finite values
    outsized: jax.Array  # () a client whose update is hundreds of times too long, or -1
    diverged: jax.Array  # () bool: no finite client, or a non-finite global model
    report: dict[str, Any]  # from every part; the clients' are means over the cohort

    def __getattr__(self, name: str) -> Any:
        named = {**vars(self).get("report", {}), **vars(self).get("metrics", {})}
        if name not in named:
            raise AttributeError(f"This algorithm reports no {name}, only {sorted(named)}.")
        return named[name]


class History(Info):
    """`Info` and test metrics, with a leading axis over rounds. Skipped evaluations are NaN."""

    evaluated: jax.Array
    metrics: dict[str, jax.Array]
    """Each is an attribute too: `test_NAME` for each metric, `unseen_NAME` if clients are held
    out, `class_accuracy`, and `client_NAME_weighted`, `_mean` and `_worst` for the main one."""

    def to_frame(self, *axes: str) -> Any:
        """A pandas frame with a row for each round. `axes` names those that `jax.vmap` added."""
        from fedfusion_jax.simulation.frames import history_frame  # pandas is slow to import

        return history_frame(self, axes)
