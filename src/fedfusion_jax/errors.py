"""The error and the warning for a mistake in the caller's input, and checks for one."""

import contextlib
import difflib
import math
import sys
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral, Real


class InputError(ValueError):
    """Bad settings, data or files. The message names the cause and the fix.

    The command line prints it without a traceback and exits with status 2.
    """


class InputWarning(UserWarning):
    """Input that can be used, but probably not as meant. The message names the cause and the fix.

    The command line prints each once, and keeps it in summary.json and the report.
    """


_listeners: list[list[str]] = []


def warn(message: str) -> None:
    """Issue an `InputWarning`. Python shows the same message only once."""
    for heard in _listeners:
        heard.append(message)
    warnings.warn(message, InputWarning, stacklevel=1)


@contextlib.contextmanager
def keeping_warnings(*lists: list[str]) -> Iterator[None]:
    """Add each message of `warn` to the lists too, whether or not Python shows it."""
    before = len(_listeners)
    _listeners.extend(lists)
    try:
        yield
    finally:
        del _listeners[before:]


@contextlib.contextmanager
def suppress_warnings() -> Iterator[None]:
    """Neither show nor record the messages of `warn`."""
    outer_listeners = _listeners.copy()
    _listeners.clear()
    try:
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            yield
    finally:
        _listeners[:] = outer_listeners


_resuming: list[bool] = []


def refuse_idle(message: str) -> None:
    """Refuse an option that would have no effect. A run that has begun with it only warns."""
    if not _resuming:
        raise InputError(message)
    warn(message)


@contextlib.contextmanager
def resuming() -> Iterator[None]:
    """Let a run go on with the idle options that an earlier release accepted."""
    _resuming.append(True)
    try:
        yield
    finally:
        _resuming.pop()


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_range(
    name: str, value: object, least: float, below: float = math.inf, closed: bool = False
) -> None:
    """Refuse a number outside `[least, below)`, or `[least, below]` if `closed`.

    An array passes, since it may be traced.
    """
    allowed = hasattr(value, "dtype")
    if isinstance(value, Real):
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise InputError(f"{name} is too large for a floating-point number.")
        allowed = least <= float(value) < below or (closed and value == below)
    if not allowed:
        limit = f" and {'at most' if closed else 'below'} {below:,}" if below < math.inf else ""
        raise InputError(f"{name} must be a number of at least {least:g}{limit}, not {value!r}.")


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    choices = list(choices)
    near = difflib.get_close_matches(word, choices, 1)
    return f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(choices)}."
