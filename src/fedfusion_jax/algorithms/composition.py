"""Put parts together as an `Algorithm`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import optax

from fedfusion_jax import aggregators, clients, samplers, servers
from fedfusion_jax.aggregators.base import from_weights, stateless
from fedfusion_jax.aggregators.buckets import bucketed
from fedfusion_jax.algorithms.guarantee import require_guarantee
from fedfusion_jax.algorithms.normalisation import normalisation_parts
from fedfusion_jax.clients.measuring import measuring
from fedfusion_jax.core.filters import FilterLike, as_filter
from fedfusion_jax.core.types import Model, Scalar
from fedfusion_jax.defaults import BATCH_SIZE, LOCAL_EPOCHS
from fedfusion_jax.errors import InputError, refuse_idle, require_count, suggest
from fedfusion_jax.models.adapter import adapt
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.attack import Attack
from fedfusion_jax.round.batches import Augment, Recipe
from fedfusion_jax.round.local import Hooks, Schedule
from fedfusion_jax.round.stages import (
    Aggregate,
    Aggregator,
    Calibration,
    Client,
    Sampler,
    Server,
    SumAggregator,
    Timing,
    Uplink,
)
from fedfusion_jax.round.views import NOTHING, Cohort
from fedfusion_jax.servers.clusters import Assigner, Clustered
from fedfusion_jax.servers.optimizers import ModelOptimizer
from fedfusion_jax.servers.smoothing import gradually_smoothed
from fedfusion_jax.servers.statistics import FREEZE_ROUND
from fedfusion_jax.servers.target import Target, with_estimates
from fedfusion_jax.tasks import Metric


class Options(TypedDict, total=False):
    """The keyword arguments that every algorithm takes, beside its model and optax optimiser.

    Attributes:
      local_epochs: passes over a client's examples in one round.
      batch_size: the short last batch of an epoch is kept.
      schedule: maps the number of rounds done to a factor on the clients' updates, as
        `optax.cosine_decay_schedule(1.0, rounds)` does.
      augment: `(key, batch) -> batch`, such as `augment.crop_and_flip`.
      metrics: further test metrics by name, each a `Metric` or `(outputs, y) -> (batch,)`.
      sampler: who trains.
      client: what a client trains and keeps, such as `clients.proximal(0.1)`, or a list to join.
      uplink: what leaves a client, such as `uplinks.topk(0.01)`.
      aggregator: an `Aggregator`, or a function from a `Cohort` to one weight per client.
      buckets: the aggregator sees the means of random groups of so many clients.
      privacy: an `aggregators.private`, in place of FedAvg's mean and with Poisson sampling.
      server: a `Server`; an optax optimiser, whose gradient is the global model minus the
        aggregate; or a list of them, of which the optimiser acts first.
      calibrate: a change to the model that is tested, such as `servers.refitted_head()`.
      attack: what some clients do in place of honest work, such as `attacks.sign_flip(5)`.
      timing: when a round ends, such as `timing.deadline(30)`.
      trainable: the parameters that train, as patterns such as `"output"`; all by default.
      local: the arrays that each client keeps, and goes on from.
      server_round: the first round in which the server optimiser and the smoothing act.
      smoothing: makes the global model, which is tested and saved, a moving average of the models
        that clients start from, with this weight on the past.
      target: whose class shares the model's probabilities hold for: `population`, `balanced`, or
        a share for each class. See `servers.targeted`.
      norm_stats: `average`, `pooled`, `frozen`, `auto`, `shared` or `local`.
      freeze_round: with `frozen`, the first round that trains on fixed statistics.
    """

    local_epochs: int
    batch_size: int
    schedule: Schedule | None
    augment: Augment | None
    metrics: Mapping[str, Metric | Callable[[jax.Array, jax.Array], jax.Array]]
    sampler: Sampler | None
    client: Client | list[Client] | None
    uplink: Uplink | None
    aggregator: Aggregator | SumAggregator | Callable[[Cohort], jax.Array] | None
    buckets: int | None
    privacy: SumAggregator | None
    server: Server | optax.GradientTransformation | list[Any] | None
    calibrate: Calibration | None
    attack: Attack | None
    timing: Timing | None
    trainable: FilterLike | None
    local: FilterLike | None
    server_round: int
    smoothing: Scalar | None
    target: Target | None
    norm_stats: str
    freeze_round: int | None


_SHARED = {"norm_stats": "average", "freeze_round": None, "server_round": 1, "smoothing": None}
_SHARED |= {"target": None}
_SPELLINGS = {"client": "client_rule", "server": "server_optimizer"}


def _listed(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, with a list for the client and for the server."""
    given = {name: x for name, x in options.items() if x is not None or name in _SHARED}
    for stage, other in _SPELLINGS.items():
        for part in [given.pop(name) for name in (other, stage) if name in given]:
            given[stage] = [*given.get(stage, ()), *(part if isinstance(part, list) else [part])]
    for name in sorted(given.keys() - Options.__annotations__.keys()):
        raise TypeError(f"There is no option {name!r}. {suggest(name, Options.__annotations__)}")
    return given


def _checked(name: str, part: Any, *kinds: type) -> Any:
    if part is not None and not isinstance(part, kinds):
        raise InputError(f"{name} must be a fedfusion_jax.{kinds[0].__name__}, not {part!r:.80}.")
    return part


def _is_optimizer(part: Any) -> bool:
    return isinstance(part, optax.GradientTransformation | optax.MultiSteps)


def _aggregator(options: Mapping[str, Any]) -> Aggregator | SumAggregator:
    part = options.get("privacy") or options.get("aggregator") or aggregators.mean()
    part = from_weights(part) if callable(part) else part
    _checked("aggregator", part, Aggregator, SumAggregator)
    if "privacy" in options and not part.private:
        raise InputError("privacy must be made by aggregators.private.")
    return bucketed(part, options["buckets"]) if "buckets" in options else part


def _server(options: Mapping[str, Any], first: Mapping[str, Server | None], smooth: bool) -> Server:
    """The `first` parts, the optimiser, the other servers given, and if `smooth` the smoothing."""
    given, start, smoothing = (
        options.get("server", []),
        options["server_round"],
        options["smoothing"],
    )
    optimizers = [part for part in given if _is_optimizer(part)]
    own = [_checked("server", part, Server) for part in given if not _is_optimizer(part)]
    if optimizers[1:]:
        raise InputError(
            "This algorithm has its own server optimiser, or was given two. To choose every part, "
            "start from fedavg."
        )
    parts = {
        **first,
        "optimizer": servers.optimised(optimizers[0], start) if optimizers else None,
        **{f"own{number or ''}": part for number, part in enumerate(own)},
        "target": None if options["target"] is None else servers.targeted(options["target"]),
    }
    if smooth and smoothing is not None:
        if optimizers and isinstance(optimizers[0], ModelOptimizer):
            parts |= gradually_smoothed(smoothing, start)
        else:
            parts["smoothing"] = servers.smoothed(smoothing, start)
    return servers.chain(**{name: part for name, part in parts.items() if part})


def _refuse_idle(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    given, moved = options.get("server", []), options["smoothing"] is not None
    if options["server_round"] != defaults["server_round"] and not (
        moved or any(map(_is_optimizer, given))
    ):
        refuse_idle(
            "server_round is the first round of a server optimiser or of smoothing, and there is "
            "neither. Add one, or leave it out."
        )
    discount = getattr(options.get("aggregator"), "discount", SumAggregator().discount)
    if discount is not SumAggregator().discount and not options.get("timing", Timing()).concurrency:
        refuse_idle("Only asynchronous rounds have stale updates to discount. Give a concurrency.")
    halves = [part for part in options.get("client", ()) if getattr(part, "server", None)]
    others = given[1:] or halves or moved or options["norm_stats"] not in ("average", "local")
    if any(isinstance(part, Clustered) for part in given) and (others or "aggregator" in options):
        refuse_idle(
            "by_cluster aggregates for itself. Give it the aggregator and the server's parts."
        )


def compose(
    model: Any,
    optimizer: optax.GradientTransformation,
    given: Mapping[str, Any],
    defaults: Mapping[str, Any] = NOTHING,
    clusters: Assigner | None = None,
) -> Algorithm:
    """The algorithm with the `Options` that are `given`, else the `defaults`, else FedAvg's.

    With `clusters`, its aggregator and server act on a model for each cluster.
    """
    usual = {"local_epochs": LOCAL_EPOCHS, "batch_size": BATCH_SIZE, **_SHARED, **_listed(defaults)}
    options = usual | _listed(given)
    if options["norm_stats"] == "frozen" and options["freeze_round"] is None:
        options["freeze_round"] = FREEZE_ROUND
    for name in ("local_epochs", "batch_size", "server_round"):
        require_count(name, options[name])
    if not _is_optimizer(optimizer):
        raise InputError(f"An optimiser must be optax's, as optax.sgd(0.01), not {optimizer!r}.")
    if attack := _checked("attack", options.get("attack"), Attack):
        require_count("attackers", attack.attackers, 0)
    _refuse_idle(options, usual)

    client = clients.chain(
        *(_checked("client", part, Client) for part in options.get("client", ()))
    )
    if options["target"] is not None and (clusters or client.personalise):
        raise InputError("These clients have models of their own, so give target=none.")
    statistics, kept = normalisation_parts(options, usual["norm_stats"])
    aggregator = _aggregator(options)
    server = _server(options, {"statistics": statistics, "client": client.server}, not clusters)
    reads_inputs = getattr(aggregator, "reads_inputs", False)
    if clusters:
        timing = options["smoothing"], options["server_round"]
        server = servers.by_cluster(clusters, aggregator, server, *timing)
        labels = getattr(aggregator, "reads_labels", False)
        aggregator = stateless(lambda cohort: Aggregate(cohort.shares))._replace(
            reads_labels=labels
        )
    model = model if isinstance(model, Model) else adapt(model)
    local = [as_filter(paths) for paths in (kept, options.get("local")) if paths]
    sampler = samplers.poisson() if aggregator.private else samplers.uniform()
    algorithm = Algorithm(
        model=client.network(model) if client.network else model,
        optimizer=optimizer,
        recipe=Recipe(options["local_epochs"], options["batch_size"], options.get("augment")),
        schedule=options.get("schedule"),
        sampler=_checked("sampler", options.get("sampler", sampler), Sampler),
        client=client,
        uplink=_checked("uplink", options.get("uplink"), Uplink),
        aggregator=aggregator,
        server=server,
        metrics={k: Metric(m) if callable(m) else m for k, m in options.get("metrics", {}).items()},
        options={name: options[name] for name in _SHARED},
        trainable=as_filter(options["trainable"]) if options.get("trainable") else None,
        local=as_filter(local) if local else None,
        calibration=_checked("calibrate", options.get("calibrate"), Calibration),
        attack=attack if attack and attack.attackers else None,
        timing=_checked("timing", options.get("timing"), Timing),
    )
    if options["target"] is not None and isinstance(aggregator, Aggregator):
        algorithm = with_estimates(algorithm)  # to tell what its weights teach the model
    if reads_inputs or any(memory.reads_inputs for memory in algorithm.memories.values()):
        algorithm = algorithm._replace(client=measuring(client))
    if aggregator.private:
        require_guarantee(algorithm, options)
    return algorithm


def variant(
    name: str,
    model: Any,
    optimizer: optax.GradientTransformation,
    options: Options,
    **defining: Any,
) -> Algorithm:
    """`compose` with the parts that define algorithm `name`.

    A client or a server among the `options` is joined to its own. No other may be replaced.
    """
    given = _listed(options)
    for stage, part in defining.items():
        if stage in given and stage not in _SPELLINGS:
            raise InputError(
                f"{name} has its own {stage}, so it cannot be given another. To choose every "
                f"part, start from fedavg."
            )
        given[stage] = [*given.get(stage, ()), part] if stage in _SPELLINGS else part
    return compose(model, optimizer, given)


def preset(
    factory: Any,
    model: Any,
    optimizer: optax.GradientTransformation,
    options: Options,
    parts: Mapping[str, functools.partial[Any]],
    clusters: Assigner | None = None,
    **defaults: Any,
) -> Algorithm:
    """`compose` with `parts` that the `options` may replace, for the function `factory`.

    Each part's keywords are arguments of `factory`. A client is replaced by one with hooks, and a
    server optimiser by another; any other client or server is joined to it.
    """
    given = _listed(options)

    def is_replaced(stage: str) -> bool:
        if any(options.get(name, ...) is None for name in (stage, _SPELLINGS.get(stage, stage))):
            return True
        if stage == "client":
            return any(
                _checked(stage, part, Client).hooks != Hooks() for part in given.get(stage, ())
            )
        return (
            any(map(_is_optimizer, given.get(stage, ()))) if stage == "server" else stage in given
        )

    kept = {stage: part for stage, part in parts.items() if not is_replaced(stage)}
    used = {name for part in kept.values() for name in part.keywords}
    for stage, part in parts.items():
        for name in sorted(part.keywords.keys() - used):
            if (
                isinstance(value := part.keywords[name], jax.Array)
                or value != factory.__kwdefaults__[name]
            ):
                refuse_idle(f"{name} is an option of the {stage} that was replaced. Leave it out.")
    for stage, part in kept.items():
        given[stage] = [part(), *given.get(stage, ())] if stage in _SPELLINGS else part()
    return compose(model, optimizer, given, defaults, clusters)
