"""Training and testing for a Linen module whose own call takes no mode flag."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

from flax import linen as nn

from fedfusion_jax.errors import warn
from fedfusion_jax.models.network import mode_flags

_SWITCHED = (nn.BatchNorm, nn.Dropout, nn.MultiHeadDotProductAttention)


def _switches(module: nn.Module) -> list[str]:
    """The names of its boolean fields and arguments that are not known to be the mode."""
    arguments = inspect.signature(type(module).__call__).parameters
    values = {field.name: getattr(module, field.name, None) for field in dataclasses.fields(module)}
    values |= {name: argument.default for name, argument in arguments.items()}
    return [k for k, v in values.items() if isinstance(v, bool) and k not in mode_flags(True)]


def imposing(root: nn.Module, training: bool) -> Callable[..., Any]:
    """An interceptor that gives the mode to every module that was not told one.

    A layer that was put in testing mode stays in it, and in testing so are all of Flax's own.
    """
    flags = mode_flags(training)

    def intercept(stock: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        fields = {f.name: f.default for f in dataclasses.fields(module) if f.name in flags}
        called = inspect.signature(type(module).__call__).parameters
        for name, default in fields.items():
            value = getattr(module, name)
            unset = value is default or not module.path
            if name not in called and unset and isinstance(value, bool | None):
                vars(module)[name] = flags[name]  # modules are frozen, and this one is a copy
        signature = inspect.signature(context.orig_method)
        names = signature.parameters.keys() & flags
        if not names:
            return stock(*args, **kwargs)
        bound = signature.bind_partial(*args, **kwargs)
        for name in names:
            said = bound.arguments.get(name)
            said = getattr(module, name) if said is None and name in fields else said
            own_layer = isinstance(module, _SWITCHED)
            if said is None or (own_layer and not training):
                bound.arguments[name] = flags[name]
                vars(module).update({name: None} if name in fields else {})
            elif own_layer and said is True and (switches := _switches(root)):
                warn(
                    f"{type(root).__name__} keeps its layer {'/'.join(module.path)} in testing "
                    f"mode while it trains. If {switches[0]!r} is its mode, name that `train`."
                )
        return stock(*bound.args, **bound.kwargs)

    return intercept
