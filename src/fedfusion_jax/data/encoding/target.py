"""The scale on which a regression is trained."""

import dataclasses
from typing import Any

import numpy as np

_LARGEST_SQUASHED = 80  # its sinh is still a float32


@dataclasses.dataclass(frozen=True)
class TargetScale:
    """Takes targets to a scale that suits the usual learning rates, and back.

    Both methods take NumPy or JAX arrays, whose last axis is the targets' if there are several.
    """

    mean: tuple[float, ...] = (0.0,)
    scale: tuple[float, ...] = (1.0,)
    squashed: bool = False  # by the inverse hyperbolic sine, which needs no fit

    @classmethod
    def fit(cls, y: np.ndarray) -> "TargetScale":
        """The scale that gives each target in `y` a mean of 0 and a standard deviation of 1."""
        columns = y.reshape(len(y), -1).astype(np.float64)
        scale = np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1.0)
        return cls(tuple(columns.mean(0).tolist()), tuple(scale.tolist()))

    def standardised(self, y: Any) -> Any:
        """What a model should output for the targets `y`."""
        y = y.__array_namespace__().asinh(y) if self.squashed else y
        return (y - np.asarray(self.mean, np.float32)) / np.asarray(self.scale, np.float32)

    def in_units(self, outputs: Any) -> Any:
        """The targets that a model's outputs stand for."""
        y = outputs * np.asarray(self.scale, np.float32) + np.asarray(self.mean, np.float32)
        if not self.squashed:
            return y
        return y.__array_namespace__().sinh(y.clip(-_LARGEST_SQUASHED, _LARGEST_SQUASHED))
