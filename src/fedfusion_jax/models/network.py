"""What the Linen and NNX adapters have in common: how a module is called."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Path, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.models.batch_norm import Batch

_TRAINING_FLAGS = ("train", "training", "is_train", "is_training", "update_stats")
_TESTING_FLAGS = ("deterministic", "use_running_average", "inference")
_KEYS = ("rngs", "rng", "key", "rng_key", "dropout_rng", "dropout_key")

BATCH_MASK = "batch_mask"
"""The parameter by which a module is given the `(batch,)` mask of the rows that are no padding."""


class Network(Protocol):
    """A module's functions, before the choice of loss, kernels and compute type.

    The first call of each may only take notes, so it must be a trace whose values nobody uses.
    """

    norm_paths: set[Path]
    takes_batch_mask: bool
    untrained_losses: set[str]
    """The names of the sown values that appear to be losses, and that `train` does not return."""

    @property
    def sows_losses(self) -> bool:
        """Whether the module sows into a collection of losses."""

    def init(self, key: jax.Array, x: jax.Array, training: bool) -> Variables:
        """The variables that a call in this mode creates."""

    def train(
        self, variables: Variables, x: jax.Array, batch: Batch, key: jax.Array
    ) -> tuple[Any, Variables]:
        """The outputs, and the collections that may have changed, with `SOWN_LOSSES`."""

    def predict(self, variables: Variables, x: jax.Array) -> Any:
        """The outputs in testing."""


def mode_flags(training: bool) -> dict[str, bool]:
    """Every name for the mode, with the value that it has in training or in testing."""
    return dict.fromkeys(_TRAINING_FLAGS, training) | dict.fromkeys(_TESTING_FLAGS, not training)


def takes_mode(module: Any) -> bool:
    return bool(inspect.signature(type(module).__call__).parameters.keys() & mode_flags(True))


def takes_batch_mask(module: Any) -> bool:
    """Return whether the module's call has the parameter `BATCH_MASK`."""
    return BATCH_MASK in inspect.signature(type(module).__call__).parameters


def mentions_loss(name: str) -> bool:
    """Return whether the name of a collection or a variable contains the word `loss`."""
    return bool(re.search(r"(?<![a-z])loss|Loss|LOSS", name))


class Call(NamedTuple):
    """How a batch, the mode and a key become the arguments of a module."""

    inputs: Callable[[jax.Array], Any] | None
    positional: bool  # some lifted transforms take the mode only by position, others only by name

    def __call__(
        self,
        module: Any,
        x: jax.Array,
        training: bool,
        key: jax.Array,
        as_rngs: Callable[[jax.Array], Any] = lambda key: key,
        mask: jax.Array | None = None,
    ) -> Any:
        signature = inspect.signature(type(module).__call__)
        given = self.inputs(x) if self.inputs else (x,)
        args, named = ((), dict(given)) if isinstance(given, Mapping) else (given, {})
        args = args if isinstance(args, tuple | list) else (args,)
        try:
            bound = signature.bind_partial(module, *args, **named).arguments
        except TypeError as error:
            raise InputError(
                f"{type(module).__name__} cannot be called on its inputs: {error}. Its call must "
                f"take a batch, or whatever `inputs` makes of one."
            ) from None
        flags = mode_flags(training)
        for number, (name, parameter) in enumerate(signature.parameters.items()):
            required = parameter.default is parameter.empty and "VAR" not in parameter.kind.name
            if name in bound:
                continue
            if name in flags:
                named[name] = flags[name]
            elif name == BATCH_MASK:
                named[name] = jnp.ones(len(x), bool) if mask is None else mask
            elif name in _KEYS and (training or required):
                own = jax.random.fold_in(key, 2**16 + number)
                named[name] = as_rngs(own) if name == "rngs" else own
            elif required:
                raise InputError(
                    f"{type(module).__name__} needs the argument {name!r}, but a batch is one "
                    f"array. Give it a default, or say how a batch is split, as in "
                    f"ff.adapt(module, inputs=lambda x: (x[:, :3], x[:, 3:]))."
                )
        if not self.positional:
            return module(*args, **named)
        arguments = signature.bind(module, *args, **named)
        return module(*arguments.args[1:], **arguments.kwargs)
