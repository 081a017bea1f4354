"""What each site's training examples are like: labels, gaps, feature shift and component."""

import jax
import numpy as np
import pandas as pd

from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.data import Dataset
from fedfusion_jax.engine.jobs import Point
from fedfusion_jax.round.first_state import init
from fedfusion_jax.settings import building
from fedfusion_jax.settings.config import Config
from fedfusion_jax.simulation.scan import simulate

MOST_CLIENTS = 1000
"""With more, no components are sought, since one round would hold a model for each."""
_MOST_VALUES = 2**22  # of one client's features that are looked at
_MOST_LABELS = 3


def _rows(data: FederatedData) -> list[np.ndarray]:
    return np.split(np.asarray(data.train.index), np.cumsum(data.train.size))[:-1]


def labels(dataset: Dataset, data: FederatedData) -> list[str]:
    """Each client's commonest labels with their shares, or the mean and spread of its targets."""

    def text(rows: np.ndarray, counts: np.ndarray) -> str:
        if not len(rows):
            return ""
        if data.task == "regression":
            y = dataset.y[rows].reshape(len(rows), -1).T[:_MOST_LABELS]
            return ", ".join(f"{own.mean():.3g} ± {own.std():.3g}" for own in y)
        total = len(rows)
        if data.task == "multilabel":
            counts = dataset.y[rows].sum(0)
        elif data.task == "next-token":
            counts = np.bincount(dataset.y[rows][dataset.y[rows] > 0])
            total = int(counts.sum())
        top = np.argsort(-counts, kind="stable")[: min(_MOST_LABELS, np.count_nonzero(counts))]
        return ", ".join(f"{dataset.class_names[at]}: {counts[at] / total:.0%}" for at in top)

    return list(map(text, _rows(data), np.asarray(data.label_counts)))


def features(dataset: Dataset, data: FederatedData) -> pd.DataFrame:
    """A row for each client, with its share of `gaps`, its `shift`, and the worst feature of each.

    A feature's shift is the client's mean minus that of all other clients, in standard deviations.
    `shift` is the root mean square over the features, less what chance would give. Gaps count in
    neither mean. Token ids have no shift, and only a table has gaps.
    """
    x, names = np.asarray(data.train.x), np.array(dataset.input_names, object)
    x = x.reshape(len(x), -1)
    table = pd.DataFrame(index=range(data.clients), columns=["gaps", "shift"], dtype=float)
    table[["most_gaps", "most_shifted"]] = ""
    if x.dtype == np.int32:
        return table
    flags = _gap_features(dataset)
    count, total, squares = np.zeros((3, data.clients, x.shape[1]))
    for client, rows in enumerate(_rows(data)):
        own = x[rows[: max(_MOST_VALUES // x.shape[1], 1)]].astype(float)
        if flags and len(own):
            gaps = own[:, list(flags)].mean(0)
            table.loc[client, "gaps"] = gaps.sum() / len(dataset.encoder.columns)  # type: ignore[union-attr]
            column, _ = list(flags.values())[gaps.argmax()]
            worst = f"{column} ({gaps.max():.0%})"
            table.loc[client, "most_gaps"] = worst * bool(gaps.max() > 0.005)
        for flag, (_, columns) in flags.items():
            own[np.ix_(own[:, flag] > 0, columns)] = np.nan
        own[:, list(flags)] = np.nan
        count[client] = np.isfinite(own).sum(0)
        total[client], squares[client] = np.nansum(own, 0), np.nansum(own**2, 0)
    with np.errstate(all="ignore"):
        others = count.sum(0) - count
        spread = np.sqrt(squares.sum(0) / count.sum(0) - (total.sum(0) / count.sum(0)) ** 2)
        shifts = np.ma.masked_invalid((total / count - (total.sum(0) - total) / others) / spread)
        excess = (shifts**2 - 1 / count - 1 / others).mean(1).filled(np.nan)
        table["shift"] = np.sqrt(np.maximum(excess, 0))
        surest = np.abs(shifts * np.sqrt(count)).argmax(1)
    if len(names) == x.shape[1]:
        for client in np.flatnonzero(table["shift"] > 0).tolist():
            at = surest[client]
            table.loc[client, "most_shifted"] = f"{names[at]} ({shifts[client, at]:+.1f})"
    if dataset.layout and not dataset.private and not flags:
        table["gaps"] = 0.0
    return table


def _gap_features(dataset: Dataset) -> dict[int, tuple[str, list[int]]]:
    """By each feature that marks a gap: its table's column, and the features of that column."""
    place = {name: at for at, name in enumerate(dataset.input_names)}
    flags = {}
    for each in getattr(dataset.encoder, "numeric", ()):
        if each.flagged:
            flags[place[f"{each.column} is missing"]] = each.column, [place[each.column]]
    for each in getattr(dataset.encoder, "indicators", ()):
        if "" in each.values:
            own = [place[f"{each.column}={value}"] for value in each.values]
            flags[place[f"{each.column}="]] = each.column, own
    return flags


def components(point: Point, seed: int) -> np.ndarray | None:
    """Each client's component after one round of fedfusion-personal, numbered by falling size.

    A client without training examples has -1. It is None for too many clients.
    """
    data, given = point.federations[seed], point.config
    if data.clients > MOST_CLIENTS:
        return None
    kept = ("task", "trainable", "optimizer", "lr", "momentum")
    size = min(given.batch_size, int(np.max(data.train.size)))
    config = Config(
        **{name: getattr(given, name) for name in kept}, local_epochs=1, batch_size=size
    )
    model = building.build_model(given, point.dataset)
    algorithm = building.algorithm_for(config, "fedfusion-personal", model)

    @jax.jit
    def first_round(key: jax.Array, data: FederatedData) -> tuple[jax.Array, jax.Array]:
        state = init(key, algorithm, data, point.start)
        history = simulate(algorithm, state, data, 1)[1]
        return history.clients[0], history.allocations[0].argmax(1)

    clients, found = map(np.asarray, first_round(jax.random.key(seed), data))
    present = np.append(np.asarray(data.train.size) > 0, False)[clients]
    rank = np.argsort(np.argsort(-np.bincount(found[present]), kind="stable"))
    component = np.full(data.clients, -1)
    component[clients[present]] = rank[found[present]]
    return component
