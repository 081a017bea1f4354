"""Plots that compare algorithms: over the rounds, the simulated time or the bytes, and by seed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import figures
from fedfusion_jax.reporting.comparison import Series, further_numbers, series_of
from fedfusion_jax.reporting.scales import scale_of
from fedfusion_jax.results import statistics
from fedfusion_jax.results.reader import Runs
from fedfusion_jax.results.records import Record

_KINDS = {
    "weighted": "Client {}, weighted by size",
    "mean": "Mean client {}",
    "worst": "Worst client's {}",
}
_METRICS = ("test_accuracy", "test_loss", "train_loss", *(f"client_accuracy_{k}" for k in _KINDS))
_DASHES: tuple[Any, ...] = ("-", "--", "-.", (0, (5, 1, 1, 1, 1, 1)))
_MARKS = 6  # on a curve
_TIMES = 400


def plot_curves(runs: Runs, metric: str | None = "test_accuracy") -> Figure:
    """Learning curves: the mean over seeds, in a band of one standard deviation.

    An algorithm with a diverged seed has no mean. Each of its seeds is a thin line, which ends in
    a cross if it diverged.
    References, which are not federated methods, are dotted. With `None`, or if the task has no
    accuracy, it shows the task's main metric.
    """
    return _curves(series_of(runs), metric, "round")


def plot_time(runs: Runs, metric: str | None = None) -> Figure:
    """`plot_curves` against the simulated seconds, with each score held until the next test."""
    return _curves(series_of(runs), metric, "seconds")


def _curves(everything: Sequence[Series], metric: str | None, against: str) -> Figure:
    if metric is None or (
        metric == "test_accuracy" and not any(_has(s, metric) for s in everything)
    ):
        metric = f"test_{scale_of(everything).name}"
    if metric not in (known := [*_METRICS, *further_numbers(everything)]):
        raise InputError(f"Unknown metric {metric!r}. Choose from: {', '.join(known)}.")
    if against == "seconds" and not any(series.timed for series in everything):
        raise InputError("None of these runs has a clock. Give one --profiles.")
    figure = figures.new_figure(7, 3.8)
    axes = figure.subplots()
    _draw_all(figure, {against: axes}, everything, metric)
    records = [record for series in everything for record in series.records if record.rounds]
    if against == "round":
        figures.style_rounds(axes, max([1, *(record.history["round"][-1] for record in records)]))
    else:
        ends = [record.until for record in records if record.until]
        axes.set(xlabel="Simulated seconds", xlim=(0, max(ends, default=None)))
    return figure


def plot_bytes(runs: Runs) -> Figure:
    """The main metric against the bytes that all clients have sent, and been sent, so far."""
    everything = series_of(runs)
    if not any(statistics.cost(series.records, "bytes_up") for series in everything):
        raise InputError("None of these runs counted its bytes. Repeat one with this release.")
    figure = figures.new_figure(7, 3.4)
    panels = dict(zip(("bytes_up", "bytes_down"), figure.subplots(1, 2, sharey=True), strict=True))
    _draw_all(figure, panels, everything, f"test_{scale_of(everything).name}")
    for name, axes in panels.items():
        axes.set(xscale="log", xlabel=f"Sent {name.removeprefix('bytes_')} so far")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(
            LogLocator(subs=(1, 3) if high < 50 * low else (1,), numticks=5)
        )
        axes.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())
    return figure


def plot_scores(runs: Runs) -> Figure:
    """Each algorithm's score in each run: a dot per seed, and a bar at their mean."""
    everything = series_of(runs)
    algorithms = list(dict.fromkeys(series.algorithm for series in everything))
    scale, figure = scale_of(everything), figures.new_figure(7, 1 + 0.25 * len(everything))
    axes = figure.subplots()
    labels = []
    for row, series in enumerate(everything):
        colour = figures.look(algorithms.index(series.algorithm))["color"]
        scores = [scale.factor * s for s in map(statistics.score, series.records) if s is not None]
        axes.plot(scores, [row] * len(scores), "o", color=colour, markersize=4, alpha=0.5)
        diverged = statistics.count_diverged(series.records)
        if scores and not diverged:
            axes.plot(np.mean(scores), row, "|", color=colour, markersize=13, markeredgewidth=2)
        labels.append(figures.shorten(series.label, 60) + f", {diverged} diverged" * (diverged > 0))
    figures.name_rows(axes, labels)
    axes.set_xlabel(scale.axis, **figures.literal())
    return figure


def _has(series: Series, metric: str) -> bool:
    return any(np.isfinite(record.history.get(metric, np.nan)).any() for record in series.records)


def _axis(everything: Sequence[Series], metric: str) -> tuple[str, int]:
    """The title of an entry of the histories, and the factor on its values."""
    prefix, _, name = metric.partition("_")
    inner, _, kind = name.rpartition("_")
    if prefix == "client" and kind in _KINDS:
        scale = scale_of(everything, inner)
        return scale.title(_KINDS[kind]), scale.factor
    if prefix in ("test", "unseen"):
        scale = scale_of(everything, name)
        return scale.axis if prefix == "test" else scale.title("Unseen clients' {}"), scale.factor
    return "Training loss" if metric == "train_loss" else metric, 1


def _draw_all(
    figure: Figure, panels: dict[str, Axes], everything: Sequence[Series], metric: str
) -> None:
    """Draw `metric` in each panel, against `round`, `seconds` or the running total of bytes."""
    title, factor = _axis(everything, metric)
    handles, labels = [], []
    for at, series in enumerate(everything):
        counted = all(_has(series, x) for x in panels)
        if "bytes_up" in panels:
            counted = bool(statistics.cost(series.records, "bytes_up"))
        if not counted or not (metric in _METRICS or _has(series, metric)):
            continue
        # Later curves are thinner and marked elsewhere, so that none hides one that it lies on.
        place = at / len(everything)
        dashes = _DASHES[at // len(figures.COLOURS) % len(_DASHES)] if series.federated else ":"
        style: dict[str, Any] = figures.look(at) | {
            "linestyle": dashes,
            "linewidth": 2.4 - 1.8 * place,
        }
        handles.append(Line2D([], [], **style))
        labels.append(series.label + ("" if series.federated else " (reference)"))
        for against, axes in panels.items():
            points = {
                r: _points(r, against, metric, factor)
                for r in series.records
                if metric in r.history and against in r.history
            }
            _draw_series(axes, against, points, style, place)
    if "round" in panels and any(r.diverged_round for s in everything for r in s.records):
        handles.append(Line2D([], [], color="black", marker="x", linewidth=0.7))
        labels.append("a seed that diverged")
    for axes in panels.values():
        axes.grid(axis="y", color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    axes = figure.axes[0]
    axes.set_ylabel(figures.shorten(title, 44), **figures.literal())
    low, high = axes.get_ylim()
    if factor > 1:
        axes.set_ylim(max(low, -1), min(high, 101))
    elif high > 100 and metric.endswith(("_loss", "_perplexity")):  # or one would flatten the rest
        axes.set_yscale("log")
    if handles:
        figures.legend_below(figure, handles, labels)


def _points(record: Record, against: str, metric: str, factor: int) -> pd.DataFrame:
    """The finite `x` and `y`, by round."""
    rounds = record.history["round"]
    x = record.history[against]
    x = np.cumsum(x, dtype=float) if against.startswith("bytes") else x
    points = pd.DataFrame({"x": x, "y": factor * record.history[metric]}, rounds, dtype=float)
    return points[np.isfinite(points.y) & (points.x > 0)]


def _held(points: dict[Record, pd.DataFrame]) -> dict[Record, pd.DataFrame]:
    """The healthy seeds' points at common times, each with the score of its latest test by then."""
    healthy = {r: own for r, own in points.items() if len(own) and not r.diverged_round}
    if not healthy:
        return points
    start = max(own.x.iloc[0] for own in healthy.values())
    end = min(record.until or own.x.iloc[-1] for record, own in healthy.items())
    times = np.linspace(start, max(start, end), _TIMES)
    return points | {
        record: own.iloc[np.searchsorted(own.x, times, "right") - 1]
        .assign(x=times)
        .reset_index(drop=True)
        for record, own in healthy.items()
    }


def _draw_series(
    axes: Axes,
    against: str,
    points: dict[Record, pd.DataFrame],
    style: dict[str, Any],
    place: float,
) -> None:
    colour = style["color"]
    if against == "seconds":
        points = _held(points)
    for record, own in points.items():
        if record.diverged_round and len(own):
            axes.plot(own.x, own.y, color=colour, linewidth=0.7)
            axes.plot(own.x.iloc[-1], own.y.iloc[-1], "x", color="black", zorder=3)
        elif record.diverged_round and against == "round":  # only its round is known
            edge = axes.get_xaxis_transform()
            axes.plot(record.diverged_round, 0, "x", color="black", transform=edge, clip_on=False)
    healthy = [own for record, own in points.items() if not record.diverged_round]
    if len(healthy) < len(points) or not healthy:
        thin_style: dict[str, Any] = {**style, "linewidth": 0.7}
        for own in healthy:
            markevery = max(len(own) // _MARKS, 1)
            axes.plot(own.x, own.y, **thin_style, markevery=markevery)
        return
    together = pd.concat(healthy)
    if any(record.until for record in points):  # the clock ends seeds in different rounds
        together = together[together.groupby(level=0).y.transform("size") == len(healthy)]
    by_round = together.groupby(level=0)
    (x, mean), std = by_round.mean().to_numpy().T, by_round.y.std().fillna(0).to_numpy()
    every = max(len(x) // _MARKS, 1)
    axes.plot(x, mean, **style, markevery=(int(place * every), every))
    if len(x) == 1:
        axes.errorbar(x, mean, std, color=colour, fmt="none", capsize=3)
    else:
        axes.fill_between(x, mean - std, mean + std, color=colour, alpha=0.16, linewidth=0)
