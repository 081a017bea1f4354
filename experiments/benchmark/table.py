"""The Markdown tables, computed from the result file alone."""

import statistics
from typing import Any

Record = dict[str, Any]

_LEGEND = """\
Written by `python -m experiments.benchmark`. Every repeat is whole rounds with aggregation and
without evaluation, by SGD at 0.01 with momentum 0.9, on data that was dealt beforehand.

| Column | Meaning |
|---|---|
| Examples/s | The median of the interleaved repeats, then the slowest and the fastest. |
| Round | The median time of a round, for all seeds together. |
| Time ratio | That time over the first row's. Above 1, the first row is faster. |
| Of peak | The arithmetic of dense layers and direct convolutions, as a share of the measured \
matrix-product rate. |
| Start-up | From the start of the process until it is ready, less compilation. Flower's includes \
a round. |
| Compile | Tracing and compilation, plus what the first repeat took beyond the median. |
| Memory | Peak resident host memory. With several processes it is the sum of their peaks, so \
shared pages count more than once. |
| Whole run | Start-up, compilation and every round; in brackets, over the first row's. |
"""


def _measured(row: Record) -> bool:
    return "absent" not in row and "failed" not in row


def _times(row: Record) -> list[float]:
    return row["repeats_s"] or row["warm_up_s"]


def _round_time(row: Record) -> float:
    return statistics.median(_times(row)) / row["work"]["rounds"]


def _whole_run(row: Record) -> float:
    return row["start_s"] + row["compile_s"] + sum(row["warm_up_s"] + row["repeats_s"])


def _name(row: Record) -> str:
    name = ", ".join(filter(None, (row["contender"], row["label"])))
    return f"{name} ({row['version']})" if "version" in row else name


def _cells(row: Record, first: Record, case: Record) -> list[str]:
    times, examples = _times(row), row["examples_per_repeat"]
    median = statistics.median(times)
    peak = case["machine"]["matrix_product_gflops"] * 1e9
    digits = 3 if case["machine"]["devices"].endswith("cpu") else 5
    cells = [
        f"{examples / median:,.0f} ({examples / max(times):,.0f} to {examples / min(times):,.0f})",
        f"{_round_time(row):.{digits}f} s",
        f"{_round_time(row) / _round_time(first):.2f}",
        f"{examples / median * row['flops_per_example'] / peak:.0%}",
        f"{row['start_s']:.1f} s",
        f"{row['compile_s'] + max(row['warm_up_s'][0] - median, 0):.1f} s",
        f"{row['peak_mb']:,} MB",
    ]
    if case["whole_run"]:
        cells.append(f"{_whole_run(row):.1f} s ({_whole_run(row) / _whole_run(first):.2f})")
    return cells


def _setting(row: Record, case: Record) -> str:
    work, machine = row["work"], case["machine"]
    settings = ", ".join(f"{name} {value}" for name, value in work.items() if value is not None)
    repeats = len(row["repeats_s"])
    timed = f"{repeats} timed repeats after one to warm up" if repeats else "One repeat"
    return (
        f"The first row's repeat: {settings}. {timed}, on {machine['cores']} cores of "
        f"{machine['processor']} with {machine['memory_gb']} GB ({machine['devices']}; matrix "
        f"products at {machine['matrix_product_gflops']} GFLOP/s), {machine['date']}."
    )


def _memory_trend(row: Record) -> str:
    resident, rounds = row["resident_mb"], row["work"]["rounds"]
    marks = sorted({max(len(resident) * tenths // 10, 1) for tenths in (1, 5, 10)})
    points = ", ".join(f"{resident[mark - 1]:,} MB after round {mark * rounds}" for mark in marks)
    return f"Resident memory of {_name(row)}: {points}."


def _section(name: str, case: Record) -> str:
    measured = [row for row in case["rows"] if _measured(row)]
    parts = [f"## {name}: {case['title']}"]
    if case["quick"]:
        parts.append("Run with `--quick`: these figures say nothing about speed.")
    if measured:
        columns = ["Contender", "Examples/s", "Round", "Time ratio", "Of peak", "Start-up"]
        columns += ["Compile", "Memory", *(["Whole run"] if case["whole_run"] else [])]
        lines = [columns, ["---"] + ["---:"] * (len(columns) - 1)]
        lines += [[_name(row), *_cells(row, measured[0], case)] for row in measured]
        parts.append(_setting(measured[0], case))
        parts.append("\n".join(f"| {' | '.join(line)} |" for line in lines))
    for row in case["rows"]:
        if "absent" in row:
            parts.append(f"{_name(row)} is absent ({row['absent']}).")
        elif "failed" in row:
            parts.append(f"{_name(row)} failed. {row['failed']}")
        elif len(row["resident_mb"]) > len(row["repeats_s"]) + 1:
            parts.append(_memory_trend(row))
    return "\n\n".join(parts) + "\n"


def render(results: dict[str, Record]) -> str:
    sections = (_section(name, case) for name, case in results.items())
    return "\n".join(["# Benchmark\n", _LEGEND, *sections])
