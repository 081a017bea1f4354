"""How the VAE's components relate: to those of the last fit, and to each other."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Tree


def succession(overlap: jax.Array, in_use: jax.Array) -> jax.Array:
    """For each number, the new component that takes it.

    `overlap[new, old]` counts the clients that two components share. The pair that shares most is
    matched first, and a component that is left over takes a number that was not `in_use`.
    """
    numbers = jnp.arange(len(overlap))

    def match(_: jax.Array, carry: Tree) -> Tree:
        scores, heirs = carry
        new, old = jnp.divmod(scores.argmax(), len(numbers))
        done = (numbers == new)[:, None] | (numbers == old)[None]
        return jnp.where(done, -1, scores), heirs.at[old].set(new)

    scores = overlap + 0.5 * jnp.outer(overlap.any(1), ~in_use)
    return jax.lax.fori_loop(0, len(numbers), match, (scores, numbers))[1]


def alike(values: jax.Array, members: jax.Array) -> jax.Array:
    """`(components, components)`: whose means of `values` lie nearer than two members of one do.

    `members` is `(clients, components)`, with a 1 for each client's own.
    """
    held = members.sum(0)
    centres = jnp.matmul(members.T, values, precision="highest") / jnp.maximum(held, 1)[:, None]
    apart = members.sum(1, keepdims=True) * (values - centres[members.argmax(1)])
    scatter = jnp.square(apart).sum() / jnp.maximum(held.sum() - (held > 0).sum(), 1)
    near = jnp.square(centres[:, None] - centres[None]).sum(2) < 2 * scatter
    return near | jnp.eye(len(held), dtype=bool)
