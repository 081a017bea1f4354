"""Time and memory of loading a large table, against pandas and scikit-learn.

    python -m experiments.tables [ROWS] [REPEATS]

Each measurement is a process of its own, and the contenders take turns. Time is CPU time after
the imports, and memory is the peak above what the imports took. Both contenders end with float32
inputs for a training set and a stratified test set.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from tabulate import tabulate

NUMERIC, CATEGORICAL = 40, 9  # and the label makes 50 columns


def write(folder: Path, rows: int) -> None:
    """Measurements with four decimals, a quarter of them with gaps, and columns of 5 categories."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    rng = np.random.default_rng(0)
    columns = {}
    for at in range(NUMERIC):
        gaps = rng.random(rows) < (0.05 if at % 4 == 0 else 0)
        columns[f"marker_{at}"] = pa.array(rng.normal(50, 10, rows).round(4), mask=gaps)
    for at in range(CATEGORICAL):
        names = pa.array(["north", "east", "south", "west", "centre"])
        columns[f"kind_{at}"] = names.take(rng.integers(5, size=rows))
    table = pa.table(columns | {"label": rng.integers(2, size=rows)})
    pyarrow.parquet.write_table(table, folder / f"{rows}.parquet")
    options = pyarrow.csv.WriteOptions(quoting_style="none")
    pyarrow.csv.write_csv(table, folder / f"{rows}.csv", options)


def ours():
    import fedfusion_jax.data.tables.loading  # noqa: F401
    from fedfusion_jax.data import load

    return lambda path: load(path).x


def theirs():
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.model_selection import train_test_split
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    def load(path: Path) -> np.ndarray:
        frame = pd.read_csv(path) if path.suffix == ".csv" else pd.read_parquet(path)
        label = frame.pop("label")
        train, test = train_test_split(frame, test_size=0.2, stratify=label, random_state=0)
        numbers = make_pipeline(StandardScaler(), SimpleImputer(add_indicator=True))
        categories = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
        encoder = make_column_transformer(
            (numbers, frame.columns[:NUMERIC]), (categories, frame.columns[NUMERIC:])
        )
        x = encoder.fit_transform(train).astype(np.float32)
        encoder.transform(test).astype(np.float32)
        return x

    return load


def measure(contender: str, path: Path) -> None:
    load = {"ours": ours, "theirs": theirs}[contender]()
    before, start = psutil.Process().memory_info().rss, time.process_time()
    shape = load(path).shape
    seconds = time.process_time() - start
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([seconds, (peak - before) / 1e6, shape]))


def in_a_process(*arguments: object) -> str:
    command = [sys.executable, "-m", "experiments.tables", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


def compare(path: Path, repeats: int) -> list[str]:
    runs = [
        [json.loads(in_a_process("measure", name, path)) for name in ("ours", "theirs")]
        for _ in range(repeats)
    ]
    assert all(one[2] == other[2] for one, other in runs), "the contenders' inputs differ in shape"
    cells = []
    for at, form in ((0, "{:.1f} s"), (1, "{:,.0f} MB")):
        cells += [form.format(statistics.median(run[who][at] for run in runs)) for who in (0, 1)]
        ratios = [one[at] / other[at] for one, other in runs]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return cells


def main(rows: int = 1_000_000, repeats: int = 3) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (rows // 10, rows):
            in_a_process("write", folder, size)  # a child's peak starts at its parent's
            for suffix in ("csv", "parquet"):
                cells = compare(Path(folder, f"{size}.{suffix}"), repeats)
                lines.append([f"{size:,}", suffix, *cells])
    titles = ["Rows", "File", "Time", "Theirs", "Ratio", "Memory", "Theirs", "Ratio"]
    print(tabulate(lines, titles, "github"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["measure", contender, path]:
            measure(contender, Path(path))
        case ["write", folder, rows]:
            write(Path(folder), int(rows))
        case numbers:
            main(*map(int, numbers))
