"""Many small arrays as one for each type.

XLA compiles a kernel for every array that a loop stores, picks from or gathers. A round reports
dozens, so the program carries them packed, and the host takes them apart.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from fedfusion_jax.core.types import Tree


class Packed(struct.PyTreeNode):
    """A tree of arrays. Whatever is done to the buffers may add leading axes to them."""

    buffers: dict[str, jax.Array]  # by type
    structure: Tree = struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = struct.field(pytree_node=False)

    @classmethod
    def of(cls, tree: Tree) -> "Packed":
        leaves, structure = jax.tree.flatten(jax.tree.map(jnp.asarray, tree))
        kinds = sorted({x.dtype.name for x in leaves})
        buffers = {k: jnp.concatenate([x.ravel() for x in leaves if x.dtype == k]) for k in kinds}
        return cls(buffers, structure, tuple((x.shape, x.dtype) for x in leaves))

    def plain(self) -> tuple[dict[str, jax.Array], Tree]:
        """The buffers, and the tree with empty arrays whose further axes are the real ones'."""
        empty = [jnp.zeros((0, *shape), dtype) for shape, dtype in self.leaves]
        return self.buffers, self.structure.unflatten(empty)


def unpack(buffers: dict[str, jax.Array], empty: Tree) -> Tree:
    """The tree on the host, from `Packed.plain`. Its arrays are views of the buffers."""
    rest = {kind: np.asarray(buffer) for kind, buffer in buffers.items()}

    def following(like: jax.Array) -> np.ndarray:
        kind, shape = like.dtype.name, like.shape[1:]
        own, rest[kind] = np.split(rest[kind], [math.prod(shape)], -1)
        return own.reshape(*own.shape[:-1], *shape)

    return jax.tree.map(following, empty)
