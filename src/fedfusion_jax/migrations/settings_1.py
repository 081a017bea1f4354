"""The defaults of format 1, whose config.toml holds only the options that were typed."""

from typing import Any

from fedfusion_jax.settings import specs
from fedfusion_jax.settings.registry import plain

_FUSION = {"components": 15, "max_boost": 5.0, "max_steps": 1000, "tolerance": 1.0}
_BALANCED = {"stiffness": 0.005, "max_boost": 5.0, "fade": 2.0, "noise_share": 0.25}
_OWN: dict[str, dict[str, Any]] = {
    **{name: {} for name in ("fedavg", "scaffold", "fednova", "median", "centralized")},
    "fedfusion": _FUSION | {"resolution": 0.5, "features": ("mean", "variance", "shift", "scale")},
    "fedfusion-plus": _BALANCED | {"server_momentum": 0.9, "server_lr": 0.5, "smoothing": 0.7},
    "balanced": _BALANCED,
    "fedprox": {"mu": 0.01},
    "fedavgm": {"server_momentum": 0.9, "server_lr": 1.0},
    "fedadam": {"server_lr": 0.01},
    "fedyogi": {"server_lr": 0.01},
    "fedbn": {"norm_stats": "local"},
    "trimmed-mean": {"trim": 0.1},
    "krum": {"byzantine": 1, "selected": 1},
    "oracle": {"stiffness": 0.01},
}
_PARTITIONS = {"shards": 2, "classes": 2, "dirichlet": 0.5, "mixture": 0.1, "longtail": 20}
_PARTITIONS |= {"quantity": 0.5, "noise": 0.1, "rotate": 4}


def _options(spec: str) -> dict[str, Any]:
    name, typed = specs.split(spec)
    own = _OWN.get(plain(name), {})
    options = {}
    if plain(name) in _OWN:
        plus = plain(name) == "fedfusion-plus"
        policy = typed.get("norm_stats", "frozen" if plus else "average")
        freeze = typed.get("freeze_round", 5 if plus else 10)
        options = {
            "norm_stats": policy,
            "freeze_round": freeze if policy == "frozen" else specs.NONE,
            "server_round": freeze if plus else 1,
            "smoothing": specs.NONE,
            **own,
        }
    for choices in specs.chosen_parts(typed, list(own)).values():
        options |= _OWN.get(plain(choices[0]), {})
    return {name: value for name, value in options.items() if name not in typed}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with format 1's defaults written out."""
    listed, partition = settings.get("algorithm", ()), str(settings.get("partition")).lower()
    listed = listed if isinstance(listed, list) else [listed]
    added: dict[str, Any] = {"options": {s: _options(s) for s in listed if isinstance(s, str)}}
    if partition in _PARTITIONS:
        added["partition"] = f"{partition}:{_PARTITIONS[partition]}"
    return settings | added
