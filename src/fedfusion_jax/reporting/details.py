"""The tables beside that of the scores: by client, class, metric, cost and component."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from fedfusion_jax.reporting.comparison import Series, by_data, guessing, metric_names
from fedfusion_jax.reporting.privacy import epsilon_cell
from fedfusion_jax.reporting.rendering import Table
from fedfusion_jax.reporting.scales import Scale, bytes_text, scale_of
from fedfusion_jax.results import statistics
from fedfusion_jax.results.records import Record, Run

MOST_ROWS = 200
_MOST_NAMES = 60


def starred(series: Series) -> str:
    return series.label + ("" if series.federated else " *")


def guesses(everything: Sequence[Series]) -> dict[str, dict[str, float]]:
    """The scores of guessing on each data, by the name of its row."""
    groups, found = by_data(everything), {}
    for first, *_ in groups:
        scores, scale = guessing(first.run), scale_of([first])
        own = [r.by_client for r in first.records if "guessing" in r.by_client]
        seen = ~np.isin(first.run.client_names, first.run.unseen_clients)
        if own and first.run.summary.get("metric") == scale.name:
            values, sizes = (np.array([x[k] for x in own]) for k in ("guessing", "test_examples"))
            values = np.ma.masked_where(~seen | (sizes == 0) | np.isnan(values), values)
            summaries = {"weighted": np.ma.average(values, 1, sizes), "mean": values.mean(1)}
            summaries["worst"] = scale.sign * (scale.sign * values).min(1)
            scores |= {
                f"client_{scale.name}_{k}": x.filled(np.nan).mean() for k, x in summaries.items()
            }
        found["guessing" + f" (as {first.label})" * (len(groups) > 1) + " *"] = scores
    return found


def _by_algorithm(everything: Sequence[Series], columns: Mapping[str, tuple[str, Scale]]) -> Table:
    """A row for each series. `columns` has each heading's metric; empty ones are left out."""
    guessed = guesses(everything)
    table = {"Algorithm": [*map(starred, everything), *guessed]}
    for heading, (metric, scale) in columns.items():
        if any(scores := [statistics.mean_score(series.records, metric) for series in everything]):
            blind = [scale.number(own[metric]) if metric in own else "" for own in guessed.values()]
            table[heading] = [*map(scale.text, scores), *blind]
    rows = [list(row) for row in zip(*table.values(), strict=True)]
    return Table(list(table), [row for row in rows if any(row[1:])])


def client_table(everything: Sequence[Series]) -> Table:
    """The main metric over the clients: weighted by their sizes, their mean, and the worst.

    For accuracy, the mean after each client has adjusted the logits to its class shares follows.
    """
    scale = scale_of(everything)
    kinds = {"weighted": "Weighted by size", "mean": "Mean", "worst": "Worst client"}
    unit = " (%)" * (scale.factor > 1)
    columns = {title + unit: (f"client_{scale.name}_{k}", scale) for k, title in kinds.items()}
    columns[f"Adjusted mean{unit}"] = f"client_adjusted_{scale.name}_mean", scale
    return _by_algorithm(everything, columns)


def class_table(everything: Sequence[Series]) -> Table:
    """Test accuracy on each class, for series on the same data."""
    rows = [
        [name, *(Scale("accuracy").text(statistics.class_score(s.records, at)) for s in everything)]
        for at, name in enumerate(everything[0].run.class_names)
    ]
    return Table(["Label", *map(starred, everything)], rows)


def metrics_table(everything: Sequence[Series], prefix: str = "test") -> Table:
    """The score by every metric, on the `test` examples or those of `unseen` clients."""
    scales = [scale_of(everything, name) for name in metric_names(everything)]
    return _by_algorithm(everything, {s.title(): (f"{prefix}_{s.name}", s) for s in scales})


def alike_seeds(everything: Sequence[Series]) -> list[int]:
    """The first seed, and the others in which its clients hold the same labels."""
    counts = {seed: c for series in everything for seed, c in series.run.label_counts.items()}
    first = next(iter(counts.values()))
    return [seed for seed, own in counts.items() if np.array_equal(own, first)]


def each_client_table(everything: Sequence[Series], metric: str | None = None) -> Table:
    """A row for each client in the latest test, for series on the same data."""
    run, scale, seeds = everything[0].run, scale_of(everything, metric), alike_seeds(everything)
    name, count = f"test_{scale.name}", len(run.client_names)
    records = [
        []
        if statistics.count_diverged(s.records)
        else [r for r in s.records if r.seed in seeds and name in r.by_client]
        for s in everything
    ]
    tested = next((own[0].by_client["test_examples"] for own in records if own), None)
    if tested is None:
        return Table([], [])
    facts = {
        "Client": [n + " (unseen)" * (n in run.unseen_clients) for n in run.client_names],
        "Site": list(run.sites) if list(run.sites) != run.client_names else [],
        "Trains on": [f"{size:,}" for size in run.label_counts[seeds[0]].sum(axis=1)],
        "Scored on": [f"{size:,.0f}" for size in tested],
    }
    facts = {heading: cells for heading, cells in facts.items() if cells}

    def scores(own: Sequence[Record], entry: str) -> list[str]:
        table = np.reshape([record.by_client[entry] for record in own], (-1, count))[:, :MOST_ROWS]
        return [scale.text(statistics.estimate(x[np.isfinite(x)].tolist())) for x in table.T]

    columns = [*facts.values(), *(scores(own, name) for own in records)]
    header, first = [*facts, *map(starred, everything)], next(own[0] for own in records if own)
    if "guessing" in first.by_client and run.summary.get("metric") == scale.name:
        header, columns = [*header, "guessing *"], [*columns, scores([first], "guessing")]
    over = f"mean ± standard deviation over {len(seeds)} seeds" if seeds[1:] else f"seed {seeds[0]}"
    note = f"{scale.title()} of each client in the latest test, {over}."
    shown = f" These are the first {MOST_ROWS} of {count:,}." * (count > MOST_ROWS)
    rows = [list(row) for row in zip(*columns, strict=False)]
    return Table(header, rows, [f"{note}{shown} clients.csv has more."])


def costs_table(everything: Sequence[Series]) -> Table:
    """The bytes sent in all rounds, and the privacy spent, where any series reports them."""
    columns = {"Algorithm": [starred(series) for series in everything]}
    for heading, name in {"Sent up": "bytes_up", "Sent down": "bytes_down"}.items():
        costs = [statistics.cost(series.records, name) for series in everything]
        if any(cost is not None for cost in costs):
            columns[heading] = [bytes_text(cost) for cost in costs]
    if any(statistics.cost(series.records, "epsilon") is not None for series in everything):
        columns["ε"] = [epsilon_cell(series) for series in everything]
        deltas = (series.records[0].history.get("delta") for series in everything)
        columns["at δ"] = ["" if delta is None else f"{delta[-1]:.3g}" for delta in deltas]
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def reports_table(everything: Sequence[Series]) -> Table:
    """What each algorithm's parts reported in the last round of its first seed."""
    rows = [
        [f"{series.label}: {name}", np.array2string(x[-1], precision=4, threshold=12).rstrip(".")]
        for series in everything
        for name, x in series.run.record(series.algorithm).reports.items()
        if name not in (*statistics.COSTS, "delta", "private")
    ]
    return Table(["Report", "Last round"], rows)


def component_members(series: Series) -> dict[int, list[int]]:
    """The clients that have most of their latest allocation in each component, largest first.

    Where a VAE is fitted in every round, its components are renumbered, so only the last counts.
    """
    record, count = series.run.record(series.algorithm), len(series.run.client_names)
    allocations = np.nan_to_num(record.history.get("allocations", ()))
    ids = record.history.get("clients", np.zeros((0, 0), int))
    if allocations.ndim != 3 or allocations.shape[1] not in (count, ids.shape[1]):
        return {}
    if allocations.shape[:2] != ids.shape:  # it has a row for every client
        ids = np.broadcast_to(np.arange(count), allocations.shape[:2])
    known = (ids >= 0) & (ids < count) & allocations.any(axis=2)
    if np.nan_to_num(record.history.get("vae_steps", 0)).any() and known.any():
        known[: np.flatnonzero(known.any(axis=1))[-1]] = False
    latest = dict(zip(ids[known].tolist(), allocations.argmax(axis=2)[known].tolist(), strict=True))
    members: dict[int, list[int]] = {}
    for client, component in sorted(latest.items()):
        members.setdefault(component, []).append(client)
    return dict(sorted(members.items(), key=lambda item: -len(item[1])))


def members_table(run: Run, members: Mapping[int, Sequence[int]]) -> Table:
    """Which clients share each component, by name and site."""
    rows = []
    for component, clients in members.items():
        more = f" and {len(clients) - _MOST_NAMES:,} more" * (len(clients) > _MOST_NAMES)
        names = ", ".join(run.client_names[at] for at in clients[:_MOST_NAMES]) + more
        if run.sites and list(run.sites) != run.client_names:
            sites = collections.Counter(run.sites[at] for at in clients)
            names += f" ({', '.join(f'{site}: {count}' for site, count in sites.items())})"
        rows.append([str(component), f"{len(clients):,}", names])
    return Table(["Component", "Clients", "Names"], rows, name_column=2)
