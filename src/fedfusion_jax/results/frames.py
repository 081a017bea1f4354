"""Run folders as pandas frames."""

import pandas as pd

from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.results.reader import Runs, read_each
from fedfusion_jax.results.rows import partition_rows, rows_of


def read_frame(runs: Runs, name: str = "metrics") -> pd.DataFrame:
    """The CSV file `name` of run or sweep folders, checked, and with every name as it was given.

    With several runs, the first columns are `run`, its folder, and the settings that differ.
    """
    runs, wanted = read_each(runs), name.removesuffix(".csv") + ".csv"
    keys = dict.fromkeys(key for run in runs for key in run.config)
    differing = [
        key
        for key in keys
        if key not in ("format_version", "algorithm", "seeds", "options")
        and any(run.config.get(key) != runs[0].config.get(key) for run in runs)
    ]
    frames, known = [], {"partition.csv"}
    for run in runs:
        tables = [rows_of(run, record) for record in run.records]
        known.update(*tables)
        parts = [*partition_rows(run)] if wanted == "partition.csv" else []
        parts += [table[wanted] for table in tables if wanted in table]
        settings = {key: run.config.get(key) for key in differing}
        first: dict[str, object] = {"run": str(run.folder)} if len(runs) > 1 else {}
        first |= {
            k: " ".join(map(str, x)) if isinstance(x, list) else x for k, x in settings.items()
        }
        frames += [pd.DataFrame({**first, **part}) for part in parts]
    if not frames:
        names = sorted(file.removesuffix(".csv") for file in known)
        raise InputError(f"These runs have no table {name!r}. {suggest(name, names)}")
    return pd.concat(frames, ignore_index=True)
