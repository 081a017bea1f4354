"""From an algorithm's text to the `Algorithm`, with every option resolved."""

import configparser
import contextlib
import inspect
import math
from collections.abc import Iterator, Mapping
from typing import Any

import optax

from fedfusion_jax import aggregators, clients, uplinks
from fedfusion_jax.aggregators.private import amended
from fedfusion_jax.algorithms.composition import Options
from fedfusion_jax.core.types import Model, Scalar
from fedfusion_jax.errors import InputError, require_range, suggest
from fedfusion_jax.fusion import FusionSettings
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.config import FIELDS, TRACED
from fedfusion_jax.settings.plugins import is_plugin
from fedfusion_jax.settings.registry import ALGORITHMS, PARTS, look_up

PLANNED_AS = "planned_as"
"""The stored option that keeps an algorithm's first text, and so its noise, once ε is raised."""
SHARED = (
    "norm_stats",
    "freeze_round",
    "server_round",
    "smoothing",
    "target",
    "trainable",
    "local",
    "buckets",
)
_BESIDE = (*TRACED, specs.LABEL)  # of every algorithm's text, and no argument of its function


def options_of(function: Any) -> dict[str, Any]:
    """A factory's options, with their defaults."""
    function = FusionSettings if function is aggregators.fusion else function
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def factories_of(spec: str) -> list[Any]:
    """The functions whose options an algorithm's text may give: its parts', and then its own."""
    name, typed = specs.split(spec)
    factory = look_up("algorithm", name, ALGORITHMS)
    chosen = specs.chosen_parts(typed, list(options_of(factory))).items()
    parts = [look_up(f"{stage} option", x, PARTS[stage]) for stage, names in chosen for x in names]
    return [*parts, factory]


def defaults_of(spec: str) -> dict[str, Any]:
    """The options of an algorithm and of the parts that its text names, with their defaults."""
    offered = (options_of(factory).items() for factory in reversed(factories_of(spec)))
    return {name: default for options in offered for name, default in options}


def own_training(spec: str, stored: Mapping[str, Any]) -> dict[str, float]:
    """The `TRACED` settings that an algorithm has for itself, as in `fedavg:lr=0.1`."""
    given = {**stored, **specs.split(spec)[1]}
    own = {name: given[name] for name in TRACED if name in given and name not in defaults_of(spec)}
    for name, value in own.items():
        require_range(name, value, 0, FIELDS[name].metadata.get("below", math.inf))
    return own


def _accepts(function: Any, /, *arguments: Any, **named: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments, **named)
    except TypeError:
        return False
    return True


def _as_argument(name: str, value: Any, default: Any) -> Any:
    if isinstance(default, bool):
        truth = configparser.ConfigParser.BOOLEAN_STATES.get(str(value).lower())
        if truth is None:
            raise InputError(f"{name} must be true or false, not {value!r}.")
        return truth
    is_none = isinstance(value, str) and value == specs.NONE
    return None if is_none and not isinstance(default, str) else value


def _owners(option: str) -> str:
    """A sentence on the parts that take `option`, if any does."""
    owners = [
        f"{stage}={name}"
        for stage, known in PARTS.items()
        for name in known
        if option in options_of(look_up(stage, name, known))
    ]
    return f"It goes with {' or '.join(owners)}." if owners else ""


def _is_storable(value: Any) -> bool:
    items = value if isinstance(value, tuple) else [value]
    return value is None or all(type(item) in (bool, int, float, str) for item in items)


def _joined(stage: str, parts: list[Any]) -> Any:
    if stage == "uplink" and parts[1:]:
        return uplinks.chain(*parts)
    if stage not in ("client", "server") and parts[1:]:
        raise InputError(f"Only clients, uplinks and servers can be joined by +. Give one {stage}.")
    return parts if parts[1:] else parts[0]


def _build(
    spec: str,
    stored: Mapping[str, Any],
    rounds: int | None,
    traced: Mapping[str, Scalar],
    /,
    *given: Any,
    **base: Any,
) -> Algorithm:
    name, typed = specs.split(spec)
    factory = look_up("algorithm", name, ALGORITHMS)
    if not _accepts(factory, *given, **base):
        raise InputError(
            f"{name} must be a function (model, optimizer, **options) that returns an algorithm. "
            f"For a part, name its stage ({', '.join(PARTS)}), as in fedavg:aggregator={name}."
        )
    own = {option: value for option, value in options_of(factory).items() if option not in base}
    left = {k: value for k, value in {**stored, **typed, **traced}.items() if k not in PARTS}
    planned_as = left.pop(PLANNED_AS, None)
    resolved: dict[str, Any] = {}
    asked: set[str] = set()

    def take(offered: Mapping[str, Any], shared: bool = True) -> dict[str, Any]:
        """The values for `offered`. Parts share a typed option; the algorithm gets what is left."""
        if "planned_rounds" in offered and "epsilon" in typed:
            left.setdefault("planned_rounds", rounds)
        again = typed.keys() if shared else set()
        names = [name for name in offered if name in left.keys() - (asked - again)]
        taken = {name: _as_argument(name, left[name], offered[name]) for name in names}
        asked.update(names)
        resolved.update({**offered, **taken} | resolved)
        return taken

    def make(stage: str, choice: str) -> Any:
        part = look_up(f"{stage} option", choice, PARTS[stage])
        if part is aggregators.fusion:
            return part(FusionSettings(**take(options_of(part))))
        return part(**take(options_of(part))) if _accepts(part) else part  # else no factory

    chosen = specs.chosen_parts(typed, list(own))
    parts = {stage: [make(stage, choice) for choice in names] for stage, names in chosen.items()}
    if compressors := parts.pop("compress", None):
        if compressors[1:]:
            raise InputError("Only one encoding travels, so give compress one name.")
        parts["uplink"] = [*parts.get("uplink", ()), *compressors]
    added = parts.pop("client") if "client" in parts and "client" not in typed else []
    arguments = {stage: _joined(stage, made) for stage, made in parts.items()} | take(own, False)
    if (left.keys() - asked) & (privacy := options_of(aggregators.private)).keys():
        arguments["privacy"] = aggregators.private(**take(privacy))
    arguments |= {k: _as_argument(k, left[k], None) for k in SHARED if k in left.keys() - asked}
    resolved |= {name: left[name] for name in _BESIDE if name in left.keys() - asked}
    for option in (name for name in left if name not in (*asked, *SHARED, *_BESIDE)):
        hint = _owners(option) or suggest(option, [*resolved, *SHARED, *_BESIDE, *PARTS, *privacy])
        raise InputError(f"There is no option {option!r}. {hint}")
    algorithm = factory(*given, **(base | arguments))
    if not isinstance(algorithm, Algorithm):
        raise InputError(f"It must return an Algorithm, not {algorithm!r:.80}.")
    if added:  # an implied client joins the algorithm's own, where a named one may replace it
        algorithm = algorithm._replace(client=clients.chain(algorithm.client, *added))
    if planned_as:
        algorithm = amended(algorithm, planned_epsilon=specs.split(planned_as)[1]["epsilon"])
        resolved[PLANNED_AS] = planned_as
    # A user's function may set the shared options itself, and could not be given them again.
    resolved |= {} if is_plugin(name) else algorithm.options
    kept = {k: specs.NONE if v is None else v for k, v in resolved.items() if _is_storable(v)}
    return algorithm._replace(options=kept)


@contextlib.contextmanager
def blaming(spec: str) -> Iterator[None]:
    """Begin the message of an `InputError` with the algorithm that it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"--algorithm {spec}: {error}") from None


def build_algorithm(
    spec: str,
    model: Model,
    optimizer: optax.GradientTransformation,
    base: Options,
    stored: Mapping[str, Any] | None = None,
    rounds: int | None = None,
    traced: Mapping[str, Scalar] | None = None,
) -> Algorithm:
    """The algorithm that `spec` describes, whose `options` are all of its own and its parts'.

    `base` are the run's options. Those `stored` by an earlier run replace today's defaults.
    `rounds` is what an `epsilon` is spent on. `traced` values stand in for options.
    """
    with blaming(spec):
        return _build(spec, stored or {}, rounds, traced or {}, model, optimizer, **base)
