"""What `simulate` returned, as a `Run` for the plots."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.results.records import Record, Run, Scoring


def is_history(source: object) -> bool:
    """Whether it is a `History`, or a dictionary of them. Asking imports no JAX."""
    return isinstance(source, Mapping) or hasattr(type(source), "to_frame")


def as_run(histories: Any, data: Any = None) -> Run:
    """A `History`, or a dictionary of them by name, as a run that every plot takes.

    After `jax.vmap`, the innermost axis counts as seeds, and each place of any outer axes as an
    algorithm of its own. `data` is the `FederatedData`, for the clients' labels and sizes.
    """
    named = histories if isinstance(histories, Mapping) else {"history": histories}
    if not named or not all(np.ndim(getattr(own, "evaluated", 0)) for own in named.values()):
        raise InputError("Give the History that simulate returns second, or a dictionary of them.")
    records = [record for name, own in named.items() for record in _records(str(name), own)]
    if data is None:  # an empty place has the number of clients as its id, and no weight
        most = max(
            r.history["clients"].max(where=r.history["weights"] != 0, initial=0) for r in records
        )
        counts = np.ones((most + 1, 1), int)
    else:
        counts = np.asarray(data.label_counts)
    for record in records:
        record.history["clients"] = np.minimum(record.history["clients"], len(counts))
    clients, classes = ([*map(str, range(size))] for size in counts.shape)
    by_seed = {record.seed: counts for record in records}
    return Run(Path("history"), {}, {"sized": data is not None}, records, by_seed, classes, clients)


def _records(name: str, history: Any) -> list[Record]:
    import jax

    from fedfusion_jax.tasks import TASKS

    reports = jax.tree.leaves_with_path(history.report)
    fields = {jax.tree_util.keystr(path, simple=True, separator="/"): x for path, x in reports}
    fields |= vars(history) | history.metrics
    arrays = {key: np.asarray(x) for key, x in fields.items() if key not in ("report", "metrics")}
    task = next(t for t in TASKS.values() if all(f"test_{m}" in arrays for m in t.metrics))
    lower = ["loss", *(key for key, metric in task.metrics.items() if metric.lower_is_better)]
    records = []
    for place in np.ndindex(arrays["round"].shape[:-1]):
        failed = np.flatnonzero(arrays["diverged"][place])
        end = int(failed[0]) + 1 if len(failed) else None
        own = {key: values[place][:end] for key, values in arrays.items() if key != "diverged"}
        for key in ("fallback", "vae_steps") if "allocations" in own else ():
            own.setdefault(key, np.zeros_like(own["round"]))
        label = f"{name} {list(place[:-1])}" if place[:-1] else name
        lost = int(own["round"][-1]) if end else None
        records.append(Record(label, (0, *place)[-1], own, True, lost, Scoring(task.main, lower)))
    return records
