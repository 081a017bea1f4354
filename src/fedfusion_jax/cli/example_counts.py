"""Match the values of `fedfusion fuse --examples` to the checkpoint files."""

import re
from collections.abc import Sequence
from pathlib import Path

from fedfusion_jax.errors import InputError


def _parse_count(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise InputError(f"--examples takes whole numbers, not {text!r}.") from None


def _get_natural_key(name: str) -> list[str | int]:
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _is_ambiguous_order(files: Sequence[Path]) -> bool:
    """Return whether a shell's sorting can have put site10 before site2, or Zurich before bern."""
    names = list(map(str, files))
    # The C locale compares code points. Most others ignore case, and some ignore punctuation.
    keys = (str, str.casefold, lambda name: re.sub(r"[\W_]", "", name.casefold()))
    is_shell_order = any(names == sorted(names, key=key) for key in keys)
    return is_shell_order and names != sorted(names, key=_get_natural_key)


def _find_file(name: str, files: Sequence[Path]) -> Path:
    matches = [file for file in files if file.resolve() == Path(name).resolve()]
    matches = matches or [file for file in files if name in (file.name, file.stem)]
    if len(matches) != 1:
        raise InputError(
            f"--examples {name}=N matches {len(matches)} of the input files. Give the path of one."
        )
    return matches[0]


def parse_example_counts(values: Sequence[str], files: Sequence[Path]) -> list[int]:
    """Return each file's example count.

    Args:
      values: either `FILE=N` for every file, or the numbers in the order of `files`.
      files: the inputs. `FILE` is one's path, name or stem.

    Raises:
      InputError: if a file does not get exactly one count, or bare numbers follow files whose
        order is probably a wildcard's and not the user's.
    """
    if not any("=" in value for value in values):
        counts = list(map(_parse_count, values))
        if len(set(counts)) > 1 and _is_ambiguous_order(files):
            raise InputError(
                f"The files are in a wildcard's order, which may not be the order of --examples: "
                f"{', '.join(map(str, files))}. Name each count's file, as in "
                f"--examples {files[0]}=120 {files[1]}=80."
            )
        return counts
    counts_by_file: dict[Path, int] = {}
    for name, separator, count in (value.rpartition("=") for value in values):
        if not separator:
            raise InputError(f"--examples {count} names no file. Write every count as FILE=N.")
        if (file := _find_file(name, files)) in counts_by_file:
            raise InputError(f"--examples gives {file} two counts. Remove one.")
        counts_by_file[file] = _parse_count(count)
    if missing := [str(file) for file in files if file not in counts_by_file]:
        raise InputError(f"--examples has no count for {', '.join(missing)}. Add it as FILE=N.")
    return [counts_by_file[file] for file in files]
