"""Where clients run: over which devices, and how many at a time on each."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import require_count

AXIS = "devices"


def even_chunk(slots: int, most: int) -> int:
    """The smallest size that takes no more chunks than `most` does: 25 for 50 and 36."""
    return -(-slots // -(-slots // most))


@dataclasses.dataclass(frozen=True)
class Placement:
    """How a round's clients are laid out. It changes results by rounding only.

    Args:
      devices: those to split the clients over, such as `jax.devices()`. By default the round
        runs on JAX's default device.
      chunk: the most clients that a device runs at a time, under `vmap`. The default is 1 on a
        CPU, where that is fastest, and all of them on an accelerator.
      replay: whether clients train a second time once their weights are known, in place of their
        models being kept until then. It trades twice the time for the cohort's memory.
    """

    devices: Sequence[Any] = ()
    chunk: int | None = None
    replay: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", tuple(self.devices))
        if self.chunk is not None:
            require_count("chunk", self.chunk)

    @property
    def count(self) -> int:
        return max(len(self.devices), 1)

    @property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), (AXIS,))

    def spread(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Run `function` on every device, each with whole arguments and the same result.

        The methods below are for use inside such a function.
        """
        if self.count == 1:
            return function
        # With the check on, gradients of the shared parameters would be summed over devices.
        whole = PartitionSpec()
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=whole, out_specs=whole, check_vma=False
        )

    def mine(self, rows: jax.Array) -> jax.Array:
        """This device's row of `(devices, ...)`."""
        return rows[0] if self.count == 1 else rows[jax.lax.axis_index(AXIS)]

    def total(self, tree: Tree) -> Tree:
        """The sum over devices."""
        return tree if self.count == 1 else jax.lax.psum(tree, AXIS)

    def join(self, tree: Tree) -> Tree:
        """Every device's rows, one device after another."""
        return tree if self.count == 1 else jax.lax.all_gather(tree, AXIS, tiled=True)

    def deal(self, work: jax.Array) -> jax.Array:
        """Deal tasks into `(devices, slots)`; spare slots hold `len(work)`.

        The longest remaining task goes to the least loaded device with a free slot. Each device
        so holds its tasks in order of length, and a vmapped chunk wastes few steps.
        """
        tasks = len(work)
        slots = -(-tasks // self.count)
        chunk = self._chunk(slots)
        if self.count == 1 and chunk in (1, slots):
            return jnp.arange(tasks)[None]

        def place(carry: Tree, task: jax.Array) -> tuple[Tree, None]:
            table, load, used = carry
            device = jnp.argmin(jnp.where(used < slots, load, jnp.inf))
            table = table.at[device, used[device]].set(task)
            return (table, load.at[device].add(work[task]), used.at[device].add(1)), None

        table = jnp.full((self.count, -(-slots // chunk) * chunk), tasks)
        empty = (table, jnp.zeros(self.count), jnp.zeros(self.count, int))
        return jax.lax.scan(place, empty, jnp.argsort(-work))[0][0]

    def map(self, function: Callable[[jax.Array], Tree], slots: jax.Array) -> Tree:
        """Apply `function` to this device's slots, a chunk at a time."""
        return self.map_and_sum(jax.jit(lambda slot: (function(slot), ())), slots)[0]

    def map_and_sum(
        self, function: Callable[[jax.Array], tuple[Tree, Tree]], slots: jax.Array
    ) -> tuple[Tree, Tree]:
        """As `map` for `function`'s first result. Its second is added up, and not kept."""
        chunk, like = self._chunk(len(slots)), jax.eval_shape(function, slots[0])[1]
        zero = jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.promote_types(x.dtype, "f")), like)

        def step(total: Tree, own: jax.Array) -> tuple[Tree, Tree]:
            kept, terms = function(own) if chunk == 1 else jax.vmap(function)(own)
            terms = terms if chunk == 1 else jax.tree.map(lambda term: term.sum(0), terms)
            return jax.tree.map(lambda a, b: a + b.astype(a.dtype), total, terms), kept

        if chunk == 1:
            return jax.lax.scan(step, zero, slots)[::-1]
        if chunk == len(slots):
            return step(zero, slots)[::-1]
        total, kept = jax.lax.scan(step, zero, slots.reshape(-1, chunk))
        return jax.tree.map(lambda x: x.reshape(len(slots), *x.shape[2:]), kept), total

    def in_order(self, table: jax.Array, results: Tree, tasks: int) -> Tree:
        """Every device's `results` for its slots of `table`, in the order of the tasks."""
        order = jnp.argsort(table.ravel())[:tasks]
        return jax.tree.map(lambda leaf: leaf[order], self.join(results))

    def _chunk(self, slots: int) -> int:
        platform = self.devices[0].platform if self.devices else jax.default_backend()
        return even_chunk(slots, self.chunk or (1 if platform == "cpu" else slots))
