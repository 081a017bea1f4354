"""A run's final models, loaded back ready to predict."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from fedfusion_jax.core.federation import as_inputs
from fedfusion_jax.core.types import Model, Variables
from fedfusion_jax.data.checks import check_size
from fedfusion_jax.data.encoding import Encoding, Rows
from fedfusion_jax.engine import dependencies, final_models, tensors
from fedfusion_jax.engine.client_models import ClientModels, read_model_file
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.errors import InputError, suggest, warn
from fedfusion_jax.evaluation.scoring import batch_size_for
from fedfusion_jax.integrations.huggingface import head, peft
from fedfusion_jax.integrations.huggingface.base import is_legacy_model, with_base
from fedfusion_jax.integrations.huggingface.shards import read_json
from fedfusion_jax.integrations.huggingface.transformers import Pretrained, load_pretrained
from fedfusion_jax.integrations.pretrained import encoding_in
from fedfusion_jax.migrations import pretrained_3
from fedfusion_jax.migrations.privacy_3 import is_guarantee
from fedfusion_jax.models import projection
from fedfusion_jax.models.adapter import adapt
from fedfusion_jax.models.lora import lora
from fedfusion_jax.results.index import read_index
from fedfusion_jax.settings import building, plugins, specs
from fedfusion_jax.settings.config import Config
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.toml import read_settings
from fedfusion_jax.tasks.classification import predicted_classes


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """A final model.

    Its methods take raw examples: the path of a file or a folder, a data frame, or a list of
    dictionaries, sentences or image files. An array of numbers is taken to be like `Dataset.x`.
    """

    variables: Variables
    class_names: tuple[str, ...]
    model: Model = dataclasses.field(repr=False)
    example: jax.ShapeDtypeStruct
    task: str = "classification"
    target_shape: tuple[int, ...] = ()
    header: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @functools.cached_property
    def encoding(self) -> Encoding | None:
        """How raw examples become its inputs; None if an earlier release saved it."""
        return encoding_in(self.header)

    @property
    def privacy(self) -> dict[str, Any] | None:
        """The ε and δ that its training has spent; None if that was not private."""
        record = self.header.get("privacy")
        return record and record | {"private": is_guarantee(record)}

    @property
    def batch_size(self) -> int:
        """How many examples it is given at a time."""
        places = self.example.size if self.task == "next-token" else 1
        return batch_size_for(places * len(self.class_names))

    def read(self, raw: Any) -> Rows:
        """Raw examples as its inputs, with their ids and any labels."""
        if self.encoding is None:
            raise InputError(
                "This model was saved without its encoding, so it takes only arrays like "
                "`Dataset.x`. `fedfusion run --resume --out RUN` saves it again with one."
            )
        return self.encoding.read(raw)

    def outputs(self, x: np.ndarray) -> np.ndarray:
        """The outputs for one batch of encoded examples; a regression's are in its own units."""
        outputs = np.asarray(_apply(self.model, self.variables, x))
        if self.task in ("classification", "next-token"):
            return outputs
        outputs = outputs.reshape(-1, *self.target_shape)
        target = self.encoding and self.encoding.target
        return target.in_units(outputs) if target else outputs

    def _map_batches(self, x: Any, convert: Callable[[Any], np.ndarray]) -> np.ndarray:
        """Return `convert` of each batch's outputs in one array, whose size is checked first."""
        x, results = self._encoded(x), None
        for start in range(0, len(x), self.batch_size):
            batch = convert(self.outputs(x[start : start + self.batch_size]))
            if results is None:
                check_size(f"The outputs for {len(x)} examples", len(x) * batch[:1].nbytes)
                results = np.empty((len(x), *batch.shape[1:]), batch.dtype)
            results[start : start + len(batch)] = batch
        assert results is not None
        return results

    def logits(self, x: Any) -> np.ndarray:
        """`(examples, outputs)`. uint8 pixels are divided by 255; floats are taken as scaled."""
        outputs = self._map_batches(x, np.asarray)
        return outputs.reshape(len(outputs), -1) if self.task == "regression" else outputs

    def predict(self, x: Any) -> np.ndarray:
        """By the task: each example's class by name, its labels as 0 or 1, its values, or the
        id of the likeliest next token at each place."""
        predictions = self._map_batches(x, self._decode_outputs)
        if self.task == "classification":
            return np.array(self.class_names)[predictions]
        return predictions

    def _decode_outputs(self, outputs: Any) -> np.ndarray:
        if self.task == "classification":
            known = outputs[:, : len(self.class_names)] if outputs.ndim > 1 else outputs
            return np.asarray(predicted_classes(known))
        if self.task == "next-token":
            return outputs.argmax(-1)
        return outputs if self.task == "regression" else (outputs > 0).astype(np.int32)

    def _encoded(self, given: Any) -> np.ndarray:
        named = hasattr(given, "columns") and self.encoding and self.encoding.layout
        if named or isinstance(given, str | os.PathLike) or not _are_numbers(given):
            return self.read(given).x
        x, shape = np.asarray(given), self.example.shape
        x = x[..., None] if (*x.shape[1:], 1) == shape else x
        if x.shape[1:] != shape or not len(x):
            raise InputError(
                f"The model takes numbers of shape (examples, {', '.join(map(str, shape))}), not "
                f"{x.dtype} of shape {x.shape}. Give a table's raw rows as a data frame or a path."
            )
        return x.astype(np.float32 if x.dtype.kind == "f" else self.example.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _apply(model: Model, variables: Variables, x: jax.Array) -> jax.Array:
    return model.predict(variables, as_inputs(x))


def _are_numbers(given: Any) -> bool:
    try:
        return np.asarray(given).dtype.kind in "biuf"
    except ValueError:  # rows of different lengths
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class SavedModels:
    """The models of one algorithm and seed: the global one, and the clients' own."""

    folder: Path
    algorithm: str
    seed: int
    shared: TrainedModel
    base: Pretrained | None = None  # the transformer that they were fine-tuned from

    @classmethod
    def of(
        cls, folder: Path, algorithm: str | None, seed: int | None, module: Any = None
    ) -> "SavedModels":
        if (folder / peft.CONFIG).is_file():
            if (algorithm, seed) != (None, None):
                raise InputError(f"{folder} holds one model. Leave out --algorithm and --seed.")
            return cls._of_adapter(folder)
        config = expand(read_settings(folder / "config.toml")).get("")
        if config is None:
            raise InputError(f"{folder} holds a sweep. Name one of the run folders inside it.")
        if algorithm is None and len(config.algorithm) == 1:
            algorithm = config.algorithm[0]
        by_label: dict[str | None, str] = {specs.label(spec): spec for spec in config.algorithm}
        algorithm = by_label.get(algorithm, algorithm)
        seed = config.seeds[0] if seed is None else seed
        if algorithm not in config.algorithm or seed not in config.seeds:
            raise InputError(
                f"Choose one of the algorithms {list(config.algorithm)} and of the seeds "
                f"{list(config.seeds)} in {folder}. The flags are --algorithm and --seed."
            )
        path, _ = final_models.paths(folder, str(algorithm), seed)
        flat, header = read_model_file(path, "the run diverged, or needs --resume to finish")
        in_time = config.seconds and header.get("seconds", 0) >= np.float32(config.seconds)
        if header.get("round", config.rounds) != config.rounds and not in_time:
            end = f"second {config.seconds:g}" if config.seconds else f"round {config.rounds}"
            warn(
                f"{path} is the model of round {header['round']}, not of {end}: "
                f"the run diverged later, or needs --resume to finish."
            )
        with pretrained_3.set_active(is_legacy_model(header)):
            if module is None or "base" in header:
                dependencies.check_model_files(config.model, header.get("files", {}))
            shared = _build_trained_model(config, flat, header, module)
            base = load_pretrained(config.model) if "base" in header else None
        return cls(folder, str(algorithm), seed, shared, base)

    @classmethod
    def _of_adapter(cls, folder: Path) -> "SavedModels":
        try:
            arrays, header = tensors.read(folder / peft.WEIGHTS)
        except tensors.Damaged as error:
            raise InputError(
                f"Cannot read {folder / peft.WEIGHTS}: {error}. Write it with `fedfusion export`."
            ) from None
        source = peft.base_of(read_json(folder / peft.CONFIG))
        with pretrained_3.set_active(is_legacy_model(header)):
            dependencies.check_model_files(source, header.get("files", {}))
            base = load_pretrained(source)
            with_base({}, header, base.source)  # which refuses other weights than it was trained on
        task = header["encoding"]["task"]
        module = base.module(task, len(header["class_names"]))
        params = peft.from_peft(base, list(base.shapes(module)), arrays)
        if order := header.get("output_order"):
            params = head.permute_outputs(params, np.argsort(order).tolist())
        variables = {"params": traverse_util.unflatten_dict(params), "batch_stats": {}}
        model = lora(adapt(module, logits=False), 1)  # the factors tell their own ranks
        shared = _trained(variables, model, task, header)
        return cls(folder, header["algorithm"], header["seed"], shared, base)

    @property
    def scored(self) -> bool:
        """Whether the run's scores are those of the global model."""
        return self.shared.header.get("scored", True)

    @functools.cached_property
    def clients(self) -> list[str]:
        if (self.folder / peft.CONFIG).is_file():
            raise InputError(f"{self.folder} holds one model. Leave out --client.")
        return read_index(self.folder / "index.json").clients

    def model(self, client: str | None) -> TrainedModel:
        """The model that a client was scored with, or for None the global one."""
        if client is not None and client not in (clients := self.clients):
            few = len(clients) <= 50
            hint = suggest(client, clients) if few else "See clients.csv for the names."
            raise InputError(f"{self.folder} has no client {client!r}. {hint}")
        if client is None or not self.shared.header.get("personal", True):
            return self.shared
        own = self._client_models.read_arrays(self.clients.index(client))
        flat = traverse_util.flatten_dict(self.shared.variables, sep="/") | own
        return dataclasses.replace(self.shared, variables=_nested(flat))

    @functools.cached_property
    def _client_models(self) -> ClientModels:
        _, path = final_models.paths(self.folder, self.algorithm, self.seed)
        uncovered = final_models.not_covered(path)
        return ClientModels(uncovered if uncovered.exists() else path)


def _build_trained_model(
    config: Config, flat: Arrays, header: dict[str, Any], module: Any
) -> TrainedModel:
    """Return the global model, from its file's arrays and header."""
    if module is None:
        plugins.unload_changed()
        module = building.build_module(
            config, len(header["class_names"]), header["vocabulary_size"]
        )
    dtype = jnp.bfloat16 if config.dtype == "bfloat16" else None
    logits = False if config.task == "regression" else None
    model = module if isinstance(module, Model) else adapt(module, dtype=dtype, logits=logits)
    model = model if model is module else building.with_lora(model, config)
    variables = _nested(with_base(flat, header, config.model))
    if projection.NAME in variables["params"]:  # MOON adds it
        model = projection.with_projection_head(model)
    return _trained(variables, model, config.task, header)


def load_model(
    folder: str | Path,
    algorithm: str | None = None,
    seed: int | None = None,
    *,
    client: str | int | None = None,
    module: Any = None,
    allow_unscored: bool = False,
) -> TrainedModel:
    """The final model of a run, as it was tested.

    Args:
      folder: a run folder, one point's folder in a sweep, or an exported adapter's.
      algorithm: as typed; needed if the run has several.
      seed: the run's first by default.
      client: a name in clients.csv, for the model that this client was scored with.
      module: the network. By default it is the one in config.toml, which for `file.py:Name` runs
        that file.
      allow_unscored: return the global model of a run that was scored with its clients' models.

    Raises:
      InputError: if that model is requested without `allow_unscored`, or if a file that defines
        the network has changed since training.
    """
    saved = SavedModels.of(Path(folder), algorithm, seed, module)
    if client is None and not saved.scored and not allow_unscored:
        raise InputError(
            f"{saved.algorithm} was scored with its clients' own models, and its global model may "
            f"not have trained at all. Pass client= with a name in clients.csv, or "
            f"allow_unscored=True for the global model."
        )
    return saved.model(None if client is None else str(client))


def _trained(variables: Variables, model: Model, task: str, header: dict[str, Any]) -> TrainedModel:
    example = jax.ShapeDtypeStruct(tuple(header["shape"]), np.dtype(header["dtype"]))
    names, target = tuple(header["class_names"]), tuple(header.get("target_shape", ()))
    return TrainedModel(variables, names, model, example, task, target, header)


def _nested(flat: Arrays) -> Variables:
    return {"batch_stats": {}, **traverse_util.unflatten_dict(flat, sep="/")}
