"""What `fedfusion tune` tried: the ranges, the winners, and the score against each option."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import figures
from fedfusion_jax.reporting.comparison import label_of
from fedfusion_jax.reporting.rendering import Table
from fedfusion_jax.reporting.scales import NOTHING, Scale
from fedfusion_jax.results.reader import RunLike, read_runs
from fedfusion_jax.results.records import Run
from fedfusion_jax.results.sheets import read_sheet

_PANELS_IN_A_ROW = 3
_STATES: dict[str, dict[str, Any]] = {
    "complete": {"marker": "o", "color": figures.COLOURS[0]},
    "pruned": {"marker": "o", "color": "0.55", "markerfacecolor": "none"},
    "diverged": {"marker": "x", "color": "black"},
    "winner": {"marker": "*", "color": figures.COLOURS[1], "markersize": 13},
}


def _scale(run: Run) -> Scale:
    metric = run.tuning["metric"]
    return Scale("accuracy" if "accuracy" in metric else metric, examples="validation")


def _value(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _range(span: dict[str, Any]) -> str:
    if "choices" in span:
        return ", ".join(map(_value, span["choices"]))
    return f"{_value(span['low'])} to {_value(span['high'])}" + ", log" * span.get("log", False)


def trials_of(run: Run) -> pd.DataFrame:
    """The cells of trials.csv as text, but for `score`, and with each `algorithm` as typed."""
    searches = run.tuning["algorithms"]
    options = sorted({name for search in searches.values() for name in search["ranges"]})
    sheet = read_sheet(run.tuning["trials_file"], ("algorithm", "trial", "score", "state"), options)
    return sheet.cells.assign(
        algorithm=np.array([*searches, None])[sheet.positions("algorithm", list(searches))],
        trial=sheet.integers("trial"),
        score=_numbers(sheet.cells.score),
    )


def _numbers(cells: pd.Series) -> pd.Series:
    return pd.to_numeric(cells.str.replace(",", "."), errors="coerce")


def tuning_table(run: Run) -> Table:
    """A row for each option of each algorithm: its range and the winner's value."""
    trials, scale, rows = trials_of(run), _scale(run), []
    for algorithm, search in run.tuning["algorithms"].items():
        states = trials.state[trials.algorithm == algorithm].value_counts().sort_index()
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        score = NOTHING if search["score"] is None else scale.number(search["score"])
        first = [label_of(algorithm), counts, score]
        for option, span in search["ranges"].items():
            tried = _range(span) + " (widened)" * (option in search.get("widened", ()))
            winner = _value(search["winner"].get(option, NOTHING))
            edge = " (on the edge)" * (option in search.get("on_edge", ()))
            rows.append([*first, option, tried, winner + edge])
            first = ["", "", ""]
    return Table(["Algorithm", "Trials", "Held-out score", "Option", "Range", "Winner"], rows)


def plot_tuning(run: RunLike) -> Figure:
    """Each trial's held-out score against each option, with a panel for each algorithm's option.

    A pruned trial has the score at which it was stopped, and a diverged one lies on the axis.
    """
    run = read_runs(run)[0]
    searches = run.tuning.get("algorithms", {})
    panels = [(name, option) for name, search in searches.items() for option in search["ranges"]]
    if not panels:
        raise InputError(f"{run.folder} has no trials. Name a folder that fedfusion tune wrote.")
    trials, scale, columns = trials_of(run), _scale(run), min(len(panels), _PANELS_IN_A_ROW)
    rows = -(-len(panels) // columns)
    figure = figures.new_figure(8, 0.3 + 2.3 * rows)
    grid = figure.subplots(rows, columns, sharey=True, squeeze=False)
    for axes in grid.flat[len(panels) :]:
        axes.remove()
    for axes, (algorithm, option) in zip(grid.flat, panels, strict=False):
        own, span = trials[trials.algorithm == algorithm], searches[algorithm]["ranges"][option]
        x, states = _numbers(own[option]), own.state
        if "choices" in span:
            codes, names = own[option].factorize(sort=True)
            x = pd.Series(codes, own.index)
            figures.name_ticks(axes.xaxis, list(names), 12)
            axes.set_xlim(-0.5, len(names) - 0.5)
        elif span.get("log"):
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        states = states.mask(own.trial == searches[algorithm]["trial"], "winner")
        for state, style in _STATES.items():
            at, y = x[states == state], scale.factor * own.score[states == state]
            if state == "diverged":
                y, style = 0 * at, style | {"transform": axes.get_xaxis_transform()}
            axes.plot(at, y, linestyle="none", clip_on=not len(at), **style)
        axes.set_title(figures.shorten(label_of(algorithm), 30), fontsize=10, **figures.literal())
        axes.set_xlabel(option, **figures.literal())
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[:, 0]:
        axes.set_ylabel("Held-out score" + " (%)" * (scale.factor > 1))
    handles = [Line2D([], [], linestyle="none", **style) for style in _STATES.values()]
    figures.legend_below(figure, handles, list(_STATES))
    return figure
