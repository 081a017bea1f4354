"""Small operations on pytrees of arrays."""

import functools
import operator
from collections.abc import Collection, Mapping

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from fedfusion_jax.core.types import Path, Tree


def at(tree: Tree, path: Path) -> Tree:
    """What is at `path` in nested dictionaries."""
    return functools.reduce(operator.getitem, path, tree)


def with_leaves(tree: Tree, leaves: Mapping[Path, jax.Array]) -> Tree:
    """A copy of nested dictionaries with the arrays at some paths replaced."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaves.get(tuple(entry.key for entry in path), leaf), tree
    )


def overlay(tree: Tree, part: Tree) -> Tree:
    """Nested dictionaries with the arrays of `part`, which has some of their paths."""
    return with_leaves(tree, traverse_util.flatten_dict(part))


def without(tree: Tree, paths: Collection[Path]) -> Tree:
    """Nested dictionaries without the arrays at these paths. Those at the top stay, if empty."""
    flat = {p: x for p, x in traverse_util.flatten_dict(tree).items() if p not in paths}
    return {name: {} for name in tree} | traverse_util.unflatten_dict(flat) if paths else tree


def joined(tree: Tree, leaves: Mapping[Path, Tree]) -> Tree:
    """The reverse: nested dictionaries with these arrays too."""
    flat = traverse_util.flatten_dict(tree) | dict(leaves)
    return {name: {} for name in tree} | traverse_util.unflatten_dict(flat) if leaves else tree


def select(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def take(tree: Tree, rows: jax.Array | int) -> Tree:
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def all_finite(tree: Tree) -> jax.Array:
    # 0 · x is NaN just where x is not finite, and a sum is far quicker than `all` on a CPU.
    return jnp.isfinite(sum((jnp.sum(leaf * 0) for leaf in jax.tree.leaves(tree)), jnp.zeros(())))


def difference(one: Tree, other: Tree) -> Tree:
    """`one − other` as floats. Integers are subtracted first, so that large counts stay exact."""

    def between(a: jax.Array, b: jax.Array) -> jax.Array:
        if jnp.issubdtype(a.dtype, jnp.inexact):
            return a - b
        return (a.astype(int) - b.astype(int)).astype(jnp.float32)

    return jax.tree.map(between, one, other)


def distance(one: Tree, other: Tree) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(one, other))


def weighted_sum(weights: jax.Array, stacked: Tree) -> Tree:
    """Σ_k weights[k] · stacked[k], in full precision on every device."""

    def one(leaf: jax.Array) -> jax.Array:
        rows = leaf.reshape(len(leaf), -1)
        total = jnp.matmul(weights, rows, precision="highest")
        return total.reshape(leaf.shape[1:]).astype(leaf.dtype)

    return jax.tree.map(one, stacked)


def size_in_bytes(tree: Tree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
