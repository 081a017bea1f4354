"""Write inspect.html and clients.csv, from a run of `local`, a method and `centralized`."""

import collections
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fedfusion_jax.engine.jobs import Point
from fedfusion_jax.files import write_text
from fedfusion_jax.inspection import sites
from fedfusion_jax.inspection.answers import WAYS, Answer, answers
from fedfusion_jax.reporting import figures, notes, plots
from fedfusion_jax.reporting.comparison import list_series
from fedfusion_jax.reporting.details import MOST_ROWS, alike_seeds, members_table
from fedfusion_jax.reporting.pages import picture, render_page
from fedfusion_jax.reporting.rendering import Table
from fedfusion_jax.reporting.scales import NOTHING, Scale, scale_of
from fedfusion_jax.results.records import Run
from fedfusion_jax.results.sheets import write_sheet
from fedfusion_jax.results.statistics import Estimate

_MOST_PLOTTED = 50
_OUTCOMES = {"yes": "helps {}", "no": "hurts {}", "unclear": "is too close to call for {}"}


def write_inspection(out: Path, run: Run, point: Point) -> tuple[str, dict[str, str]]:
    """Write both files into `out`, and return the conclusion and each client's sentence."""
    ways = list_series([run])
    scale, seeds = scale_of(ways), alike_seeds(ways)
    found, data = answers(ways, scale), point.federations[seeds[0]]
    component = sites.components(point, seeds[0])
    frame = pd.DataFrame(
        {
            "client": run.client_names,
            "site": run.sites or "",
            "component": -1 if component is None else component,
            "examples": np.asarray(data.train.size),
            "test_examples": ways[0].records[0].by_client["test_examples"].astype(int),
            "labels": sites.labels(point.dataset, data),
        }
    ).join([sites.features(point.dataset, data), _score_columns(found)])
    write_sheet(out / "clients.csv", [], [{name: x.to_numpy() for name, x in frame.items()}])

    names = [f"Client {name}" if name.isdigit() else name for name in run.client_names]
    sentences = {name: answer.sentence(scale) for name, answer in zip(names, found, strict=True)}
    counts = collections.Counter(answer.verdict for answer in found)
    outcomes = [
        text.format(counts[verdict]) for verdict, text in _OUTCOMES.items() if counts[verdict]
    ]
    outcome = " and ".join(outcomes or ["can be judged for none"])
    conclusion = f"Federating by {ways[1].label} {outcome} of the {len(found)} sites."
    members = {
        int(number): np.flatnonzero(frame.component == number).tolist()
        for number in np.unique(frame.component[frame.component >= 0])
    }
    html = render_page(
        "inspect.html",
        title=f"The sites of {Path(point.config.dataset).name}",
        conclusion=conclusion,
        protocol=notes.protocol([run]),
        summary=run.summary,
        sentences=list(sentences.items())[:MOST_ROWS],
        left_out=max(len(found) - MOST_ROWS, 0),
        scale=scale,
        seeds=seeds,
        folds=run.config.get("folds"),
        federated=ways[1].label,
        guessing=notes.guessing_note(run),
        scores=_scores_table(frame, found, scale),
        plot=picture(_plot(names[:_MOST_PLOTTED], found[:_MOST_PLOTTED], scale), "Scores by site"),
        sites=_sites_table(frame),
        labels=data.task == "classification" and picture(plots.plot_labels(run), "Labels by site"),
        components=members_table(run, members),
        most_clients=sites.MOST_CLIENTS,
    )
    write_text(out / "inspect.html", html)
    return conclusion, sentences


def _score_columns(found: Sequence[Answer]) -> pd.DataFrame:
    def row(answer: Answer) -> dict[str, object]:
        cells: dict[str, object] = {}
        for name, x in zip((*WAYS, "gain"), (*answer.scores, answer.gain), strict=True):
            low, high = (x and x.interval) or (np.nan, np.nan)
            cells |= {name: x.mean if x else np.nan, f"{name}_low": low, f"{name}_high": high}
        return cells | {"guessing": answer.guessing, "worth_it": answer.verdict}

    return pd.DataFrame(map(row, found))


def _scores_table(frame: pd.DataFrame, found: Sequence[Answer], scale: Scale) -> Table:
    def cell(x: Estimate | None) -> str:
        ends = " [{}, {}]".format(*map(scale.number, x.interval)) if x and x.interval else ""
        return scale.number(x.mean) + ends if x else NOTHING

    rows = [
        [
            name,
            f"{tested:,}",
            *map(cell, answer.scores),
            scale.number(answer.guessing),
            f"{scale.difference(gain.mean)} {scale.interval(gain)}" if gain else NOTHING,
        ]
        for name, tested, answer in zip(frame.client, frame.test_examples, found, strict=True)
        for gain in [answer.gain]
    ]
    header = ["Site", "Scored on", *map(str.title, WAYS), "Guessing", "Federated − alone"]
    return Table(header, rows[:MOST_ROWS])


def _sites_table(frame: pd.DataFrame) -> Table:
    def numbers(column: str, form: str) -> list[str]:
        return [format(x, form) if x >= 0 else "" for x in frame[column]]

    columns = {
        "Site": frame.client,
        "Domain": frame.site.where(frame.site != frame.client, ""),
        "Component": numbers("component", "d"),
        "Trains on": numbers("examples", ","),
        "Labels": frame.labels,
        "Gaps": numbers("gaps", ".0%"),
        "Most gaps": frame.most_gaps,
        "Shift": numbers("shift", ".2f"),
        "Most shifted": frame.most_shifted,
    }
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    return Table(list(shown), [list(row) for row in zip(*shown.values(), strict=True)][:MOST_ROWS])


def _plot(names: Sequence[str], found: Sequence[Answer], scale: Scale) -> Figure:
    figure = figures.new_figure(7, 0.8 + len(names) * (0.55 if len(names) < 13 else 0.26))
    axes = figure.subplots()
    for row, answer in enumerate(found):
        axes.vlines(scale.factor * answer.guessing, row - 0.4, row + 0.4, "0.4", ":")
        for way, x in enumerate(answer.scores):
            if x:
                height, look = row + 0.25 * (way - 1), figures.look(way)
                axes.plot(scale.factor * x.mean, height, **look)
                ends = np.multiply(scale.factor, x.interval or [x.mean] * 2)
                axes.plot(ends, [height] * 2, color=look["color"], linewidth=1)
    figures.name_rows(axes, [figures.shorten(name, 30) for name in names])
    axes.set_xlabel(scale.axis, **figures.literal())
    handles = [Line2D([], [], **figures.look(way)) for way in range(len(WAYS))]
    handles.append(Line2D([], [], color="0.4", linestyle=":"))
    figures.legend_below(figure, handles, [*WAYS, "guessing"])
    return figure
