"""States of formats 1 and 2, in which client rules and clusters kept their arrays elsewhere."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedfusion_jax.migrations import auto_2

Arrays = dict[str, np.ndarray]

_CLIENT, _TRAINED, _SERVER = "state:clients:client", "state:clients:trained", "state:server:server"
_MEMORY, _MEAN = "state:clients:memory", "state:server:mean_memory"
_SEVERAL = r"state:server:remembered:(?:clusters|components)"
_RENAMED = {
    rf"{_SEVERAL}:models": f"{_SERVER}:clusters:model",
    rf"{_SEVERAL}:smoothed": f"{_SERVER}:clusters:smoothed",
    rf"{_SEVERAL}:moments": f"{_SERVER}:clusters:server:optimizer",
    _SEVERAL: f"{_SERVER}:assigner",
}
_DROPPED = (_MEAN, f"{_SERVER}:clusters:smoothed", _TRAINED)


def _in_order(names: Any, prefix: str) -> list[tuple[str, str]]:
    """Each name under `prefix` with the rest of its path, after the places in a chain of parts."""
    found = [
        (m, name) for name in names if (m := re.fullmatch(rf"{prefix}((?::\d+)*)(:.*)?", name))
    ]
    found.sort(key=lambda pair: list(map(int, pair[0][1].split(":")[1:])))
    return [(name, match[2] or "") for match, name in found]


def _move(arrays: Arrays, wanted: Mapping[str, Any], new: str, *old: str) -> None:
    """Give each array that is wanted under `new` the first one like it under the `old` prefixes."""
    spare = [(rest, name, arrays.pop(name)) for p in old for name, rest in _in_order(arrays, p)]
    for name, rest in _in_order(wanted, new):
        like = rest, wanted[name].shape, wanted[name].dtype
        for at in [at for at, (r, _, x) in enumerate(spare) if (r, x.shape, x.dtype) == like][:1]:
            arrays[name] = spare.pop(at)[2]
    arrays |= {name: x for _, name, x in spare if name not in arrays}


def upgraded(old: Arrays, wanted: Mapping[str, Any]) -> Arrays:
    """`old` under today's names. `wanted` has the shape and type of each array in today's state."""
    arrays: Arrays = {}
    for name, values in auto_2.arrays(old, wanted).items():
        for pattern, new in _RENAMED.items():
            name = re.sub(rf"^{pattern}(?=:)", new, name)
        if f"{name}:params" in wanted:  # what a compressor owes
            name += ":params"
            arrays |= {
                n: np.zeros(x.shape, x.dtype)
                for n, x in wanted.items()
                if n == f"{name[:-7]}:message"
            }
        arrays[name] = values
    for name, _ in (pair for pair in _in_order(arrays, _MEMORY) if pair[1] == ":trained"):
        arrays[_TRAINED] = arrays.pop(name) > 0  # MOON's
    if _TRAINED in wanted:
        arrays.setdefault(_TRAINED, np.ones(wanted[_TRAINED].shape, bool))
    _move(arrays, wanted, f"{_SERVER}:assigner:known", _CLIENT)
    _move(arrays, wanted, _CLIENT, _MEMORY, _CLIENT)
    _move(arrays, wanted, f"{_SERVER}:client", _MEAN)

    for name, rest in (pair for pair in _in_order(wanted, _CLIENT) if pair[0] not in arrays):
        like, shared = wanted[name], arrays.get(f"state:variables{rest}")
        if shared is not None and not rest.startswith(":params"):  # the statistics of MOON's models
            own = np.expand_dims(shared, arrays["state:round"].ndim)
            arrays[name] = np.broadcast_to(own, like.shape).copy()
        elif not rest:  # whether the client is new, as FedRep keeps it, or has trained
            arrays[name] = (arrays[_TRAINED] ^ (like.dtype == bool)).astype(like.dtype)
    if (target := "state:server:attack") in wanted:  # the mimics pick their client anew
        arrays[target] = np.full(wanted[target].shape, -1, wanted[target].dtype)
    return {
        name: x for name, x in arrays.items() if name in wanted or not name.startswith(_DROPPED)
    }
