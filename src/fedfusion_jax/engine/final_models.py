"""Saving a job's final models just as they were tested: the global one, and each client's own."""

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import traverse_util

from fedfusion_jax.core import adapters, trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.types import Tree, Variables
from fedfusion_jax.engine import dependencies, tensors
from fedfusion_jax.engine.client_models import write_client_models
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.engine.jobs import Job, Lane
from fedfusion_jax.evaluation.scoring import as_tested, own_models
from fedfusion_jax.files import safe_name
from fedfusion_jax.integrations.huggingface.base import without_base
from fedfusion_jax.round.state import State
from fedfusion_jax.servers.target import has_target, own_shifts, shifted
from fedfusion_jax.settings import building
from fedfusion_jax.settings.pretrained import is_pretrained


def paths(folder: Path, algorithm: str, seed: int) -> tuple[Path, Path]:
    """The file of the global model, and that of the clients' own."""
    stem = f"{safe_name(algorithm, r'[^a-z0-9-]', 80)}-seed{seed}"
    models = folder / "models"
    return models / f"{stem}.safetensors", models / f"{stem}-clients.safetensors"


def not_covered(path: Path) -> Path:
    """Where a private run keeps its clients' own models, since ε does not cover them."""
    return path.parents[1] / "not-covered" / path.name


def _flat(variables: Variables) -> Arrays:
    return jax.tree.map(np.asarray, traverse_util.flatten_dict(variables, sep="/"))


def save(
    out: Path,
    job: Job,
    states: State,
    rows: Iterable[int],
    entries: Callable[[Lane, int], Mapping[str, Any]] = lambda lane, round: {},
) -> None:
    """Write the models of these rows of the job's lanes.

    A header says how to read examples and outputs, and holds the further `entries` of its lane and
    round. It holds no count and no client's name, since a private model's file is published.
    """
    algorithm = job.algorithm()

    @jax.jit
    def calibrated(traced: Tree, state: State, data: FederatedData) -> Variables:
        return as_tested(job.algorithm(traced), state, data).variables

    @jax.jit
    def own_model(traced: Tree, state: State, data: FederatedData, client: jax.Array) -> Variables:
        return own_models(job.algorithm(traced), state, data).own_model(client)

    for row in rows:
        lane, state = job.lanes[row], trees.take(states, row)
        state, data = state.replace(key=jax.random.wrap_key_data(state.key)), lane.point.dataset
        state = state.replace(variables=trees.joined(state.variables, job.base))
        if algorithm.calibration:
            state = state.replace(variables=calibrated(job.traced(lane), state, lane.data))
        shared, own = paths(out / lane.point.name, lane.spec, lane.seed)
        arrays = _flat(adapters.with_residuals(state.variables))
        if algorithm.personal:
            given = job.traced(lane), jax.device_put(state), lane.data
            model_of = functools.partial(own_model, *given)
            own = not_covered(own) if algorithm.aggregator.private else own
            _save_own(own, arrays, model_of, lane.data.clients)
        elif (shifts := own_shifts(state.server["server"], lane.data.label_counts)) is not None:
            _save_shifted(own, state, shifts)
        about: dict[str, Any] = {
            "class_names": data.class_names,
            "encoding": data.encoding and data.encoding.to_json(),
            "vocabulary_size": building.vocabulary_size(data),
            "shape": data.x.shape[1:],
            "dtype": data.x.dtype.name,
            "target_shape": data.y.shape[1:],
            "round": int(state.round),
            "files": dependencies.read_model_digests(out / "checkpoints", lane.point.name),
            "personal": algorithm.personal or has_target(state.server["server"]),
            "scored": not (algorithm.personal and algorithm.scores_own_models(job.shapes.anatomy)),
        }
        if is_pretrained(job.config.model):
            arrays, about["base"] = without_base(arrays, job.config.model)
        if job.config.seconds:
            about["seconds"] = float(state.server["clock"]["seconds"])
        tensors.write(shared, arrays, {**about, **entries(lane, int(state.round))})


def _save_shifted(path: Path, state: State, shifts: jax.Array) -> None:
    """As `_save_own`, for models that differ only by the `shifts` of their logits."""
    assert state.anatomy.output_layer
    place = state.anatomy.output_layer[0]
    bias = trees.at(state.variables, place)
    biases = shifted(np.tile(bias, (len(shifts), 1)), shifts).astype(bias.dtype)
    distinct, of_clients = np.unique(biases, axis=0, return_inverse=True)
    arrays = {"/".join((str(number), *place)): own for number, own in enumerate(distinct)}
    tensors.write(path, arrays, of_clients.ravel().tolist())


def _save_own(
    path: Path, shared: Arrays, model_of: Callable[[int], Variables], clients: int
) -> None:
    """Write what differs from `shared` in each client's model."""
    differences = (
        {k: x for k, x in _flat(model_of(client)).items() if not np.array_equal(x, shared[k])}
        for client in range(clients)
    )
    write_client_models(path, differences)
