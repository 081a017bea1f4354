"""A run's predictions for a file of new examples, and its scores on those that have labels."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from fedfusion_jax.data.checks import check_size, listed
from fedfusion_jax.data.encoding import Rows
from fedfusion_jax.engine.trained import SavedModels, TrainedModel
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.results.sheets import stream_sheet
from fedfusion_jax.tasks import TASKS
from fedfusion_jax.tasks.base import Groups

MOST_TOKENS = 1000
"""With a larger vocabulary, only the likeliest token's probability is given."""
_CELLS_PER_CHUNK = 2**17  # formatted as text at a time
_SCORING_BATCH_SIZE = 128
_SCORING_COPIES = 3  # of the outputs and the measured values: all rows, labelled rows, and device
_MULTILABEL_SCORING_COPIES = 8  # its AUC also sorts every output

Columns = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A row for each example, in the order of the file."""

    source: str  # which model made them
    model: TrainedModel
    rows: Rows
    outputs: np.ndarray
    marks: Columns
    scores: dict[str, float]
    scored: int  # how many examples have a label that the model knows

    def _iterate_chunks(self) -> Iterator[Columns]:
        row_count = max(1, _CELLS_PER_CHUNK // self.outputs[0].size)
        for start in range(0, len(self.outputs), row_count):
            chunk = slice(start, start + row_count)
            columns = _predicted(self.model, self.outputs[chunk])
            columns |= {title: marks[chunk] for title, marks in self.marks.items()}
            id_name = self.rows.id_name
            yield {
                f"id_{id_name}" if id_name in columns else id_name: self.rows.ids[chunk]
            } | columns

    def write(self, path: Path) -> None:
        stream_sheet(path, self._iterate_chunks())

    def describe(self) -> str:
        lines = [f"Predicted {len(self.outputs)} examples with {self.source}."]
        if self.scores:
            lines.append(f"Scores on the {self.scored} that have a label:")
            lines += [f"  {name:<18} {score:.4g}" for name, score in self.scores.items()]
        return "\n".join(lines)


def predict(
    folder: Path, file: Path, algorithm: str | None, seed: int | None, client: str | None
) -> Predictions:
    """The predictions of one of a run's models, or of each row's own client's model."""
    saved = SavedModels.of(folder, algorithm, seed)
    model = saved.model(client)
    rows = model.read(file)
    source = f"{saved.algorithm}, seed {saved.seed}" + f", client {client}" * (client is not None)
    members: Iterable[tuple[TrainedModel, np.ndarray]] = [(model, np.arange(len(rows.x)))]
    if client is None and not saved.scored:
        names = _clients_of(rows, saved, file)
        present = filter(set(names).__contains__, saved.clients)  # in the order of the shards
        members = ((saved.model(name), np.flatnonzero(names == name)) for name in present)
        source += ", each by its client's own model"

    outputs, measured = _collect_outputs(members, rows)
    marks = _marks("far_outside_training", rows.outside, "values far outside the training range")
    marks |= _marks("unseen_categories", rows.unknown, "categories that training never saw")
    marks |= _marks("filled_with_mean", rows.filled, "missing values where training had none")
    scored = int(rows.labelled.sum())
    if rows.y is not None and model.task == "classification" and scored < len(rows.x):
        warn(
            f"{len(rows.x) - scored} of {len(rows.x)} examples have no label, or another than "
            f"{listed(model.class_names)}, and count in no score. Check the labels' spelling."
        )
    scores = _scores(model.task, rows, outputs, measured) if scored else {}
    return Predictions(source, model, rows, outputs, marks, scores, scored)


def _clients_of(rows: Rows, saved: SavedModels, file: Path) -> np.ndarray:
    """Each row's client, for an algorithm whose global model may never have trained."""
    known = {name.casefold(): name for name in saved.clients} | {n: n for n in saved.clients}
    fault = f"{file} does not say whose its examples are"
    if rows.clients is not None:
        names = [known.get(name, known.get(name.casefold())) for name in map(str, rows.clients)]
        if None not in names:
            return np.array(names, object)
        fault = f"the run has no client {str(rows.clients[names.index(None)])!r}"
    raise InputError(
        f"{saved.algorithm} gives each client a model of its own, and {fault}. Choose one with "
        f"--client: there are {listed(saved.clients)}."
    )


def _allocate_results(batch: Any, rows: Rows, task: str) -> Any:
    """Return arrays like `batch` with a row for each example, if they fit the memory limit."""
    row_bytes = sum(values[:1].nbytes for values in jax.tree.leaves(batch))
    copies = _MULTILABEL_SCORING_COPIES if task == "multilabel" else _SCORING_COPIES
    size = len(rows.x) * row_bytes * (copies if rows.labelled.any() else 1)
    check_size(f"The predictions for {len(rows.x)} examples", size)
    return jax.tree.map(lambda x: np.empty((len(rows.x), *x.shape[1:]), x.dtype), batch)


def _collect_outputs(
    members: Iterable[tuple[TrainedModel, np.ndarray]], rows: Rows
) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the outputs to show and the metrics' values, given each model and its row indices."""
    results: Any = None
    for model, indices in members:
        for batch in np.split(indices, range(model.batch_size, len(indices), model.batch_size)):
            outputs = model.outputs(rows.x[batch])
            measured = {} if rows.y is None else _measure(model.task, outputs, rows.y[batch])
            if rows.endings is not None:
                outputs = _token_shares(model, rows.endings[batch])
            values = outputs, jax.device_get(measured)
            results = results or _allocate_results(values, rows, model.task)
            for target, source in zip(*map(jax.tree.leaves, (results, values)), strict=True):
                target[batch] = source
    return results


@functools.partial(jax.jit, static_argnums=0)
def _measure(task: str, outputs: jax.Array, y: jax.Array) -> dict[str, Any]:
    return {name: metric.measure(outputs, y) for name, metric in TASKS[task].metrics.items()}


def _token_shares(model: TrainedModel, x: np.ndarray) -> np.ndarray:
    """The id of the likeliest token after each row, then every token's probability or just its."""
    logits = model.outputs(x)[np.arange(len(x)), x.shape[1] - 1 - (x[:, ::-1] != 0).argmax(1)]
    tokens = len(model.class_names)
    shares = special.softmax(logits[:, 1:tokens].astype(float), 1)  # 0 is padding
    shown = shares if tokens <= MOST_TOKENS else shares.max(1)
    return np.column_stack([shares.argmax(1) + 1, shown])


def _predicted(model: TrainedModel, outputs: np.ndarray) -> Columns:
    names, values = np.array(model.class_names, object), outputs.reshape(len(outputs), -1)
    if model.task == "regression":
        titles = [f"prediction_{name}" for name in names] if len(names) > 1 else ["prediction"]
        return dict(zip(titles, values.T, strict=True))
    if model.task == "next-token":
        prediction, names, shares = names[values[:, 0].astype(int)], names[1:], values[:, 1:]
        if len(model.class_names) > MOST_TOKENS:
            return {"prediction": prediction, "probability": shares[:, 0]}
    elif model.task == "multilabel":
        prediction = np.array([";".join(names[row > 0]) for row in values], object)
        shares = special.expit(values.astype(float))
    else:  # a single output is the logit of class 1
        logits = np.pad(values, ((0, 0), (1, 0))) if values.shape[1] == 1 else values
        shares = special.softmax(logits[:, : len(names)].astype(float), 1)
        prediction = names[shares.argmax(1)]
    return {"prediction": prediction} | {f"p_{n}": p for n, p in zip(names, shares.T, strict=True)}


def _marks(title: str, found: Columns, what: str) -> Columns:
    """A column that names each row's doubtful columns, if any row has one."""
    if not found:
        return {}
    names, marked = np.array(list(found), object), np.column_stack(list(found.values()))
    warn(
        f"{marked.any(1).sum()} of {len(marked)} examples have {what}, in {listed(list(found))}. "
        f"The column {title} marks them. Check their units and spelling before you rely on them."
    )
    return {title: np.array([";".join(names[row]) for row in marked], object)}


def _scores(
    task: str, rows: Rows, outputs: np.ndarray, measured: dict[str, Any]
) -> dict[str, float]:
    metrics = TASKS[task].metrics

    def combine(outputs: jax.Array, y: jax.Array, measured: dict[str, Any]) -> list[jax.Array]:
        def revisit(measure: Any) -> Any:
            def measure_row(row: jax.Array) -> Any:
                return jax.tree.map(lambda x: x[0], measure(outputs[row][None], row[None]))

            return jax.lax.map(measure_row, jnp.arange(len(y)), batch_size=_SCORING_BATCH_SIZE)

        width = outputs.reshape(len(y), -1).shape[1]
        everyone = Groups(jnp.zeros(len(y), int), 1, y, TASKS[task].weights(y), width, revisit)
        return [metric.combine(measured[name], everyone)[0] for name, metric in metrics.items()]

    labelled = jax.tree.map(lambda values: values[rows.labelled], (outputs, rows.y, measured))
    return dict(zip(metrics, map(float, jax.jit(combine)(*labelled)), strict=True))
