"""What the driver and the workers agree on. It imports no framework."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

LEARNING_RATE = 0.01
MOMENTUM = 0.9
CLASSES = 10


@dataclasses.dataclass(frozen=True)
class Work:
    """One timed repeat: whole rounds, aggregation included, with no evaluation.

    The defaults are the standard setting. Each repeat goes on from the model of the one before.
    """

    model: str = "mlp"
    algorithm: str = "fedavg"
    dataset: str = "fashion-mnist"
    partition: str = "iid"
    clients: int = 50
    examples_per_client: int | None = 300
    clients_per_round: int | None = None
    concurrency: int | None = None  # of `fedbuff`, whose clients' times are then log-normal
    epochs: int = 2
    batch_size: int = 50
    rounds: int = 1
    seeds: int = 1
    dtype: str = "float32"  # or "bfloat16"; or "tf32", for a GPU's quicker float32 products
    layout: str | None = None
    """Clients "looped" or in "replay", or "stock" operations; for PyTorch, a CUDA "graph"."""

    def but(self, **changes: Any) -> "Work":
        return dataclasses.replace(self, **changes)


class Split(NamedTuple):
    """Under seed s, client k holds rows `index[s, start[s, k] :][: size[s, k]]`."""

    x: np.ndarray  # (examples, height, width, channels)
    y: np.ndarray
    index: np.ndarray  # (seeds, examples)
    start: np.ndarray  # (seeds, clients)
    size: np.ndarray  # (seeds, clients)
    label_counts: np.ndarray  # (seeds, clients, classes)

    @classmethod
    def read(cls, file: str | Path) -> "Split":
        with np.load(file) as arrays:
            return cls(**arrays)

    def client(self, seed: int, client: int) -> tuple[np.ndarray, np.ndarray]:
        """The client's float32 inputs and its labels."""
        rows = self.index[seed, self.start[seed, client] :][: self.size[seed, client]]
        scale = 255 if self.x.dtype == np.uint8 else 1
        return self.x[rows].astype(np.float32) / scale, self.y[rows]


class Job(NamedTuple):
    """A worker's orders."""

    work: Work
    split_file: str
    cache: str  # a folder for JAX's persistent compilation cache
    cores: int


class Serve(Protocol):
    """Announces that the worker is ready, then calls `repeat` whenever the driver asks."""

    def __call__(
        self, repeat: Callable[[], float], *, version: str, device: str, compile_s: float = 0.0
    ) -> None:
        """`repeat` does the work, waits for it, and returns its last round's training loss."""
