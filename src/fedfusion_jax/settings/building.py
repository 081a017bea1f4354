"""From a `Config` to the data, model and algorithm that it names."""

import dataclasses
import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax

from fedfusion_jax.algorithms.composition import Options
from fedfusion_jax.core.types import Model, Tree
from fedfusion_jax.data import Dataset, load, partition
from fedfusion_jax.data.encoding import Encoding
from fedfusion_jax.data.study import NEXT_TOKEN, REGRESSION
from fedfusion_jax.data.text import PRIVATE_TOKEN_IDS
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.integrations.huggingface.transformers import load_pretrained
from fedfusion_jax.models.adapter import adapt
from fedfusion_jax.models.lora import lora
from fedfusion_jax.models.text import Transformer
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.local import Schedule
from fedfusion_jax.settings import clock, specs
from fedfusion_jax.settings.algorithms import blaming, build_algorithm, own_training
from fedfusion_jax.settings.attacks import build_attack
from fedfusion_jax.settings.config import CLIENTS, FIELDS, TRACED, Config
from fedfusion_jax.settings.plugins import is_plugin, load_plugin
from fedfusion_jax.settings.pretrained import is_pretrained
from fedfusion_jax.settings.registry import AUGMENTATIONS, MODELS, look_up, plain
from fedfusion_jax.tasks import TASKS, Metric
from fedfusion_jax.tasks.classification import cross_entropy

MAX_VOCABULARY = 1_000_000

_LOAD_OPTIONS = tuple(name for name in inspect.signature(load).parameters if name in FIELDS)


def source_of(config: Config) -> Config:
    """Just the settings that decide which data set is loaded."""
    names = ("dataset", "validation", "loss", *_LOAD_OPTIONS)
    names += ("model",) * is_pretrained(config.model)
    return Config(**{name: getattr(config, name) for name in names})


def load_dataset(
    config: Config,
    encoding: Encoding | None = None,
    private: bool = False,
    format_2: bool = False,
    lenient: bool = False,
) -> Dataset:
    """The run's data. With `format_2`, it is as run folders up to that format had it.

    With `lenient`, ambiguous input is guessed at, as it was for runs begun by earlier releases.
    """
    options = {name: getattr(config, name) for name in _LOAD_OPTIONS}
    if is_pretrained(config.model):
        options["preprocessor"] = load_pretrained(config.model).preprocessor
    if format_2:
        dataset = load(config.dataset, **options, _format_2=True)
    else:
        dataset = load(
            config.dataset, **options, encoding=encoding, private=private, _lenient=lenient
        )
    if config.loss:  # which may need the target as it is, as Poisson's does
        dataset = dataclasses.replace(dataset, target=None)
    return dataset.validation_split(config.validation) if config.validation else dataset


def resolve(config: Config, dataset: Dataset) -> Config:
    """`config` with every default filled in, those of the partition and the algorithms too."""
    name = config.partition or ("iid" if dataset.client is None else "natural")
    rule = partition.parse(name)
    model, options = build_model(config, dataset), {}
    for spec in config.algorithm:
        algorithm, typed = algorithm_for(config, spec, model), specs.split(spec)[1]
        with blaming(spec):
            clock.check_seconds(config, algorithm)
            clock.check_sampler(config, spec, algorithm)
        if plain(specs.split(spec)[0]) == "local" and _tests_only_unseen_clients(dataset):
            raise InputError(
                "local trains no model for a client without training examples, and every test "
                "example belongs to such a client. Leave out local, or split each client's "
                "examples into a training and a test set."
            )
        options[spec] = {k: value for k, value in algorithm.options.items() if k not in typed}
    labels = [specs.label(spec) for spec in config.algorithm]
    for label in (label for label in labels if labels.count(label) > 1):
        raise InputError(f"Two algorithms would be called {label}. Give each a label of its own.")
    if config.lora and not (config.init_from or is_pretrained(config.model)):
        warn("--lora freezes the model, and this one is random. Give a trained one by --init-from.")
    return dataclasses.replace(
        config,
        model=load_pretrained(config.model).source if is_pretrained(config.model) else config.model,
        partition=name if ":" in name else str(rule),
        clients=config.clients or rule.clients(dataset) or CLIENTS,
        profiles=config.profiles or ("equal" if config.seconds else None),
        options=options,
    )


def _tests_only_unseen_clients(dataset: Dataset) -> bool:
    if dataset.client_test is None:
        return False
    unseen = [dataset.client_names.index(name) for name in dataset.unseen_clients]
    return bool(np.isin(dataset.client_test, unseen).all())


def vocabulary_size(dataset: Dataset) -> int:
    """The number of token ids, or 0 if the examples cannot be token ids."""
    if dataset.vocabulary_size or dataset.x.dtype != np.int32:
        return dataset.vocabulary_size or 0
    if dataset.private:  # the largest id is one client's
        return PRIVATE_TOKEN_IDS
    least = min(dataset.x.min(), dataset.x_test.min())
    most = int(max(dataset.x.max(), dataset.x_test.max()))
    return most + 1 if least >= 0 and most < MAX_VOCABULARY else 0


def build_module(config: Config, classes: int, vocabulary: int) -> Any:
    """The module that `config.model` names. Its constructor is given those values that it takes."""
    if is_pretrained(config.model):
        if config.norm != Config.norm:
            raise InputError(f"{config.model} has its own normalisation layers. Leave out --norm.")
        return load_pretrained(config.model).module(config.task, classes)
    maker = look_up("model", config.model, MODELS)
    if not isinstance(maker, type | FunctionType):
        return maker
    signature = inspect.signature(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]
    offered: dict[str, Any] = {"classes": classes, "num_classes": classes}
    offered["vocabulary_size"] = vocabulary
    if maker is Transformer and config.task == NEXT_TOKEN:
        del offered["classes"]
    if config.norm != Config.norm:
        offered["norm"] = config.norm
        if "norm" not in signature.parameters:
            raise InputError(f"{config.model} takes no argument `norm`. Leave out --norm.")
    arguments = {name: value for name, value in offered.items() if name in signature.parameters}
    if arguments.get("vocabulary_size") == 0:
        raise InputError(
            f"{config.model} needs text, or integer token ids from 0 to {MAX_VOCABULARY - 1}. "
            f"Name a text column with --text-column, or use the model mlp."
        )
    for name, parameter in signature.parameters.items():
        required = parameter.default is parameter.empty and parameter.kind.name[:3] != "VAR"
        if required and name not in (*arguments, "self", "rngs"):
            raise InputError(
                f"{config.model} needs the argument {name!r}. Give it a default, or name a "
                f"function that takes `classes` and returns the module."
            )
    if "rngs" in signature.parameters:
        return lambda rngs: maker(**arguments, rngs=rngs)
    return maker(**arguments)


def module_for(config: Config, dataset: Dataset) -> Any:
    return build_module(config, dataset.classes, vocabulary_size(dataset))


def build_model(config: Config, dataset: Dataset) -> Model:
    module = module_for(config, dataset)
    loss = load_plugin(config.loss) if config.loss else cross_entropy  # which stands for the task's
    dtype = jnp.bfloat16 if config.dtype == "bfloat16" else None
    logits = False if config.task == REGRESSION else None
    return with_lora(adapt(module, loss=loss, dtype=dtype, logits=logits), config)


def with_lora(model: Model, config: Config) -> Model:
    """`model` with the run's adapters, if it has any."""
    if not config.lora:
        return model
    return lora(model, config.lora, layers=config.lora_layers or "*", trainable=config.trainable)


def build_optimizer(name: str, values: Mapping[str, Tree]) -> optax.GradientTransformation:
    """The clients' optimiser, with these `TRACED` settings."""
    rate, momentum, decay = (values[setting] for setting in TRACED)
    if name == "adamw":
        return optax.adamw(rate, momentum, weight_decay=decay)
    rule = optax.sgd if name == "sgd" else optax.adam
    return optax.chain(optax.add_decayed_weights(decay), rule(rate, momentum))


def build_schedule(spec: str) -> Schedule | None:
    name, _, rest = spec.partition(":")
    try:
        numbers = [float(text) for text in rest.split(",")] if rest else []
    except ValueError:
        name, numbers = "", []
    match name, numbers:
        case "constant", []:
            return None
        case "cosine", [rounds] if 1 <= rounds < 2**31:
            return optax.cosine_decay_schedule(1.0, int(rounds))
        case "exponential", [factor] if 0 < factor <= 1:
            return optax.exponential_decay(1.0, 1, factor)
        case "step", [rounds, factor] if 1 <= rounds < 2**31 and 0 < factor <= 1:
            return optax.exponential_decay(1.0, int(rounds), factor, staircase=True)
    raise InputError(
        f"Cannot read the schedule {spec!r}. Write constant, cosine:200 (to zero over 200 rounds), "
        f"exponential:0.99 (a factor each round) or step:50,0.1 (a factor every 50 rounds)."
    )


def build_metrics(config: Config) -> dict[str, Metric]:
    """The further metrics, each under the name that it has in its file."""
    metrics: dict[str, Metric] = {}
    for spec in config.metric:
        name, known = spec.rpartition(":")[2], [*TASKS[config.task].metrics, "loss"]
        if not is_plugin(spec):
            raise InputError(
                f"--metric {spec}: write it as file.py:name. The task {config.task} is always "
                f"scored by {', '.join(known)}."
            )
        metric = load_plugin(spec)
        if name in (*known, *metrics):
            raise InputError(f"--metric {spec}: there is a metric {name} already. Rename it.")
        if not (callable(metric) or isinstance(metric, Metric)):
            raise InputError(f"--metric {spec} must be a function (outputs, y), or a Metric.")
        metrics[name] = Metric(metric) if callable(metric) else metric
    return metrics


def training_of(config: Config, spec: str) -> dict[str, float]:
    """The `TRACED` settings of one algorithm: its own, or else the run's."""
    with blaming(spec):
        own = own_training(spec, config.options.get(spec, {}))
    return {name: float(own.get(name, getattr(config, name))) for name in TRACED}


def algorithm_for(
    config: Config, spec: str, model: Model, traced: Mapping[str, Tree] | None = None
) -> Algorithm:
    """One of the run's algorithms. `traced` stands in for `training_of`, and for its `options`."""
    values: Mapping[str, Tree] = traced or training_of(config, spec)
    optimizer = build_optimizer(config.optimizer, values)
    options: Options = {
        "local_epochs": config.local_epochs,
        "batch_size": config.batch_size,
        "schedule": build_schedule(config.schedule),
        "augment": None
        if config.augment == "none"
        else look_up("augmentation", config.augment, AUGMENTATIONS),
    }
    if attack := build_attack(config.attack, config.attackers):
        options["attack"] = attack
    if config.trainable and not config.lora:
        options["trainable"] = config.trainable
    if config.metric:
        options["metrics"] = build_metrics(config)
    if timing := clock.build_timing(config):
        options["timing"] = timing
    given = config.options.get(spec), config.rounds, values.get("options")
    algorithm = build_algorithm(spec, model, optimizer, options, *given)
    with blaming(spec):
        return clock.with_timing(algorithm, timing)
