"""Parse TOML within limits on nesting and integer size."""

import re
import tomllib
from typing import Any

MAX_DEPTH = 16
_KEY_PART = r"""(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')"""
# The parser needs memory in proportion to the square of a dotted key's length.
_LONG_DOTTED_KEY = re.compile(rf"^[ \t\[]*+(?:{_KEY_PART}[ \t]*\.[ \t]*){{{MAX_DEPTH}}}", re.M)
_DEPTH_MESSAGE = f"its tables or lists are nested more than {MAX_DEPTH} levels deep"
_INTEGER_MESSAGE = "an integer in it does not fit in 64 bits"


class TomlLimitError(ValueError):
    """The document exceeds a limit. The message is a clause that names the limit."""


def _check_value(value: Any, keys: tuple[str, ...], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TomlLimitError(_DEPTH_MESSAGE)
    if isinstance(value, dict):
        for key, item in value.items():
            _check_value(item, (*keys, key), depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check_value(item, keys, depth + 1)
    elif isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise TomlLimitError(f"{_INTEGER_MESSAGE}, under {'.'.join(keys)!r:.200}")


def parse_toml(text: str) -> dict[str, Any]:
    """Parse a TOML document whose values are safe to convert, compare and print.

    Args:
      text: the document.

    Returns:
      Its top-level table.

    Raises:
      tomllib.TOMLDecodeError: if it is not TOML.
      TomlLimitError: if it is nested deeper than `MAX_DEPTH`, or an integer exceeds 64 bits.
    """
    if _LONG_DOTTED_KEY.search(text):
        raise TomlLimitError(_DEPTH_MESSAGE)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        raise
    except RecursionError:
        raise TomlLimitError(_DEPTH_MESSAGE) from None
    except ValueError:  # Python's limit on the digits of an integer
        raise TomlLimitError(_INTEGER_MESSAGE) from None
    _check_value(document, (), 0)
    return document
