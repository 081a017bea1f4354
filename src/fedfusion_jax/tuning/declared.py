"""The ranges that algorithms and parts declare for their options."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fedfusion_jax.errors import InputError, suggest

LR_FACTOR = 10
"""The clients' rate is tuned from the run's, divided by this, to the run's times this."""
_FACTORS = {"server_lr": 5, "mu": 30, "alpha": 30, "tau": 30, "contrast": 30, "pull": 30}
"""The same for these options of the built-in parts, around their defaults."""
_RANGES = {
    "server_momentum": (0.0, 0.95),
    "adjustment": (0.0, 2.0),
    "max_boost": (2.0, 20.0),
    "trim": (0.05, 0.45),
    "exponent": (0.0, 1.0),
    "mixing": (0.1, 1.0),
}
_EXCEPTIONS = {("apfl", "alpha"): (0.1, 0.9)}


def tunable[Factory: Callable[..., Any]](**ranges: Sequence[Any]) -> Callable[[Factory], Factory]:
    """A decorator that gives `fedfusion tune` the ranges of an algorithm's or a part's options.

    Two numbers are the ends of an interval, and any other list holds the choices.

    >>> import fedfusion_jax as ff
    >>> @ff.tunable(mu=(0.001, 1))
    ... def pulled(mu=0.01):
    ...     return ff.clients.proximal(mu)
    >>> pulled.ranges
    {'mu': (0.001, 1)}
    """

    def declare(factory: Factory) -> Factory:
        known = inspect.signature(factory).parameters
        for name in ranges:
            if name not in known or known[name].default is inspect.Parameter.empty:
                raise InputError(
                    f"{factory.__name__} has no argument {name!r} with a default, so that cannot "
                    f"be tunable. {suggest(name, known)}"
                )
        factory.ranges = ranges  # type: ignore[attr-defined]
        return factory

    return declare


def ranges_of(factory: Any, defaults: dict[str, Any]) -> dict[str, Sequence[Any]]:
    """Those that `factory` declares, or the usual ones of a built-in one with these options."""
    if hasattr(factory, "ranges") or not factory.__module__.startswith("fedfusion_jax."):
        return getattr(factory, "ranges", {})
    found: dict[str, Sequence[Any]] = {}
    for name, default in defaults.items():
        if fixed := _EXCEPTIONS.get((factory.__name__, name), _RANGES.get(name)):
            found[name] = fixed
        elif name in _FACTORS and default:
            found[name] = default / _FACTORS[name], default * _FACTORS[name]
    return found
