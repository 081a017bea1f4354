"""What Ctrl-C and SIGTERM do during a run. Dying at any moment leaves its folder sound."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_NUMBERS = (signal.SIGINT, signal.SIGTERM)


class Stopped(Exception):
    """A signal ended the run, which has been saved."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def _handled_by(handler: Any) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in _NUMBERS if allowed}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def immediate() -> contextlib.AbstractContextManager[None]:
    """End the process at once. Python's own handler would wait for a compilation to finish."""
    return _handled_by(signal.SIG_DFL)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Note the first signal in the list, so that work can be saved. A second is immediate."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)
        for each in _NUMBERS:
            signal.signal(each, signal.SIG_DFL)

    with _handled_by(note):
        yield received
