"""Old checkpoints of fedfusion-auto and fedfusion-plus, which go on under today's method."""

from collections.abc import Mapping
from typing import Any

import numpy as np

_STATISTICS, _OPTIMIZER, _TARGET = (
    f"state:server:server:{part}" for part in ("statistics", "optimizer", "target")
)
_ESTIMATES = "state:server:remembered:distributions"


def arrays(old: dict[str, np.ndarray], wanted: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """`old` with the server's new parts, each of which begins from zeros.

    Statistics that were fixed stay so, and the server's steps are as long as the round calls for.
    """
    known, parts = {}, [_TARGET]
    if (frozen := f"{_STATISTICS}:frozen") in wanted and _STATISTICS in old:
        known[frozen] = old[_STATISTICS] >= 2
        parts.append(_STATISTICS)
    if f"{_OPTIMIZER}:seen" in wanted:
        known[f"{_OPTIMIZER}:count"] = old["state:round"]
        parts += [_OPTIMIZER, "state:server:server:smoothed_statistics"]
    if (recent := f"{_ESTIMATES}:recent") in wanted and recent not in old:  # for the target
        known[recent] = np.arange(wanted[recent].shape[-1])
        parts.append(_ESTIMATES)
    kept = {name: x for name, x in old.items() if not name.startswith(tuple(parts))}
    return kept | {
        name: np.broadcast_to(known.get(name, 0), like.shape).astype(like.dtype)
        for name, like in wanted.items()
        if name.startswith(tuple(parts))
    }
