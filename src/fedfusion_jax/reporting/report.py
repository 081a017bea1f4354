"""One self-contained HTML page over runs, with its table and figures beside it for a paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.errors import InputError
from fedfusion_jax.files import atomic_write, write_text
from fedfusion_jax.reporting import (
    client_plots,
    comparison,
    curves,
    details,
    notes,
    plots,
    tables,
    tuning,
)
from fedfusion_jax.reporting.conclusion import conclusion
from fedfusion_jax.reporting.pages import Gallery, Picture, render_page
from fedfusion_jax.reporting.privacy import only_simulated
from fedfusion_jax.reporting.scales import scale_of
from fedfusion_jax.results import statistics
from fedfusion_jax.results.layout import FUSION_FILES
from fedfusion_jax.results.reader import Runs, read_runs
from fedfusion_jax.results.records import Run

_MOST_CURVES = 10
_MOST_PLOTS = 8
_MOST_CLASSES = 1000


def write_report(
    folders: Runs,
    out: str | Path | None = None,
    target: float | None = None,
    baseline: str | None = None,
    metric: str | None = None,
    direction: str | None = None,
) -> Path:
    """Write the page, and beside it table.md, table.tex and each figure as PDF.

    `folders` are run or sweep folders. `out` is an .html file, or a folder for report.html; it
    defaults to the first of `folders`. Runs are compared by `metric`, such as `auc`, or else by
    their task's main one. `target` is a value of it, with accuracies from 0 to 1, and `baseline` an
    algorithm or a row's name. `direction`, `minimize` or `maximize`, is required for a `metric`
    that declared none. Returns the path of the page.
    """
    sources = [folders] if isinstance(folders, Run | str | Path) else list(folders)
    runs = comparison.ranked_by(read_runs(sources), metric, direction)
    homes = [source.folder if isinstance(source, Run) else Path(source) for source in sources]
    page = Path(homes[0] if out is None else out)
    if page.is_dir() or page.suffix.lower() not in (".html", ".htm"):
        page /= "report.html"
    table = tables.results_table(runs, target, baseline)
    if not table.rows:
        raise InputError(f"{homes[0]} has no results yet.")

    gallery, count = Gallery(), comparison.count_comparisons(comparison.compare(runs, baseline))
    title = ", ".join(dict.fromkeys(home.resolve().name for home in homes))
    html = render_page("report.html", title=title, table=table, **_content(runs, gallery, count))
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_text(page.with_name("table.md"), table.markdown())
        write_text(page.with_name("table.tex"), table.latex())
        for name, content in gallery.pdfs.items():
            with atomic_write(page.with_name(name)) as file:
                file.write(content)
        write_text(page, html)
    except OSError as error:
        raise InputError(
            f"Cannot write the report in {page.parent}: {error.strerror}. Choose another folder."
        ) from None
    return page


def _content(runs: Sequence[Run], gallery: Gallery, comparisons: int) -> dict[str, Any]:
    names = dict(zip(runs, comparison.run_names(runs), strict=True))
    everything = comparison.list_series(runs)
    groups = comparison.by_data(everything)
    differing = comparison.differing_settings(runs)
    fused = [s for s in everything if plots.has_components(s.run.record(s.algorithm))]
    tuned = {run.tuning["trials_file"]: run for run in runs if run.tuning.get("algorithms")}
    data_names = [_data_name(members, names, differing) * (len(groups) > 1) for members in groups]
    return {
        "bold": tables.BOLD,
        "protocol": notes.protocol(runs),
        "different_data": len(groups) > 1,
        "differing_data": [key for key in differing if key in comparison.DATA_SETTINGS],
        "differing_training": [key for key in differing if key not in comparison.DATA_SETTINGS],
        "notes": _remarks(names, "notes"),
        "warnings": _remarks(names, "warnings"),
        "scale": scale_of(everything),
        "scores": gallery.add(curves.plot_scores(runs), "scores", "Scores by run and seed")
        if len(runs) > 1
        else None,
        "federations": [
            _federation(members, names, gallery, name)
            | {"conclusion": conclusion(members, comparisons)}
            for members, name in zip(groups, data_names, strict=True)
        ],
        "tunings": [
            {
                "name": path.parent.name * (len(tuned) > 1),
                "budget": notes.budget(run),
                "table": tuning.tuning_table(run),
                "picture": gallery.add(tuning.plot_tuning(run), "tuning", "Score by option"),
            }
            for path, run in tuned.items()
        ],
        "fusions": [_fusion(series, gallery) for series in fused[:_MOST_PLOTS]],
        "unplotted": max(len(fused) - _MOST_PLOTS, 0),
        "clients": details.client_table(everything),
        "metrics": details.metrics_table(everything),
        "unseen": details.metrics_table(everything, "unseen"),
        "costs": details.costs_table(everything),
        "groups": {
            series.label: table
            for series in everything
            if (table := details.members_table(series.run, details.component_members(series))).rows
        },
        "reports": details.reports_table(everything),
        "report_curves": [
            gallery.add(curves.plot_curves(everything[:_MOST_CURVES], name), "reported", name)
            for name in _plotted_reports(everything[:_MOST_CURVES])
        ],
        "runs": [{"name": names[run], "facts": _facts(run)} for run in runs],
    }


def _plotted_reports(everything: Sequence[comparison.Series]) -> list[str]:
    """The reported numbers that ever change, and have no plot of their own."""
    reported = {
        name
        for series in everything
        for record in series.records
        for name, values in record.reports.items()
        if values.ndim == 1 and len(np.unique(values)) > 1
    }
    reported -= {
        *FUSION_FILES["fusion.csv"].columns,
        "bytes_up",
        "bytes_down",
        "private",
        "seconds",
    }
    if any(map(only_simulated, everything)):  # a curve could not say that its ε is no guarantee
        reported.discard("epsilon")
    return sorted(reported)[:_MOST_PLOTS]


def _data_name(
    members: Sequence[comparison.Series], names: Mapping[Run, str], differing: Sequence[str]
) -> str:
    """What sets the data of these series apart from the other runs'."""
    keys = [key for key in differing if key in comparison.DATA_SETTINGS]
    settings = (f"{key}={comparison.setting_text(members[0].run.config.get(key))}" for key in keys)
    return ", ".join(settings) or "; ".join(dict.fromkeys(names[s.run] for s in members))


def _federation(
    members: Sequence[comparison.Series], names: Mapping[Run, str], gallery: Gallery, name: str
) -> dict[str, Any]:
    """What the page shows once for each group of series on the same data."""
    runs = dict.fromkeys(series.run for series in members)
    if len(members) <= _MOST_CURVES:
        panels = [(name, list(members))]
    elif len(runs) <= len({series.algorithm for series in members}):
        panels = [(names[run], [s for s in members if s.run is run]) for run in runs]
    else:
        algorithms = dict.fromkeys(series.algorithm for series in members)
        panels = [
            (comparison.label_of(a), [s for s in members if s.algorithm == a]) for a in algorithms
        ]
    run, scale = members[0].run, scale_of(members)
    counted = [p for p in panels if any(statistics.cost(s.records, "bytes_up") for s in p[1])]
    timed = [panel for panel in panels if any(series.timed for series in panel[1])]

    def pictures(
        chosen: Sequence[Any], kind: str, plot: Any, *given: Any
    ) -> list[tuple[str, Picture]]:
        return [
            (title, gallery.add(plot(own, *given), kind, f"Scores, as {kind}"))
            for title, own in chosen
        ]

    few, held = members[:_MOST_CURVES], next(iter(run.label_counts.values())).any(axis=1)
    uneven = any(len(set(own[held])) > 1 for own in client_plots.rounds_trained(few).values())
    metrics = sorted(comparison.metric_names(members), key=lambda metric: metric != scale.name)
    each_client = {scale_of(members, m).title(): details.each_client_table(few, m) for m in metrics}
    has_classes = run.config.get("task", "classification") == "classification"
    return {
        "name": name,
        "curves": pictures(panels, "curves", curves.plot_curves, None),
        "time": [
            pictures(timed[:_MOST_PLOTS], "time", curves.plot_time, f"test_{metric}")
            for metric in metrics[: _MOST_PLOTS if len(timed) == 1 else len(timed[:1])]
        ],
        "bytes": pictures(counted[:_MOST_PLOTS], "bytes", curves.plot_bytes),
        "left_out": len(members) - len(few),
        "labels": has_classes
        and gallery.add(plots.plot_labels(run), "labels", "Labels held by each client"),
        "spread": client_plots.scored_by_client(few)
        and gallery.add(client_plots.plot_clients(few), "clients", "Scores by client"),
        "participation": uneven
        and gallery.add(client_plots.plot_participation(few), "participation", "Rounds by client"),
        "each_client": {title: table for title, table in each_client.items() if table.rows},
        "classes": has_classes
        and len(run.class_names) <= _MOST_CLASSES
        and details.class_table(members),
    }


def _fusion(series: comparison.Series, gallery: Gallery) -> dict[str, Any]:
    components = plots.plot_components(series.run, series.algorithm)
    weights = plots.plot_weights(series.run, series.algorithm)
    return {
        "name": series.label,
        "components": gallery.add(components, "components", "Labels, components and weights"),
        "weights": gallery.add(weights, "weights", "Client weights by round"),
    }


def _remarks(names: Mapping[Run, str], kind: str) -> list[str]:
    """The runs' `notes` or `warnings`, each once, and with its runs unless all have it."""
    holders: dict[str, list[str]] = {}
    for run, name in names.items():
        texts = run.summary.get(kind) or []
        for text in texts if isinstance(texts, list) else [texts]:
            holders.setdefault(str(text), []).append(name)
    return [
        text if len(own) >= len(names) else f"{'; '.join(own)}: {text}"
        for text, own in holders.items()
    ]


def _facts(run: Run) -> dict[str, str]:
    """Every setting of a run, then what it ran on and for how long."""
    facts = {key: value for key, value in run.config.items() if key != "options"}
    facts |= {
        f"options of {spec}": own for spec, own in run.config.get("options", {}).items() if own
    }
    machine = ("compile_seconds", "training_seconds", "devices", "versions")
    facts |= {key: run.summary[key] for key in machine if run.summary.get(key) is not None}
    return {key: comparison.setting_text(value) for key, value in facts.items()}
