"""Figures that leave matplotlib's global state alone and show users' text as it is."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.ticker import MaxNLocator

from fedfusion_jax.reporting.rendering import one_line

# Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#555555")
_MARKERS = "os^Dv<>"
_FALLBACK_FONTS = (
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "WenQuanYi Zen Hei",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)
_UNDATED: dict[str, dict[str, Any]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}


class NotebookFigure(Figure):
    """A figure that a notebook displays although pyplot has never been imported."""

    def _repr_png_(self) -> bytes:
        return render(self, "png", dpi=110)


def new_figure(width: float, height: float) -> Figure:
    """An empty figure, sized in inches."""
    return NotebookFigure(figsize=(width, height), layout="constrained")


def look(at: int) -> dict[str, Any]:
    """The colour and the hollow marker of series number `at`."""
    colour, marker = COLOURS[at % len(COLOURS)], _MARKERS[at % len(_MARKERS)]
    return {"color": colour, "marker": marker, "markersize": 5, "markerfacecolor": "none"}


def name_rows(axes: Axes, labels: Sequence[str]) -> None:
    """Style a plot with a named row for each series, from the top."""
    axes.set_yticks(range(len(labels)), labels, fontsize=9, **literal())
    axes.set_ylim(max(len(labels), 1) - 0.5, -0.5)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)


def render(figure: Figure, kind: str, dpi: int = 150) -> bytes:
    """The figure as `png`, `pdf` or `svg`. Equal figures give equal bytes."""
    content = io.BytesIO()
    # Publishers refuse Type 3 fonts; SVG text stays text, so a browser draws any script.
    options: Any = {"pdf.fonttype": 42, "svg.fonttype": "none", "svg.hashsalt": "fedfusion"}
    with mpl.rc_context(options), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(content, format=kind, dpi=dpi, metadata=_UNDATED.get(kind))
    return content.getvalue()


def literal() -> dict[str, Any]:
    """Properties for users' text: `a_b$` is not mathematics, and other scripts get a font."""
    installed = {font.name for font in fontManager.ttflist}
    fallbacks = [name for name in _FALLBACK_FONTS if name in installed]
    family = [*mpl.rcParams["font.family"], *fallbacks]
    return {"parse_math": False, "usetex": False, "fontfamily": family}


def shorten(text: str, most: int) -> str:
    """`text` on one line, with its middle cut out if it has more than `most` characters."""
    text = one_line(text)
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"


def name_ticks(axis: Axis, names: Sequence[str], most: int) -> None:
    """Name the rows or columns of an image; of more than `most`, every so many."""
    places = range(0, len(names), -(-len(names) // most) or 1)
    labels = [shorten(names[at], 18) for at in places]
    axis.set_ticks(places, labels, fontsize=8, **literal())
    axis.set_tick_params(length=0)
    if axis.axes.xaxis is axis and len(labels) * max(map(len, labels), default=0) > 1.5 * most:
        axis.set_tick_params(labelrotation=90)


def legend_below(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend under the axes, and make the figure taller by its height."""
    labels = [shorten(label, 80) for label in labels]
    width, height = figure.get_size_inches()
    columns = int(np.clip(width // (0.7 + 0.072 * max(map(len, labels))), 1, len(labels)))
    figure.set_size_inches(width, height + 0.21 * -(-len(labels) // columns))
    legend = figure.legend(
        handles,
        ["label"] * len(labels),  # matplotlib would skip a label that starts with "_"
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **literal())


def style_rounds(axes: Axes, last_round: int) -> None:
    """Style a plot of something over the rounds."""
    axes.set_xlabel("Round")
    axes.set_xlim(0.5, last_round + 0.5)
    axes.xaxis.set_major_locator(
        MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
    )
    axes.spines[["top", "right"]].set_visible(False)
