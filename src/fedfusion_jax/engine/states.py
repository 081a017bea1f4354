"""A `State` as named arrays, and in a file."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fedfusion_jax.engine import tensors
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations import checkpoints_2, checkpoints_3
from fedfusion_jax.results.layout import FORMAT_VERSION
from fedfusion_jax.round.state import State

_STATE, _FORMAT = "state:", "format"


def _name(path: tuple[Any, ...]) -> str:
    return _STATE + jax.tree_util.keystr(path, simple=True, separator=":")


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def pack(state: State) -> Arrays:
    """Each array by its path, on the host."""
    arrays = {_name(path): np.asarray(_plain(x)) for path, x in jax.tree.leaves_with_path(state)}
    return arrays | {_FORMAT: np.array(FORMAT_VERSION)}


def unpack(arrays: Arrays, shapes: State, fix: str) -> State:
    """The packed state, or an error with `fix` unless it has just the arrays of `shapes`."""
    expected = {_name(path): like for path, like in jax.tree.leaves_with_path(shapes)}
    if _FORMAT not in arrays:
        arrays = checkpoints_2.upgraded(arrays, expected)
    arrays = checkpoints_3.upgrade_state(arrays, expected)
    unused = {name for name in arrays if name.startswith(_STATE)}

    def changed(name: str, saved: str, now: str) -> InputError:
        return InputError(
            f"Cannot resume: {name.removeprefix(_STATE)} was saved as {saved}, and is {now} now. "
            f"{fix}"
        )

    def leaf(path: tuple[Any, ...], like: Any) -> Any:
        name, plain = _name(path), jax.eval_shape(_plain, like)
        if not plain.size and name not in arrays:  # format 1 left out empty arrays
            return np.zeros(plain.shape, plain.dtype)
        saved = f"{arrays[name].dtype}{list(arrays[name].shape)}" if name in arrays else "absent"
        if saved != (now := f"{plain.dtype}{list(plain.shape)}"):
            raise changed(name, saved, now)
        unused.remove(name)
        return (
            jax.random.wrap_key_data(jnp.asarray(arrays[name])) if _is_key(like) else arrays[name]
        )

    state = jax.tree.map_with_path(leaf, shapes)
    if unused:
        raise changed(min(unused), "present", "absent")
    return state


def save_state(path: str | Path, state: State) -> None:
    """Write `state` to one safetensors file. An earlier file stays until this one has read back."""
    if not isinstance(state, State):
        raise InputError(
            f"save_state takes a path and a State, not a {type(state).__name__}. "
            "Of what simulate returns, pass the first."
        )
    try:
        tensors.write(Path(path), pack(jax.tree.map(jnp.asarray, state)))
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another file.") from None


def load_state(path: str | Path, like: State) -> State:
    """The state that `save_state` wrote. `like` is one of the same shapes, as from `init`."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Name one that save_state wrote.")
    try:
        arrays, _ = tensors.read(Path(path))
    except tensors.Damaged as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy.") from None
    fix = f"Build `like` with the model, algorithm and clients that {path} was saved with."
    return jax.tree.map(jnp.asarray, unpack(arrays, like, fix))
