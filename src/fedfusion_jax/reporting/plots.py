"""Plots of a `Run`, a run folder or a `History`. Each returns a matplotlib `Figure`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from fedfusion_jax.errors import InputError
from fedfusion_jax.files import atomic_write
from fedfusion_jax.reporting import figures
from fedfusion_jax.reporting.client_plots import (
    plot_clients as plot_clients,
    plot_participation as plot_participation,
)
from fedfusion_jax.reporting.comparison import label_of
from fedfusion_jax.reporting.curves import (
    plot_bytes as plot_bytes,
    plot_curves as plot_curves,
    plot_scores as plot_scores,
    plot_time as plot_time,
)
from fedfusion_jax.reporting.tuning import plot_tuning as plot_tuning
from fedfusion_jax.results.reader import RunLike, read_run
from fedfusion_jax.results.records import Record, Run
from fedfusion_jax.results.simulated import as_run as as_run, is_history

_MOST_NAMED_CLIENTS = 50
_MOST_CLIENT_ROWS = 200
_MOST_CLUSTERED_CLIENTS = 1000
_VISIBLE_ALLOCATION = 0.05
_TIMES = FuncFormatter(lambda value, _: f"{value:g}×")


def plot_labels(run: RunLike, seed: int | None = None) -> Figure:
    """Who holds which labels, and how many examples. Clients with like labels are adjacent."""
    run = _as_run(run)
    if not run.summary.get("sized", True):
        raise InputError("A History has no labels. Give plots.as_run(history, data).")
    seed = next(iter(run.label_counts), 0) if seed is None else seed
    counts = _label_counts(run, seed)
    order = _order(run, counts, np.arange(len(counts)))
    figure = figures.new_figure(7, _height(len(order)))
    labels, sizes = figure.subplots(1, 2, sharey=True, width_ratios=[4, 1])
    _draw_labels(labels, run, counts, order)
    _draw_bars(sizes, counts.sum(axis=1)[order])
    sizes.set_xlabel("Examples")
    figure.suptitle(f"Labels by client, seed {seed}", fontsize=11)
    return figure


def plot_components(
    run: RunLike, algorithm: str | None = None, seed: int | None = None, round: int | None = None
) -> Figure:
    """One round's cohort: its labels, the inferred components, and the weights that follow.

    By default this shows the first fusion algorithm, in its last round with a finite fit. Rows are
    ordered by site and labels, which the server never sees, so blocks of components that line up
    with those were inferred. Component numbers mean nothing from one round to the next.
    """
    run = _as_run(run)
    fused = [record.algorithm for record in run.records if record.fused]
    if not fused:
        raise InputError(f"{run.folder} has no results of a fusion algorithm, so no components.")
    record = run.record(algorithm or fused[0], seed)
    if not record.fused:
        raise InputError(f"{record.algorithm} has inferred no components; {fused[0]} has.")
    if round is None:
        anyone = (record.history["clients"] < len(run.client_names)).any(axis=1)
        fitted = record.history["round"][anyone & ~record.history["fallback"].astype(bool)]
        round = int(fitted[-1]) if len(fitted) else record.rounds
    if not 1 <= round <= record.rounds:
        raise InputError(f"{record.algorithm} has rounds 1 to {record.rounds}, not {round}.")

    at, counts = round - 1, _label_counts(run, record.seed)
    cohort = record.history["clients"][at]
    by_id = np.argsort(cohort)[: (cohort < len(counts)).sum()]  # without the empty places
    if not len(by_id):
        raise InputError(f"No client took part in round {round} of {record.algorithm}.")
    order = by_id[_order(run, counts, cohort[by_id])]
    figure = figures.new_figure(8.5, _height(len(order)))
    widths = [5, 3, 2] if len(run.class_names) > 1 else [3, 2]
    *labels, components, weights = figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    for axes in labels:
        _draw_labels(axes, run, counts, cohort[order])
        axes.set_title("Labels held", fontsize=10)
    _draw_allocations(components, record.history["allocations"][at][order])
    if not labels:
        _name_clients(components, run, cohort[order])
    components.set_title("Inferred components", fontsize=10)
    _draw_bars(weights, _boosts(record, counts)[at][order])
    weights.axvline(1, color="black", linewidth=0.8, linestyle="--")
    weights.xaxis.set_major_formatter(_TIMES)
    weights.set_xlabel(f"Relative to {_usual(run)}")
    weights.set_title("Weight", fontsize=10)
    failed = ": the fit failed" if record.history["fallback"][at] else ""
    _title(figure, record, f", round {round}{failed}")
    return figure


def plot_weights(run: RunLike, algorithm: str | None = None, seed: int | None = None) -> Figure:
    """Each client's weight over the rounds, relative to FedAvg's share of the same cohort.

    Beyond 200 clients it shows the range of the cohort's weights instead. By default this shows
    the first fusion algorithm, or else the first that has clients.
    """
    run = _as_run(run)
    weighted = [record for record in run.records if record.rounds and not record.pooled]
    if not weighted:
        raise InputError(f"{run.folder} has no client weights.")
    record = run.record(algorithm or max(weighted, key=lambda r: r.fused).algorithm, seed)
    if record not in weighted:
        raise InputError(f"{record.algorithm} has no client weights.")
    counts = _label_counts(run, record.seed)
    boosts = _boosts(record, counts)
    by_client = len(counts) <= _MOST_CLIENT_ROWS
    figure = figures.new_figure(7, _height(len(counts)) - 0.6 if by_client else 3.6)
    axes = figure.subplots()
    if by_client:
        _draw_weight_grid(figure, axes, run, record, boosts)
    else:
        _draw_weight_range(figure, axes, boosts)
        axes.set_ylabel(f"Weight relative to {_usual(run)}")
    figures.style_rounds(axes, record.rounds)
    _title(figure, record)
    return figure


def save_plots(run: RunLike, folder: str | Path) -> list[Path]:
    """Write curves.png and, if an algorithm inferred any, components.png. Returns their paths."""
    run = _as_run(run)
    plots = {Path(folder, "curves.png"): plot_curves(run, None)}
    fused = [record.algorithm for record in run.records if record.fused]
    if fused and has_components(run.record(fused[0])):
        plots[Path(folder, "components.png")] = plot_components(run)
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, figure in plots.items():
        with atomic_write(path) as file:
            file.write(figures.render(figure, "png"))
    return list(plots)


def has_components(record: Record) -> bool:
    """Whether it is a fusion algorithm's, in which any client ever took part."""
    return record.fused and bool(np.any(record.history["weights"] != 0))


def _as_run(run: RunLike) -> Run:
    return run if isinstance(run, Run) else as_run(run) if is_history(run) else read_run(run)


def _usual(run: Run) -> str:
    """What weights are relative to. A `History` without its data has no clients' sizes."""
    return "FedAvg" if run.summary.get("sized", True) else "equal weights"


def _label_counts(run: Run, seed: int) -> np.ndarray:
    if seed not in run.label_counts:
        seeds = ", ".join(map(str, run.label_counts))
        raise InputError(f"{run.folder} has no partition for seed {seed}. It has: {seeds}.")
    return run.label_counts[seed]


def _height(clients: int) -> float:
    """Inches for a figure with a row per client, each tall enough for its name if it has one."""
    return 2.4 + 0.1 * max(clients, 8) if clients <= _MOST_NAMED_CLIENTS else 5.4


def _title(figure: Figure, record: Record, detail: str = "") -> None:
    title = f"{figures.shorten(label_of(record.algorithm), 56)}, seed {record.seed}{detail}"
    figure.suptitle(title, fontsize=11, **figures.literal())


def _shares(counts: np.ndarray) -> np.ndarray:
    return counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)


def _boosts(record: Record, counts: np.ndarray) -> np.ndarray:
    """Weights over FedAvg's, as (rounds, cohort); NaN for an empty place or client."""
    fedavg = _shares(np.append(counts.sum(axis=1), 0)[record.history["clients"]])
    return record.history["weights"] / np.where(fedavg > 0, fedavg, np.nan)


def _has_groups(run: Run) -> bool:
    """Whether some site or domain has several clients."""
    return len(set(run.sites)) < len(run.sites)


def _order(run: Run, counts: np.ndarray, clients: np.ndarray) -> np.ndarray:
    """An order of `clients`: by site if they share any, and within those by their labels."""
    order = _order_by_labels(counts[clients]) if counts.shape[1] > 1 else np.argsort(clients)
    if not _has_groups(run):
        return order
    sites = {site: at for at, site in enumerate(dict.fromkeys(run.sites))}
    return order[np.argsort([sites[run.sites[at]] for at in clients[order]], kind="stable")]


def _order_by_labels(counts: np.ndarray) -> np.ndarray:
    """An order of the clients in which those with like labels are neighbours."""
    shares = _shares(counts)
    if 2 < len(shares) <= _MOST_CLUSTERED_CLIENTS:
        from scipy.cluster.hierarchy import leaves_list, linkage
        from scipy.spatial.distance import pdist

        return leaves_list(linkage(pdist(shares), "average"))
    # Clustering is quadratic: sort by the commonest label, then by the next.
    return np.lexsort(np.argsort(-shares, axis=1, kind="stable")[:, :2].T[::-1])


def _name_clients(axes: Axes, run: Run, clients: Sequence[int] | np.ndarray) -> None:
    if len(clients) <= _MOST_NAMED_CLIENTS:
        names = [run.client_names[at] for at in clients]
        if _has_groups(run) and all(name.isdigit() for name in names):
            names = [f"{run.client_names[at]} ({run.sites[at]})" for at in clients]
        figures.name_ticks(axes.yaxis, names, len(clients))
        axes.tick_params(axis="y", labelsize=7)
        axes.set_ylabel("Client")
    else:
        axes.set_yticks([])
        axes.set_ylabel(
            f"{len(clients):,} clients, ordered by {'site and ' * _has_groups(run)}labels"
        )


def _draw_grid(axes: Axes, values: np.ndarray, colours: str, top: float, label: str) -> None:
    """A row per client, above a colour bar. More rows than a page has pixels are averaged."""
    rows, columns = values.shape
    if rows > 2 * _MOST_CLIENT_ROWS:
        runs = np.array_split(values, 2 * _MOST_CLIENT_ROWS)
        values = np.stack([part.mean(axis=0) for part in runs])
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    image = axes.imshow(
        values, colours, vmin=0, vmax=top, aspect="auto", interpolation="nearest", extent=extent
    )
    ticks = MaxNLocator(4, steps=[1, 2, 5, 10])
    bar = axes.figure.colorbar(image, location="bottom", ticks=ticks, format=PercentFormatter(1))
    bar.set_label(label, fontsize=9)
    bar.ax.tick_params(labelsize=8)


def _draw_labels(axes: Axes, run: Run, counts: np.ndarray, clients: np.ndarray) -> None:
    shares = _shares(counts[clients])
    _draw_grid(axes, shares, "Blues", top=shares.max() or 1, label="Share of the client's examples")
    figures.name_ticks(axes.xaxis, run.class_names, most=25)
    _name_clients(axes, run, clients)
    axes.set_xlabel("Label")


def _draw_allocations(axes: Axes, allocations: np.ndarray) -> None:
    """The components in use, ordered so that they run down the diagonal."""
    allocations = np.nan_to_num(allocations)
    peaks = allocations.max(axis=0)
    used = np.flatnonzero(peaks >= min(_VISIBLE_ALLOCATION, peaks.max()))
    mass = np.maximum(allocations[:, used].sum(axis=0), 1e-9)
    centres = np.arange(len(allocations)) @ allocations[:, used] / mass
    used = used[np.argsort(centres, kind="stable")]
    _draw_grid(axes, allocations[:, used], "Oranges", top=1, label="Allocation")
    figures.name_ticks(axes.xaxis, [str(component) for component in used], most=15)
    axes.tick_params(axis="y", length=0)
    axes.set_xlabel(f"Component ({len(used)} of {len(peaks)} shown)")


def _draw_bars(axes: Axes, values: np.ndarray) -> None:
    values = np.nan_to_num(values)
    if len(values) <= _MOST_NAMED_CLIENTS:
        axes.barh(np.arange(len(values)), values, height=0.8, color="0.55")
    else:
        edges = np.arange(len(values) + 1) - 0.5
        widths = np.append(values, 0)
        axes.fill_betweenx(edges, widths, step="post", color="0.55", linewidth=0, rasterized=True)
    axes.set_xlim(left=0)
    axes.tick_params(axis="x", labelsize=8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_weight_grid(
    figure: Figure, axes: Axes, run: Run, record: Record, boosts: np.ndarray
) -> None:
    order = _order(run, run.label_counts[record.seed], np.arange(len(run.client_names)))
    grid = np.full((len(order) + 1, record.rounds), np.nan)  # the last row takes empty places
    grid[record.history["clients"], np.arange(record.rounds)[:, None]] = boosts
    image = axes.imshow(
        np.maximum(grid[order], 1e-3),  # a weight of 0 is the lowest colour, not a gap
        colormaps["RdBu_r"].with_extremes(bad="0.72"),
        LogNorm(1 / 8, 8),
        aspect="auto",
        interpolation="nearest",
        extent=(0.5, record.rounds + 0.5, len(order) - 0.5, -0.5),
    )
    _name_clients(axes, run, order)
    bar = figure.colorbar(image, ticks=2.0 ** np.arange(-3, 4), format=_TIMES, extend="both")
    bar.minorticks_off()
    absent = "\n(grey: not in the cohort)" if np.isnan(grid[order]).any() else ""
    bar.set_label(f"Weight relative to {_usual(run)}{absent}")


def _draw_weight_range(figure: Figure, axes: Axes, boosts: np.ndarray) -> None:
    known = np.isfinite(boosts).any(axis=1)
    levels = np.full((5, len(boosts)), np.nan)
    if known.any():
        levels[:, known] = np.nanpercentile(boosts[known], [0, 10, 50, 90, 100], axis=1)
    edges, colour = np.arange(len(boosts) + 1) + 0.5, figures.COLOURS[0]
    least, low, median, high, most = np.pad(levels, [(0, 0), (0, 1)], "edge")
    handles = [
        *axes.step(edges, median, where="post", color=colour),
        axes.fill_between(edges, low, high, step="post", color=colour, alpha=0.3, linewidth=0),
        axes.fill_between(edges, least, most, step="post", color=colour, alpha=0.12, linewidth=0),
    ]
    axes.axhline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(_TIMES)
    figures.legend_below(figure, handles, ["median client", "middle 80%", "whole cohort"])
