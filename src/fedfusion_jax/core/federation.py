"""The data of a federation, as the jitted functions take it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from flax import struct

from fedfusion_jax.core.profiles import Profiles
from fedfusion_jax.errors import InputError

if TYPE_CHECKING:
    from fedfusion_jax.data.encoding.target import TargetScale


class Examples(struct.PyTreeNode):
    """Examples stored once, and who holds them.

    Client `k` holds rows `index[start[k] : start[k] + size[k]]`. The clients' runs follow each
    other from position 0, and rows that nobody holds come last, so no shape depends on the split.
    """

    x: jax.Array  # (examples, ...): uint8 pixels, int32 token ids or float32 features
    y: jax.Array  # (examples,) int32 classes, or as `Dataset` has them for another task
    index: jax.Array  # (examples,) int32
    start: jax.Array  # (clients,) int32
    size: jax.Array  # (clients,) int32

    def take(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A model's inputs, and their labels."""
        return as_inputs(self.x.at[rows].get(mode="clip")), self.y.at[rows].get(mode="clip")

    @property
    def owners(self) -> jax.Array:
        """`(examples,)`: each row's client, or the number of clients if nobody holds it."""
        ends = jnp.zeros_like(self.index).at[self.start + self.size].add(1, mode="drop")
        return ends.at[self.index].set(jnp.cumsum(ends))


class FederatedData(struct.PyTreeNode):
    """Training and test examples, dealt to clients. `federate` builds one."""

    train: Examples
    test: Examples
    label_counts: jax.Array  # (clients, classes) int32, of the training examples
    unseen: jax.Array | None = None  # (test examples,) bool: those of held-out clients
    task: str = struct.field(pytree_node=False, default="classification")
    """A key of `TASKS`. One without classes counts every example in a single class."""
    vocabulary_size: int | None = struct.field(pytree_node=False, default=None)  # for next-token
    target: "TargetScale | None" = struct.field(pytree_node=False, default=None)
    """For regression, the scale of a model's outputs. `train.y` and `test.y` keep their units."""
    fitted: bool = struct.field(pytree_node=False, default=False)
    """Whether the examples' encoding was fitted to them, which a private run cannot have."""
    profiles: Profiles | None = None  # the clients' devices, for a run with a clock

    @staticmethod
    def stack(federations: Sequence["FederatedData"]) -> tuple["FederatedData", "FederatedData"]:
        """Several partitions of one data set as one argument for `jax.vmap`, and its `in_axes`.

        An array that they share, as they do the features unless a partition changes them, is
        not copied.
        """
        kinds = {str(jax.tree.map(jnp.shape, data)) for data in federations}
        if len(kinds) != 1:
            raise InputError("stack needs partitions of one data set into equally many clients.")

        def axis(first: jax.Array, *others: jax.Array) -> int | None:
            return None if all(other is first for other in others) else 0

        def join(*arrays: jax.Array) -> jax.Array:
            return arrays[0] if axis(*arrays) is None else jnp.stack(arrays)

        return jax.tree.map(join, *federations), jax.tree.map(axis, *federations)

    @property
    def clients(self) -> int:
        return self.label_counts.shape[-2]

    @property
    def classes(self) -> int:
        return self.label_counts.shape[-1]

    def class_counts(self) -> jax.Array:
        """Return the `(classes,)` counts of the training examples that the clients hold."""
        return self.label_counts.sum(0)

    def pooled(self) -> "FederatedData":
        """The same, with one client that holds all the clients' training examples."""
        start, size = self.train.start[:1], self.train.size.sum(keepdims=True)
        counts = self.label_counts.sum(0, keepdims=True)
        return self.replace(train=self.train.replace(start=start, size=size), label_counts=counts)


def as_inputs(x: jax.Array) -> jax.Array:
    """What a model is given: uint8 pixels are divided by 255, and anything else is unchanged."""
    return x.astype(jnp.float32) * (1 / 255) if x.dtype == jnp.uint8 else x
