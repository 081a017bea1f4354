"""An unmodified NNX module as a `Network`."""

from collections.abc import Callable, Collection
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from fedfusion_jax.core.types import SOWN_LOSSES, Path, Variables
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.models.batch_norm import SENT, Batch, train_batch_norm
from fedfusion_jax.models.network import Call, mentions_loss, takes_batch_mask, takes_mode
from fedfusion_jax.models.norm_inputs import Note

_NORM_TYPES = (nnx.BatchNorm, nnx.LayerNorm, nnx.GroupNorm, nnx.RMSNorm, nnx.InstanceNorm)
_FLEETING = (nnx.RngState, nnx.Intermediate, nnx.Perturbation)
_COLLECTIONS = {"params": nnx.Param, "batch_stats": nnx.BatchStat, "state": nnx.Variable}
_MODES = ("use_running_average", "deterministic")


def _names(path: tuple[Any, ...]) -> Path:
    return tuple(map(str, path))


def _place(path: tuple[Any, ...], held: Any) -> Path | None:
    """Where `Variables` keeps this entry of a module's state, if it does."""
    if not isinstance(held, nnx.Variable) or isinstance(held, _FLEETING):
        return None
    collection = next(name for name, kind in _COLLECTIONS.items() if isinstance(held, kind))
    return (collection, *_names(path))


def _read(module: nnx.Module) -> Variables:
    flat = {}
    for path, held in nnx.to_flat_state(nnx.state(module)):
        if place := _place(path, held):
            value = held.get_value()
            if hasattr(value, "dtype") or isinstance(value, Number):
                flat[place] = jnp.asarray(value)
            elif not isinstance(value, tuple | None):  # `sow` keeps tuples
                raise InputError(
                    f"The variable {'/'.join(place[1:])} holds a {type(value).__name__}. Keep one "
                    f"array in each variable, and anything else in a plain attribute."
                )
    return traverse_util.unflatten_dict(flat)


def _is_sown_loss(path: tuple[Any, ...], held: Any) -> bool:
    """Return whether `held` is a variable of a loss type that holds the tuple that `sow` keeps."""
    is_loss = isinstance(held, nnx.Variable) and mentions_loss(type(held).__name__)
    return is_loss and isinstance(held.get_value(), tuple)


def _masked(layer_type: type, path: Path, batch: Batch) -> type:
    """`layer_type` with `nnx.BatchNorm`'s call replaced, underneath any subclass's own."""

    class Masked(nnx.BatchNorm):
        def __call__(
            self, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
        ) -> jax.Array:
            if use_running_average is None:
                use_running_average = self.use_running_average
            if use_running_average or path in batch.held:
                return super().__call__(x, True, mask=mask)
            held: Any = {
                n: getattr(self, n, None) for n in (*SENT, *SENT.values(), "scale", "bias")
            }
            arrays = {name: value[...] for name, value in held.items() if value is not None}
            y, running = train_batch_norm(self, path, arrays, x, batch, mask)
            for name, value in running.items():
                held[name][...] = value
            return y

    return Masked if layer_type is nnx.BatchNorm else type("Masked", (layer_type, Masked), {})


def _noted(layer_type: type, path: Path, note: Note) -> type:
    """`layer_type` with a call that first shows its input to `note`."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if args:
            note(path, args[0])
        return layer_type.__call__(self, *args, **kwargs)

    return type("Noted", (layer_type,), {"__call__": call})


class NnxNetwork:
    """`source` is a module whose weights every seed starts from, or makes one from `rngs=`."""

    def __init__(self, source: nnx.Module | Callable[..., Any], call: Call) -> None:
        self.source, self.call = source, call
        self.norm_paths: set[Path] = set()
        self.takes_batch_mask = self.sows_losses = False
        self.untrained_losses: set[str] = set()

    def _build(self, key: jax.Array) -> nnx.Module:
        source = self.source
        module = source if isinstance(source, nnx.Module) else source(rngs=nnx.Rngs(key))
        if not isinstance(module, nnx.Module):
            raise InputError(f"{source!r} must return an NNX module, not {type(module).__name__}.")
        return module

    def _load(self, variables: Variables, key: jax.Array) -> Any:
        # New weights are drawn only to be replaced, so the compiler removes that work.
        graph, state = nnx.split(self._build(jax.random.key(0)))
        flat, entries = traverse_util.flatten_dict(variables), []
        for number, (path, held) in enumerate(nnx.to_flat_state(state)):
            if isinstance(held, nnx.RngKey):
                held = held.replace(jax.random.split(jax.random.fold_in(key, number), held.shape))
            elif (place := _place(path, held)) in flat:
                held = held.replace(flat[place])
            entries.append((path, held))
        return nnx.merge(graph, nnx.from_flat_state(entries), copy=True)

    def _start_training(self, module: nnx.Module) -> None:
        """`module.train()`, except for the layers that the user has put in testing mode."""
        layers = [layer for _, layer in nnx.iter_modules(module)]
        switches = [(layer, name) for layer in layers for name in _MODES if hasattr(layer, name)]
        held = [(layer, name) for layer, name in switches if getattr(layer, name) is True]
        if len(held) == len(switches):  # as after `eval()`, which says nothing about freezing
            norms, dropouts = (any(name == mode for _, name in held) for mode in _MODES)
            held = [] if dropouts else held
            unclear = dropouts or isinstance(self.source, nnx.Module)
            if norms and unclear and not takes_mode(module):
                fate = "keep their statistics" if held else "are switched to training"
                warn(
                    f"All of {type(module).__name__} is in testing mode, and its BatchNorm layers "
                    f"{fate}. Call its train() first, and freeze layers with `trainable`."
                )
        module.train()
        for layer, name in held:
            setattr(layer, name, True)

    def init(self, key: jax.Array, x: jax.Array, training: bool) -> Variables:
        module = self._build(key)
        self.takes_batch_mask = takes_batch_mask(module)
        layers = nnx.iter_modules(module)
        self.norm_paths = {_names(path) for path, layer in layers if isinstance(layer, _NORM_TYPES)}
        return _read(module)

    def train(
        self, variables: Variables, x: jax.Array, batch: Batch, key: jax.Array
    ) -> tuple[Any, Variables]:
        module, flat = self._load(variables, key), traverse_util.flatten_dict(variables)
        self._start_training(module)
        for path, layer in list(nnx.iter_modules(module)):
            if isinstance(layer, nnx.BatchNorm):
                for own, sent in SENT.items():
                    if (place := ("batch_stats", *_names(path), sent)) in flat:
                        setattr(layer, sent, getattr(layer, own).replace(flat[place]))
                object.__setattr__(layer, "__class__", _masked(type(layer), _names(path), batch))
            if batch.note and isinstance(layer, _NORM_TYPES):
                noted = _noted(type(layer), _names(path), batch.note)
                object.__setattr__(layer, "__class__", noted)
        nnx.pop(module, _is_sown_loss)  # an instance keeps those of the user's earlier calls
        outputs = self.call(module, x, True, key, nnx.Rngs, batch.mask)
        losses = self._collect_losses(module, flat)
        return outputs, _read(module) | {SOWN_LOSSES: losses}

    def _collect_losses(self, module: nnx.Module, persistent: Collection[Path]) -> dict[str, Any]:
        """Return the values of a loss type that the call has sown, and record other sown losses."""
        losses = {}
        for path, held in nnx.to_flat_state(nnx.state(module)):
            if isinstance(held, nnx.Variable) and _place(path, held) not in persistent:
                name = "/".join((type(held).__name__, *_names(path)))
                if mentions_loss(type(held).__name__):
                    losses[name], self.sows_losses = held.get_value(), True
                elif mentions_loss(str(path[-1])):
                    self.untrained_losses.add(name)
        return losses

    def predict(self, variables: Variables, x: jax.Array) -> Any:
        module = self._load(variables, jax.random.key(0))
        module.eval()
        return self.call(module, x, False, jax.random.key(0), nnx.Rngs)
