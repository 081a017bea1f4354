"""The worker process: one JSON line to the driver when ready, and one after each repeat."""

import gc
import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from experiments.benchmark.work import Job, Work


def main() -> None:
    gc.set_threshold(50_000, 20, 100)  # as our command line does; the peers get it too
    # Libraries print, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def serve(repeat: Callable[[], float], **facts: Any) -> None:
        reply(**facts)
        for _ in sys.stdin:
            began = time.perf_counter()
            value = repeat()
            reply(seconds=time.perf_counter() - began, value=value)

    orders = json.loads(sys.argv[2])
    job = Job(**orders | {"work": Work(**orders["work"])})
    importlib.import_module(f"experiments.benchmark.contenders.{sys.argv[1]}").main(job, serve)


if __name__ == "__main__":
    main()
