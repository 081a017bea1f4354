"""Test metrics: over all examples, by class and by client."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import struct

from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.objective import as_scaled_for, for_task, with_target_units
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.evaluation.predictions import (
    Pass,
    by_global_model,
    by_own_models,
    kept_if_small,
    predict,
    with_units,
)
from fedfusion_jax.evaluation.user_metrics import with_coupling_check, with_group_masks
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.attack import Attackers
from fedfusion_jax.round.batches import Batch, Shard
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.play import round_keys
from fedfusion_jax.round.state import State
from fedfusion_jax.servers.target import compute_client_shifts, shifted
from fedfusion_jax.tasks import TASKS, has_classes
from fedfusion_jax.tasks.base import Groups, Metric

BATCH_SIZE = 125
_MOST_OUTPUTS = 2**26  # in a batch; a language model has its vocabulary's at each place
EXAMPLES = ("each example", "each example, own model")
ADJUSTED = "adjusted_accuracy"
"""The accuracy after each client has shifted the logits to its own training class shares."""

Scores = dict[str, jax.Array]


_ACCURACIES = ("test_accuracy", *(f"client_accuracy_{x}" for x in ("weighted", "mean", "worst")))


class Metrics(struct.PyTreeNode):
    """Test metrics, each an attribute with the name that it has in `History`."""

    scores: Scores
    examples: Scores = struct.field(default_factory=dict)
    """The main metric's values on each example, flat: for `test_NAME`, and with the own models."""

    def __getattr__(self, name: str) -> jax.Array:
        if name not in (scores := vars(self).get("scores", {})):
            raise AttributeError(f"There is no metric {name}, only {sorted(scores)}.")
        return scores[name]


def batch_size_for(outputs: int) -> int:
    """How many examples with so many outputs each are tested at a time."""
    return max(1, min(BATCH_SIZE, _MOST_OUTPUTS // outputs))


def metrics_of(algorithm: Algorithm, task: str) -> dict[str, Metric]:
    """The task's metrics, the algorithm's further ones, and `loss`."""
    if ADJUSTED in algorithm.metrics:
        raise InputError(f"The metric name {ADJUSTED!r} is reserved. Give your metric another.")
    loss = Metric(for_task(algorithm.model, task).loss, lower_is_better=True)
    user_metrics = {name: with_coupling_check(name, x) for name, x in algorithm.metrics.items()}
    return {**TASKS[task].metrics, **user_metrics, "loss": with_group_masks("loss", loss)}


class _Measured(NamedTuple):
    """Every metric's values on every test example, ready to be combined over any sets."""

    metrics: Mapping[str, Metric]
    values: Mapping[str, Tree]
    everyone: Groups

    def by(self, of: jax.Array, sets: int, *only: str) -> Scores:
        of = jax.lax.optimization_barrier(of.astype(jnp.int32))  # or XLA sums while it compiles
        groups = self.everyone._replace(of=of, sets=sets)
        names = only or self.metrics
        scores = {name: self.metrics[name].combine(self.values[name], groups) for name in names}
        for name, score in scores.items():
            if jnp.shape(score) != (sets,):
                raise InputError(
                    f"The metric {name} must give one value per example, but gave shape "
                    f"{jnp.shape(score)[1:]} for each. Average over the other axes."
                )
        return scores

    def over(self, rows: jax.Array) -> Scores:
        """The scores on the examples that `rows` marks."""
        return {name: score[0] for name, score in self.by(~rows, 1).items()}


def _measured(
    metrics: Mapping[str, Metric],
    run: Pass,
    data: FederatedData,
    one: jax.ShapeDtypeStruct,
    shifts: jax.Array | None,
) -> _Measured:
    """`one` is the shape of one example's outputs. `shifts`, by client, add `ADJUSTED`."""
    run = with_units(run, data.target) if data.target else run
    y, run = data.test.y, kept_if_small(run, len(data.test.y) * one.size)
    owners = data.test.owners

    def measure(outputs: jax.Array, rows: jax.Array) -> Tree:
        values = {name: metric.measure(outputs, y[rows]) for name, metric in metrics.items()}
        for name, own in values.items():
            if any(jnp.shape(leaf)[:1] != rows.shape for leaf in jax.tree.leaves(own)):
                raise InputError(
                    f"The metric {name} must give one value per example. Leave out the mean: "
                    f"values are averaged over the test set and over each client's part of it."
                )
        if shifts is not None:
            row_shifts = shifts.at[owners[rows]].get(mode="fill", fill_value=0)
            values[ADJUSTED] = metrics["accuracy"].measure(shifted(outputs, row_shifts), y[rows])
        return values

    everyone = Groups(jnp.zeros(len(y), int), 1, y, TASKS[data.task].weights(y), one.shape[-1], run)
    return _Measured(metrics, run(measure), everyone)


def _across_clients(name: str, scores: jax.Array, sizes: jax.Array, metric: Metric) -> Scores:
    """Summaries over the clients that have a size and a score."""
    sizes = jnp.where(jnp.isnan(scores), 0, sizes)
    scores = jnp.where(sizes > 0, scores, jnp.nan)
    return {
        f"client_{name}_weighted": jnp.nansum(scores * sizes) / sizes.sum(),
        f"client_{name}_mean": jnp.nanmean(scores),
        f"client_{name}_worst": (jnp.nanmax if metric.lower_is_better else jnp.nanmin)(scores),
    }


def _as_trained_on(algorithm: Algorithm, state: State, data: FederatedData) -> FederatedData:
    return Attackers.of(algorithm.attack, state.key, data.clients).poisoned(
        as_scaled_for(algorithm.model, data)
    )


def as_tested(algorithm: Algorithm, state: State, data: FederatedData) -> State:
    """`state` with the global model that is tested and saved, which a calibration changes."""
    if (calibration := algorithm.calibration) is None:
        return state
    data = _as_trained_on(algorithm, state, data)
    model = with_target_units(for_task(algorithm.model, data.task), data.target)

    def sums(batch: Batch) -> Tree:
        return calibration.measure(model, state.variables, state.anatomy, batch)

    example_batch = Batch(*data.train.take(jnp.zeros(2, int)), jnp.ones(2, bool))
    zero = optax.tree.zeros_like(jax.eval_shape(sums, example_batch))
    everyone = Shard.of(data.pooled().train, jnp.array(0))
    with jax.default_matmul_precision("highest"):
        total = everyone.fold_batches(lambda total, batch: optax.tree.add(total, sums(batch)), zero)
        return state.replace(variables=calibration.apply(state.variables, state.anatomy, total))


def own_models(algorithm: Algorithm, state: State, data: FederatedData) -> Clients:
    """The clients as they are scored; see `Clients.own_model`."""
    data = _as_trained_on(algorithm, state, data)
    return Clients.of(algorithm, state, data, round_keys(state).clients, testing=True)


def measure(
    algorithm: Algorithm, placement: Placement, state: State, data: FederatedData
) -> tuple[Metrics, Scores]:
    """`evaluate`, and each metric by client, as each device under `placement.spread` runs it."""
    data = as_scaled_for(algorithm.model, data)
    test, metrics = data.test, metrics_of(algorithm, data.task)
    model, state = algorithm.model, as_tested(algorithm, state, data)
    one = jax.eval_shape(lambda: predict(model, state.variables, test, jnp.zeros(1, int)))
    shared = by_global_model(model, state.variables, test, placement, batch_size_for(one.size))
    shifts = None
    if has_classes(data.task) and not algorithm.scores_own_models(state.anatomy):
        shifts = compute_client_shifts(state.server["server"], data.label_counts)
    own = headline = _measured(metrics, shared, data, one, shifts)
    if algorithm.personal:
        run = by_own_models(
            own_models(algorithm, state, data), headline.everyone.revisit, placement
        )
        own = _measured(metrics, run, data, one, shifts)
        headline = own if algorithm.scores_own_models(state.anatomy) else headline

    # A test set of unseen clients only, as in LEAF's split by user, is scored whole.
    seen = jnp.ones(len(test.y), bool) if data.unseen is None else ~data.unseen | data.unseen.all()
    scores = {f"test_{name}": score for name, score in headline.over(seen).items()}
    if data.unseen is not None:
        scores |= {f"unseen_{name}": score for name, score in own.over(data.unseen).items()}
    by_client = own.by(test.owners, data.clients)
    sizes = jax.ops.segment_sum(seen.astype(int), test.owners, data.clients)
    for name in sorted({"accuracy", TASKS[data.task].main} & metrics.keys()):
        scores |= _across_clients(name, by_client[name], sizes, metrics[name])
    if shifts is not None:
        adjusted = own._replace(metrics={ADJUSTED: metrics["accuracy"]})
        by_client |= adjusted.by(test.owners, data.clients)
        scores |= _across_clients(ADJUSTED, by_client[ADJUSTED], sizes, metrics["accuracy"])
    scores["class_accuracy"] = jnp.full(data.classes, jnp.nan)
    if has_classes(data.task):
        labels = jnp.where(seen, test.y, data.classes)
        scores["class_accuracy"] = headline.by(labels, data.classes, "accuracy")["accuracy"]
    scores = dict.fromkeys(_ACCURACIES, jnp.full((), jnp.nan, float)) | scores
    values = (
        each.values[TASKS[data.task].main].astype(jnp.float32).ravel() for each in (headline, own)
    )
    return Metrics(scores, dict(zip(EXAMPLES, values, strict=True))), by_client


def evaluate(algorithm: Algorithm, state: State, data: FederatedData) -> Metrics:
    """The test metrics of `History`, for this state."""
    return jax.jit(lambda *given: measure(algorithm, Placement(), *given)[0])(state, data)


def evaluate_clients(algorithm: Algorithm, state: State, data: FederatedData) -> Scores:
    """Each metric by its name, as `(clients,)`: every client's model on its own test examples."""
    return jax.jit(lambda *given: measure(algorithm, Placement(), *given)[1])(state, data)
