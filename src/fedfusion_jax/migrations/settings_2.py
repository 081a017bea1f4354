"""Settings of format 2, whose runs go on with the MOON, clipping and attacks they began with."""

from typing import Any

from fedfusion_jax.settings import specs
from fedfusion_jax.settings.registry import plain

_PARTS: dict[str, dict[str, Any]] = {
    "moon": {"projection": False},
    "centered-clip": {"iterations": 1},
}
_AUTO = {"adjustment": 0.5, "server_momentum": 0.9, "norm_stats": "auto", "server_round": 5}
_AUTO |= {"server_lr": 0.5, "smoothing": 0.7, "stiffness": 0.005, "fatigue": 0.1}
_ATTACKS = {"alie": "alie:scale=1.5", "ipm": "ipm:scale=2"}


def _options(spec: str) -> dict[str, Any]:
    parts = (
        name for names in specs.chosen_parts(specs.split(spec)[1], []).values() for name in names
    )
    return {
        option: value for name in parts for option, value in _PARTS.get(plain(name), {}).items()
    }


def _upgraded_options(spec: str, stored: dict[str, Any]) -> dict[str, Any]:
    """fedfusion-auto goes on under today's method, so its old defaults are dropped."""
    if plain(specs.split(spec)[0]) == "fedfusion-auto":
        stored = {name: x for name, x in stored.items() if name not in _AUTO or x != _AUTO[name]}
    return _options(spec) | stored


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """`settings` with those defaults of format 2 written out that have changed since."""
    added: dict[str, Any] = {}
    if isinstance(stored := settings.get("options"), dict):
        added["options"] = {
            spec: _upgraded_options(spec, own) if isinstance(own, dict) else own
            for spec, own in stored.items()
        }
    if isinstance(attack := settings.get("attack"), str):  # a sweep's folders are named after it
        added["attack"] = _ATTACKS.get(plain(attack), attack)
    return settings | added
