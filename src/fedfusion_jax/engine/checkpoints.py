"""A job's checkpoints. Each holds the states and the history so far, so the two always agree.

A checkpoint is a flat dictionary of arrays, which does not depend on the devices that made it.
"""

import shutil
from pathlib import Path

from fedfusion_jax.engine import states, tensors
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations import checkpoints_1, checkpoints_3
from fedfusion_jax.round.state import State

_HISTORY = "history:"


def pack(lanes: State, history: Arrays) -> Arrays:
    return states.pack(lanes) | {_HISTORY + name: values for name, values in history.items()}


def unpack_history(arrays: Arrays) -> Arrays:
    history = {k.removeprefix(_HISTORY): v for k, v in arrays.items() if k.startswith(_HISTORY)}
    return checkpoints_3.upgrade_history(history, arrays)


def unpack_states(arrays: Arrays, shapes: State) -> State:
    """The saved states, which must have exactly the arrays of `shapes`."""
    fix = "Restore the model and the rules that the run began with, or choose a new --out."
    return states.unpack(arrays, shapes, fix)


def save(folder: Path, rounds: int, arrays: Arrays) -> None:
    """Add the checkpoint after `rounds` rounds. The last goes once this one has read back."""
    path = folder / f"{rounds}.safetensors"
    try:
        for unfinished in folder.glob(".*.tmp"):  # left by a process that was killed
            unfinished.unlink()
        tensors.write(path, arrays)
    except OSError as error:
        raise InputError(
            f"Cannot write a checkpoint in {folder}: {error.strerror}. Earlier checkpoints are "
            f"intact: free some space, and repeat the command with --resume."
        ) from None
    for earlier in folder.glob("[0-9]*"):
        if earlier != path:
            shutil.rmtree(earlier) if earlier.is_dir() else earlier.unlink()


def restore(folder: Path) -> Arrays:
    """The latest checkpoint, or nothing if there is none."""
    names = {path.name.removesuffix(".safetensors"): path for path in folder.glob("[0-9]*")}
    if not (whole := [name for name in names if name.isdecimal()]):
        return {}
    path = names[max(whole, key=int)]
    try:
        return checkpoints_1.read(path) if path.is_dir() else tensors.read(path)[0]
    except tensors.Damaged as error:
        raise InputError(
            f"The checkpoint {path} is damaged: {error}. Restore it from a copy, or delete it to "
            f"train its runs again from round 1."
        ) from None
