"""One fusion as a figure: each client's components and weight."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedfusion_jax.integrations.weighing import Diagnostics
from fedfusion_jax.reporting import figures

_MOST_NAMED_CLIENTS = 60
_VISIBLE_ALLOCATION = 0.05


def plot_fusion(diagnostics: Diagnostics, labels: Sequence[str]) -> Figure:
    """Allocations beside weights. Clients with the same main component are adjacent."""
    order = np.argsort(diagnostics.main_components, kind="stable")
    rows = np.arange(len(order))
    peaks = diagnostics.allocations.max(0)
    used = np.flatnonzero(peaks >= min(_VISIBLE_ALLOCATION, peaks.max()))
    figure = figures.new_figure(8, 2.2 + 0.14 * np.clip(len(rows), 6, _MOST_NAMED_CLIENTS))
    components, weights = figure.subplots(1, 2, sharey=True)

    shown = diagnostics.allocations[np.ix_(order, used)]
    image = components.imshow(
        shown, "Oranges", vmin=0, vmax=1, aspect="auto", interpolation="nearest"
    )
    figure.colorbar(image, location="bottom", format=PercentFormatter(1), label="Allocation")
    figures.name_ticks(components.xaxis, [str(component) for component in used], most=15)
    components.set_xlabel("Component")
    if len(rows) <= _MOST_NAMED_CLIENTS:
        names = [figures.shorten(labels[at], 40) for at in order]
        components.set_yticks(rows, names, fontsize=8, **figures.literal())
    else:
        components.set_yticks([])
        components.set_ylabel(f"{len(rows):,} clients, ordered by main component")

    bars = weights.barh(rows, diagnostics.weights[order], color="#56B4E9")
    marks = weights.vlines(diagnostics.shares[order], rows - 0.5, rows + 0.5, color="black")
    weights.set_xlabel("Weight")
    weights.set_ylim(len(rows) - 0.5, -0.5)
    weights.tick_params(axis="y", length=0)
    weights.spines[["top", "right"]].set_visible(False)
    figure.legend([bars, marks], ["FedFusion", "FedAvg"], loc="outside upper right", ncols=2)
    if diagnostics.fallback:
        components.set_title("The fit failed, so the weights are FedAvg's", fontsize=10)
    return figure
