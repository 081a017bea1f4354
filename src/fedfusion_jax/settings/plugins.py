"""Users' own Python files, named as `file.py:Name`."""

import contextlib
import importlib.util
import sys
import traceback
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.settings.plugin_sources import hash_sources

References = dict[str, dict[Path, str]]
"""For each `file.py:name`, the digests of the source files that were executed for it."""

_files: set[str] = set()
_modules: dict[Path, tuple[ModuleType, dict[Path, str]]] = {}
_recorders: list[References] = []


def is_plugin(text: str) -> bool:
    return ".py:" in text or text.endswith(".py")


@contextlib.contextmanager
def blaming_plugins() -> Iterator[None]:
    """Report an exception that passed through a user's file as one line, with its place."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError):
            places.append((str(error.filename), error.lineno))
        own = [place for place in places if place[0] in _files]
        cause = str(error).partition("\n")[0]
        if _files and type(error).__name__ == "TracerArrayConversionError":
            cause = "JAX cannot compile NumPy's or scikit-learn's functions. Use jax.numpy."
            if not own:  # the file only imported the function
                raise InputError(f"{', '.join(sorted(_files))}: {cause}") from None
        if not own:
            raise
        file, line = own[-1]
        raise InputError(f"{file}, line {line}: {type(error).__name__}: {cause}") from None


def _import(path: Path) -> tuple[ModuleType, dict[Path, str]]:
    name = f"fedfusion_plugin_{zlib.crc32(bytes(path)):08x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files that it imports beside itself
    digests = hash_sources(path)
    _files.add(str(path))
    with blaming_plugins():
        # Cached bytecode would hide an edit that keeps the size and the second of modification.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module, digests


def unload_changed() -> None:
    """Make the next `load_plugin` execute each plugin whose source files have been edited."""
    for path, (_, digests) in list(_modules.items()):
        if hash_sources(path) != digests:
            del _modules[path]
            sources = set(map(str, digests))
            for name, module in list(sys.modules.items()):
                if (
                    name != "__main__"
                    and getattr(module, "__dict__", {}).get("__file__") in sources
                ):
                    del sys.modules[name]


@contextlib.contextmanager
def record_references() -> Iterator[References]:
    """Yield a dictionary that collects what `load_plugin` is given inside the block."""
    _recorders.append({})
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


def parse_reference(text: str) -> tuple[Path, str]:
    """Return the absolute path and the object's name in `file.py:name`.

    Raises:
      InputError: if there is no name, or no such file.
    """
    stem, mark, name = text.partition(".py:")
    if not mark or not name:
        raise InputError(f"{text} names no object in the file. Write it as file.py:Name.")
    path = Path(stem + ".py").resolve()
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the path in {text}.")
    return path, name


def load_plugin(text: str) -> Any:
    """Run the file, once, and return the object that it names."""
    path, name = parse_reference(text)
    if path not in _modules:
        _modules[path] = _import(path)
    module, digests = _modules[path]
    if not hasattr(module, name):
        public = [known for known in vars(module) if not known.startswith("_")]
        raise InputError(f"{path} defines no {name}. {suggest(name, public)}")
    for references in _recorders:
        references[text] = digests
    return getattr(module, name)
