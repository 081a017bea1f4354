"""The source files of a plugin: its own file, and the modules that it imports from beside it."""

import ast
import hashlib
from collections.abc import Iterator
from pathlib import Path


def _list_imports(path: Path, source: bytes, root: Path) -> Iterator[Path]:
    """Yield the existing files under `root` that the import statements in `source` can name."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # reported when the file is executed
        return
    for node in nodes:
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
        start = path.parents[min(level, len(path.parents)) - 1] if level else root
        for alias in node.names:
            module = start
            for part in filter(None, f"{package}.{alias.name}".split(".")):
                module /= part
                candidates = module.with_name(f"{part}.py"), module / "__init__.py"
                yield from (file for file in candidates if root in file.parents and file.is_file())


def hash_sources(path: Path) -> dict[Path, str]:
    """Return the SHA-256 of the plugin file `path` and of each local module that it imports.

    Imports are followed transitively, including those inside functions. No file is executed.
    """
    digests: dict[Path, str] = {}
    pending = [path]
    while pending:
        if (file := pending.pop()) not in digests and file.is_file():
            source = file.read_bytes()
            digests[file] = hashlib.sha256(source).hexdigest()
            pending += _list_imports(file, source, path.parent)
    return digests
