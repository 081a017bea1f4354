"""Following a scan from the host while it runs: a progress bar, and a caller's function."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.state import History


@dataclasses.dataclass
class Watcher:
    """With neither `progress` nor a `callback`, it adds nothing to the program."""

    rounds: int
    metric: str
    progress: bool
    callback: Callable[[History], object] | None
    _bar: Any = None

    def tell(self, placement: Placement, done: jax.Array, entry: History) -> None:
        """Send one round's row to the host, from inside the scan."""
        if self.callback is not None and not callable(self.callback):
            raise InputError(f"callback must be a function of one row, not {self.callback!r}.")
        if self.progress or self.callback:
            device = placement.mine(jnp.arange(placement.count))
            jax.debug.callback(self._hear, device, done, entry, ordered=placement.count == 1)

    def wait(self, result: Tree) -> Tree:
        """`result`, once every row has been heard."""
        if self.progress or self.callback:
            jax.effects_barrier()
        return result

    def _hear(self, device: jax.Array, done: jax.Array, entry: History) -> None:
        if device:  # every device has the same row
            return
        entry = jax.tree.map(np.asarray, entry)
        if self.progress and self._bar is None and done == 1:  # anew for each call under `jit`
            self._bar = tqdm(total=self.rounds, unit="round")
        if self._bar is not None and done > self._bar.n:  # under `vmap`, the first run's
            if entry.evaluated:
                score = getattr(entry, f"test_{self.metric}")
                self._bar.set_postfix_str(f"{self.metric} {score:.4g}", refresh=False)
            self._bar.update()
            if done == self.rounds:
                self._bar.close()
                self._bar = None
        if self.callback:
            self.callback(entry)
