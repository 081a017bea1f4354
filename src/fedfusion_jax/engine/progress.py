"""A command's progress: a bar in a terminal, and plain, occasional lines in a log."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30
_COUNTS = "{n:.0f}/{total}{unit} [{elapsed}<{remaining}, {rate_noinv_fmt}{postfix}]"


class _Lines:
    """A file for tqdm, to which each new state goes as a line in place of the last one."""

    def write(self, text: str) -> None:
        if line := text.strip():
            print(line, file=sys.stderr, flush=True)


def progress_bar(total: int, unit: str, **options: Any) -> tqdm:
    """A bar over `total` of `unit`, such as "rounds". The `options` are tqdm's."""
    if sys.stderr.isatty():
        options |= {"bar_format": "{l_bar}{bar}| " + _COUNTS}
    else:
        options |= {"bar_format": "{desc}: " + _COUNTS, "file": _Lines(), "position": 0}
        options |= {"mininterval": _SECONDS_BETWEEN_LINES}
    options |= {"miniters": 0, "smoothing": 0, "leave": False}
    return tqdm(desc="starting", total=total, unit=f" {unit}", **options)


@contextlib.contextmanager
def aside(bar: tqdm, phase: str, then: str) -> Iterator[None]:
    """Show a `phase` whose time counts neither in the rate nor in the time left."""
    bar.set_description_str(phase)
    began = time.time()
    yield
    if not bar.disable:  # tqdm's `unpause` would also drop the work since the last line
        bar.start_t += time.time() - began
        bar.last_print_t = time.time()
    bar.set_description_str(then)
