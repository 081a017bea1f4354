"""Which examples a client takes at each step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core.coupling import reads_mask
from fedfusion_jax.core.federation import Examples
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.shuffle import shuffled

_READING_BATCH_SIZE = 32

Augment = Callable[[jax.Array, jax.Array], jax.Array]
"""`(key, batch) -> batch`"""


class Batch(NamedTuple):
    """Some examples. A short batch is filled up, and `mask` marks the real rows."""

    x: jax.Array
    y: jax.Array
    mask: jax.Array


class Shard(NamedTuple):
    """One client's examples: a run of `examples.index`."""

    examples: Examples
    start: jax.Array
    size: jax.Array

    @classmethod
    def of(cls, examples: Examples, client: jax.Array) -> "Shard":
        """An id past the last client's has no examples."""
        size = examples.size.at[client].get(mode="fill", fill_value=0)
        return cls(examples, examples.start.at[client].get(mode="clip"), size)

    def fold(self, function: Callable[[Tree, jax.Array, jax.Array], Tree], first: Tree) -> Tree:
        """Pass over the examples in order, with `(carry, rows, mask) -> carry` for each batch."""

        def step(batch: jax.Array, carry: Tree) -> Tree:
            positions = batch * _READING_BATCH_SIZE + jnp.arange(_READING_BATCH_SIZE)
            places = self.start + jnp.minimum(positions, self.size - 1)
            return function(carry, self.examples.index[places], positions < self.size)

        return jax.lax.fori_loop(0, -(-self.size // _READING_BATCH_SIZE), step, first)

    def fold_batches(self, function: Callable[[Tree, Batch], Tree], first: Tree) -> Tree:
        """Pass over the examples in order, with a user's `(carry, batch) -> carry`.

        A `function` that ignores `batch.mask` is given no padding: it gets the full batches, and
        then each remaining example as a batch of one.
        """

        def add_rows(carry: Tree, rows: jax.Array, mask: jax.Array) -> Tree:
            return function(carry, Batch(*self.examples.take(rows), mask))

        def add_example(position: jax.Array, carry: Tree) -> Tree:
            return add_rows(carry, self.examples.index[position][None], jnp.ones(1, bool))

        rows = jnp.zeros(_READING_BATCH_SIZE, self.examples.index.dtype)
        if reads_mask(add_rows, first, rows, rows == 0):
            return self.fold(add_rows, first)
        full_size = self.size - self.size % _READING_BATCH_SIZE
        carry = self._replace(size=full_size).fold(add_rows, first)
        return jax.lax.fori_loop(self.start + full_size, self.start + self.size, add_example, carry)


class Recipe(NamedTuple):
    """How a client goes through its examples."""

    epochs: int | jax.Array
    batch_size: int
    augment: Augment | None = None
    most_steps: jax.Array | None = None  # for a client that is short of time

    def batches(self, size: jax.Array) -> jax.Array:
        """Batches in one epoch, the short last one included."""
        return (size + self.batch_size - 1) // self.batch_size

    def steps(self, size: jax.Array) -> jax.Array:
        steps = self.epochs * self.batches(size)
        return steps if self.most_steps is None else jnp.minimum(steps, self.most_steps)

    def examples(self, size: jax.Array, steps: jax.Array) -> jax.Array:
        """How many examples so many steps take, as a float."""
        epochs, rest = jnp.divmod(steps, jnp.maximum(self.batches(size), 1))
        return epochs * size.astype(jnp.float32) + rest * self.batch_size

    def steps_within(self, size: jax.Array, examples: jax.Array) -> jax.Array:
        """The most steps that take no more than so many `examples`."""
        epochs, rest = jnp.divmod(jnp.clip(examples, 0, 2**30), jnp.maximum(size, 1))
        return (epochs * self.batches(size) + rest // self.batch_size).astype(int)

    def check(self, examples: int) -> None:
        """Refuse more steps than int32 can count, were one client to hold all the `examples`."""
        most = (2**31 - 1) // max(-(-examples // self.batch_size), 1)
        if not isinstance(self.epochs, jax.Array) and self.epochs > most:
            raise InputError(
                f"{self.epochs:,} local epochs are too many steps to count. With this data and "
                f"batch size, use at most {most:,}."
            )


def batch_rows(
    recipe: Recipe, shard: Shard, seed: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The rows of one step's batch, and a mask of the real ones.

    A short batch is filled with copies of its first example, so that a client never reads a row
    that is not its own.
    """
    epoch, batch = jnp.divmod(step, jnp.maximum(recipe.batches(shard.size), 1))
    first = batch * recipe.batch_size
    positions = first + jnp.arange(recipe.batch_size)
    mask = positions < shard.size
    order = shuffled(seed + epoch.astype(jnp.uint32), jnp.where(mask, positions, first), shard.size)
    return shard.examples.index.at[shard.start + order].get(mode="clip"), mask


def split_client_key(key: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The seed of a client's batch order, and the key of its dropout and augmentation."""
    order_key, noise_key = jax.random.split(key)
    return jax.random.bits(order_key, dtype=jnp.uint32), noise_key
