"""Programs kept from one command to the next: as they were traced, and as they were compiled.

JAX finds a compiled program by its text, which takes seconds of tracing to write. That text is
therefore kept too, under a hash of all that it is made from.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export

from fedfusion_jax.engine.compiled_cache import enable_checksums
from fedfusion_jax.errors import keeping_warnings
from fedfusion_jax.files import atomic_write

_COMPILED_BYTES, _TRACED_BYTES = 2**30, 2**26
_LIBRARIES = "chex distrax dp-accounting flax jax jaxlib numpy optax scipy tfp-nightly"
_PACKAGE, _STARTED = Path(__file__).parents[1], time.time()

folder: Path | None = None
"""Where traced programs are kept, once `use_compilation_cache` has been called."""


def use_compilation_cache() -> None:
    """Keep programs in the user's cache folder; compiled ones in JAX's, if it was given one."""
    global folder
    enable_checksums()
    with contextlib.suppress(OSError, RuntimeError):  # no home to write in: compile each time
        own = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedfusion-jax"
        (own / "traced").mkdir(parents=True, exist_ok=True)
        folder = own / "traced"
        if not jax.config.values["jax_compilation_cache_dir"]:
            (own / "compiled").mkdir(exist_ok=True)
            jax.config.update("jax_compilation_cache_dir", str(own / "compiled"))
            jax.config.update("jax_compilation_cache_max_size", _COMPILED_BYTES)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def disable_caches() -> None:
    """Neither read nor write traced or compiled programs, even if JAX was given a directory."""
    jax.config.update("jax_enable_compilation_cache", False)


def keeps_traces() -> bool:
    return folder is not None and jax.config.values["jax_enable_compilation_cache"]


@functools.cache
def _code() -> str:
    """Stands for this package's source, and for the libraries that tracing runs through."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    found = (importlib.metadata.distributions(name=name) for name in _LIBRARIES.split())
    return " ".join([digest.hexdigest(), *(x.version for each in found for x in each)])


def _keep(path: Path, exported: jax.export.Exported) -> None:
    """Write it, and delete those that were used longest ago if there is no room."""
    if max(map(os.path.getmtime, _PACKAGE.rglob("*.py"))) > _STARTED:
        return  # the source that was hashed may not be the source that ran
    with atomic_write(path) as file:
        file.write(zlib.compress(exported.serialize(), 1))
    room = _TRACED_BYTES
    for other in sorted(path.parent.iterdir(), key=os.path.getmtime, reverse=True):
        if (room := room - other.stat().st_size) < 0:
            other.unlink()


def traced(function: Any, arguments: Sequence[Any], *facts: object) -> Callable[..., Any]:
    """The jitted `function` for `arguments` of these shapes, without tracing if it has been kept.

    It takes and returns arrays in plain lists and dictionaries. The `repr` of the `facts` must tell
    apart any two functions that differ. One that warns is traced every time, and so warns again.
    """
    if not keeps_traces():  # exported all the same, since XLA may round otherwise without that
        return jax.export.export(function)(*arguments).call
    assert folder is not None
    shapes = jax.tree.map(lambda x: str(jax.typeof(x)), arguments)
    flags = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_", "FLAX_")))
    machine = jax.devices()[0].device_kind, jax.config.values, flags
    path = folder / hashlib.sha256(repr((_code(), machine, shapes, facts)).encode()).hexdigest()
    with contextlib.suppress(OSError, zlib.error):  # absent or damaged
        exported = jax.export.deserialize(bytearray(zlib.decompress(path.read_bytes())))
        path.touch()
        return exported.call
    with keeping_warnings(heard := list[str]()):
        exported = jax.export.export(function)(*arguments)
    if not heard:
        with contextlib.suppress(OSError):  # a full disk, or another command that tidies too
            _keep(path, exported)
    return exported.call
