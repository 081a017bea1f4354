"""Optional logging of a run's metrics and reports for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.files import safe_name
from fedfusion_jax.results.layout import FUSION_FILES, is_metric

_GROUPS = ("test", "train", "unseen", "client_accuracy")
_NOT_LOGGED = ("round", "evaluated", "clients", "weights", "class_accuracy")


def _tag(name: str, validation: bool) -> str:
    for group in (*_GROUPS, "client") if is_metric(name) else _GROUPS:
        if name.startswith(f"{group}_"):
            shown = "validation" if validation and group == "test" else group
            return f"{shown}/{name.removeprefix(f'{group}_')}"
    if name in FUSION_FILES["fusion.csv"].columns:
        return f"fusion/{name}"
    return "train/dropped_clients" if name == "dropped" else f"reported/{name}"


class TensorBoardLog:
    """Event files in subfolders of `folder`, one for each algorithm and seed."""

    def __init__(self, folder: str | Path, validation: bool = False) -> None:
        try:
            from tensorboardX import SummaryWriter
        except ImportError:
            raise InputError(
                "TensorBoard logging needs the extra fedfusion-jax[tensorboard]. Install it."
            ) from None
        self._open = SummaryWriter
        self._folder, self._validation = Path(folder).resolve(), validation
        self._writers: dict[tuple[str, int], Any] = {}

    def write(self, algorithm: str, seed: int, history_block: Mapping[str, np.ndarray]) -> None:
        """Log the finite values of some rounds of a `Record.history`; arrays as histograms."""
        rounds = np.asarray(history_block["round"]).tolist()
        if not rounds:
            return
        if (algorithm, seed) not in self._writers:
            folder = (
                self._folder / safe_name(algorithm, r"[^A-Za-z0-9=,.+-]|^\.", 100) / f"seed-{seed}"
            )
            # Purging hides the rounds that a killed run logged after its last checkpoint.
            self._writers[algorithm, seed] = self._open(str(folder), purge_step=rounds[0])
        writer = self._writers[algorithm, seed]
        if not np.all(history_block.get("private", True)):
            history_block = {
                "epsilon_not_private" if name == "epsilon" else name: values
                for name, values in history_block.items()
            }
        for name in history_block.keys() - _NOT_LOGGED:
            for step, values in zip(rounds, np.asarray(history_block[name], float), strict=True):
                if values.size and np.isfinite(values).all():
                    add = writer.add_histogram if values.ndim else writer.add_scalar
                    add(_tag(name, self._validation), values, step)
        writer.flush()

    def close(self) -> None:
        """Finish writing."""
        while self._writers:
            self._writers.popitem()[1].close()
