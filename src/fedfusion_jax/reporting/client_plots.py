"""Plots that compare algorithms client by client."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting import figures
from fedfusion_jax.reporting.comparison import Series, series_of
from fedfusion_jax.reporting.scales import scale_of
from fedfusion_jax.results.reader import Runs

_MOST_DOTS = 300
_MOST_NAMED = 50


def scored_by_client(everything: Sequence[Series]) -> bool:
    """Whether any of them has its main metric for each client."""
    records = (record for series in everything for record in series.records)
    return any(np.isfinite(r.by_client.get(r.metric, np.nan)).any() for r in records)


def rounds_trained(everything: Sequence[Series]) -> dict[int, np.ndarray]:
    """Each client's count in the first seed, by the place of each series that has clients."""
    firsts = ((series.run, series.records[0]) for series in everything)
    return {
        at: record.rounds_trained(run.label_counts[record.seed])
        for at, (run, record) in enumerate(firsts)
        if record.rounds and not record.pooled
    }


def plot_clients(runs: Runs) -> Figure:
    """The spread of the main metric over the clients of all seeds, in the latest test.

    A box spans the middle half, and its line the worst to the best. Unseen clients are crosses.
    """
    everything = series_of(runs)
    if not scored_by_client(everything):
        raise InputError("Nothing here has scores by client, as a History or an old run has not.")
    scale, figure = scale_of(everything), figures.new_figure(7, 0.9 + 0.42 * len(everything))
    axes, rng = figure.subplots(), np.random.default_rng(0)
    for row, series in enumerate(everything):
        own = [r.by_client[r.metric] for r in series.records if r.metric in r.by_client]
        unseen = np.isin(series.run.client_names, series.run.unseen_clients)
        scores = scale.factor * np.reshape(own, (-1, len(unseen)))
        seen, held_out = (x[np.isfinite(x)] for x in (scores[:, ~unseen], scores[:, unseen]))
        colour = figures.look(row)["color"]
        if len(seen):
            worst, low, median, high, best = np.percentile(seen, [0, 25, 50, 75, 100])
            axes.hlines(row, worst, best, colour, linewidth=1)
            axes.barh(row, high - low, 0.6, low, color=colour, alpha=0.2)
            axes.vlines(median, row - 0.3, row + 0.3, colour, linewidth=2)
        for values, marker, shade in ((seen, ".", colour), (held_out, "x", "black")):
            dots = rng.permutation(values)[:_MOST_DOTS]
            heights = row + rng.uniform(-0.25, 0.25, len(dots))
            axes.plot(dots, heights, marker, color=shade, markersize=5, alpha=0.6)
    axes.use_sticky_edges = False
    figures.name_rows(axes, [figures.shorten(series.label, 44) for series in everything])
    axes.set_xlabel(f"{scale.axis} of each client", **figures.literal())
    return figure


def plot_participation(runs: Runs) -> Figure:
    """In how many rounds each client trained, under the first seed. The runs share their clients.

    Algorithms that chose alike are drawn once. Beyond 50 clients, these are sorted by their count.
    """
    everything = series_of(runs)
    counts = rounds_trained(everything)
    if len({tuple(everything[at].run.client_names) for at in counts}) != 1:
        raise InputError("These runs have no clients in common. Plot runs on the same partition.")
    names, figure = everything[min(counts)].run.client_names, figures.new_figure(7, 3)
    axes, alike = figure.subplots(), dict[bytes, list[int]]()
    for at, own in counts.items():
        alike.setdefault(own.tobytes(), []).append(at)
    counts = {places[0]: counts[places[0]] for places in alike.values()}
    for place, (at, own) in enumerate(counts.items()):
        if len(names) <= _MOST_NAMED:
            width = 0.8 / len(counts)
            lefts = np.arange(len(names)) - 0.4 + place * width
            axes.bar(lefts, own, width, align="edge", color=figures.look(at)["color"])
        else:
            thickness = 2.8 - 2 * place / len(counts)
            axes.plot(np.sort(own)[::-1], color=figures.look(at)["color"], linewidth=thickness)
    if len(names) <= _MOST_NAMED:
        figures.name_ticks(axes.xaxis, names, _MOST_NAMED)
    axes.set_xlabel("Client" if len(names) <= _MOST_NAMED else "Clients, from the most chosen")
    axes.set(ylabel="Rounds trained", ylim=(0, None))
    axes.margins(x=0.01)
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    handles = [Line2D([], [], color=figures.look(at)["color"], linewidth=4) for at in counts]
    labels = ["; ".join(everything[at].label for at in places) for places in alike.values()]
    figures.legend_below(figure, handles, labels)
    return figure
