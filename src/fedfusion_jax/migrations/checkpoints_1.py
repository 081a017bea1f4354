"""Checkpoints of format 1: Orbax folders, which name some of the state's arrays differently."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.engine.tensors import Damaged

_SERVER = "state:server:server:"


class _WithoutLateReplies:
    """An `unraisablehook` that drops what TensorStore's threads raise after Orbax has given up.

    Their other reads and writes end at some later moment, and find Orbax's event loop closed.
    """

    def __init__(self, hook: Callable[[Any], Any]) -> None:
        self.hook = hook

    def __call__(self, event: Any) -> None:
        if event.object is not None or str(event.exc_value) != "Event loop is closed":
            self.hook(event)


def _under(arrays: Arrays, old: str, new: str) -> Arrays:
    return {new + name.removeprefix(old): x for name, x in arrays.items() if name.startswith(old)}


def _upgraded(arrays: Arrays) -> Arrays:
    """`arrays` under today's names."""
    gone = ("state:server:optimizer:", "state:server:iterate:", "state:clients:effort")
    kept = {name: x for name, x in arrays.items() if not name.startswith(gone)}
    kept |= _under(arrays, gone[0], f"{_SERVER}optimizer:")
    if iterate := _under(arrays, gone[1], f"{_SERVER}smoothing:iterate:"):
        kept |= iterate | _under(arrays, "state:variables:params:", f"{_SERVER}smoothing:mean:")
    return kept


def read(folder: Path) -> Arrays:
    """The arrays of one checkpoint, under today's names."""
    import orbax.checkpoint as ocp  # slow to import

    if not isinstance(sys.unraisablehook, _WithoutLateReplies):
        sys.unraisablehook = _WithoutLateReplies(sys.unraisablehook)
    alone = ocp.options.MultiprocessingOptions(
        primary_host=0, active_processes={0}, barrier_sync_key_prefix="fedfusion"
    )
    log = logging.getLogger("absl")  # Orbax logs a traceback for each error that it also raises
    was_disabled, log.disabled = log.disabled, True
    # Orbax takes brackets in a path as a pattern, and a backslash as a separator: it gets a copy.
    with tempfile.TemporaryDirectory() as plain:
        try:
            copy = shutil.copytree(folder / "default", Path(plain, "copy"))
            saved = ocp.StandardCheckpointer(multiprocessing_options=alone).restore(copy)
        except Exception as error:  # a failed read comes as several types, by who noticed it
            raise Damaged(str(error.__cause__ or error).split("\n")[0][:200]) from None
        finally:
            log.disabled = was_disabled
    return _upgraded({name: np.asarray(values) for name, values in saved.items()})
