"""A server with a model for each cluster of clients."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Report, Scalar, Setup, Tree, Variables
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.round.aggregation import AnyAggregator, aggregate
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import (
    Init,
    Proposal,
    Server,
    SumAggregator,
    join_disclosures,
    no_state,
    unchanged,
)
from fedfusion_jax.round.views import NOTHING, Broadcast, Cohort
from fedfusion_jax.servers.optimizers import optimised


class Choice(NamedTuple):
    """The cluster whose model one client is sent."""

    cluster: jax.Array
    note: Tree = ()  # what else was learnt of the client, for `Assigner.update`
    report: Report = NOTHING


class Assignment(NamedTuple):
    """Whose replies go into which model."""

    clusters: jax.Array  # (cohort,) each client's
    main: jax.Array  # () the cluster whose model is the global one
    parents: jax.Array | None = None  # (clusters,) whose model each goes on from, if not its own
    kin: jax.Array | None = None  # (clusters, clusters): which share all but the output layer
    report: Report = NOTHING


class Assigner(NamedTuple):
    """Decides each client's cluster, both before it trains and after."""

    clusters: int
    init: Init
    choose: Callable[[Variables, Tree, Local], Choice]
    """`(the clusters' stacked models, state, local) -> choice`"""
    update: Callable[[Cohort, Tree, jax.Array], tuple[Assignment, Tree]]
    """`(cohort, state, key) -> (assignment, state)`, where `cohort.notes` are the choices."""
    first_model: Callable[[Variables, jax.Array], Variables] = lambda variables, cluster: variables
    settled: int = 1  # the first round in which the models may be smoothed
    discloses: str = ""  # as a `Server`'s does


class Clustered(Server):
    """A server that aggregates for itself."""


def all_clients(proposal: Proposal, method: str) -> int:
    """The number of clients, for a `method` that keeps a mean over all of them."""
    if not proposal.cohort.population:
        raise InputError(
            f"{method} keeps a mean over all the clients that share a model, and clients move "
            f"between clusters, which would bias it for good. Use one or the other."
        )
    return proposal.cohort.population


def _known(clusters: Sequence[int]) -> Assigner:
    of = jnp.asarray(clusters)

    def init(setup: Setup) -> Tree:
        if of.shape != (setup.clients,) or min(clusters) < 0:
            raise InputError(f"Give a cluster, from 0, for each of the {setup.clients} clients.")
        return ()

    def update(cohort: Cohort, state: Tree, key: jax.Array) -> tuple[Assignment, Tree]:
        return Assignment(of[cohort.ids], jnp.bincount(of, length=count).argmax()), state

    count = int(max(clusters)) + 1
    return Assigner(count, init, lambda models, state, local: Choice(of[local.id]), update)


def by_cluster(
    assign: Assigner | Sequence[int],
    aggregator: AnyAggregator | None = None,
    server: Server | optax.GradientTransformation | None = None,
    smoothing: Scalar | None = None,
    first_round: int = 1,
) -> Server:
    """A server with a model for each cluster. Clients train, and are scored with, their cluster's.

    Args:
      assign: each client's cluster, or an `Assigner` such as `lowest_loss(3)` that finds them.
      aggregator: turns each cluster's replies into one model; FedAvg's mean by default.
      server: then moves that model, with a state of its own for each cluster.
      smoothing: clients are scored with a moving average of the models, with this weight on the
        past, from `first_round` on.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> server = ff.servers.by_cluster([0, 0, 0, 1, 1, 1], ff.aggregators.median())
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=server)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.75
    """
    assigner = assign if isinstance(assign, Assigner) else _known(assign)
    rule, inner = aggregator or SumAggregator(), server or Server(no_state, unchanged)
    inner = inner if isinstance(inner, Server) else optimised(inner)
    numbers = jnp.arange(assigner.clusters)
    require_range("smoothing", 0 if smoothing is None else smoothing, 0, 1)
    if rule.private:
        raise InputError(
            "This would void the privacy guarantee. A client's cluster is found without noise. "
            "Start from dp-fedavg."
        )

    def init(setup: Setup) -> Tree:
        def first(number: jax.Array) -> Tree:
            own = setup._replace(variables=assigner.first_model(setup.variables, number))
            return {"model": own.variables, "aggregator": rule.init(own), "server": inner.init(own)}

        state = {"assigner": assigner.init(setup), "clusters": jax.vmap(first)(numbers)}
        if smoothing is not None:
            state["clusters"]["smoothed"] = jax.tree.map(jnp.copy, state["clusters"]["model"])
        return state

    def tested(clusters: Tree) -> Variables:
        return clusters.get("smoothed", clusters["model"])

    def send_to(broadcast: Broadcast, state: Tree, local: Local) -> Broadcast:
        clusters = state["clusters"]
        models = tested(clusters) if broadcast.testing else clusters["model"]
        choice = assigner.choose(models, state["assigner"], local)
        model, own = trees.take((models, clusters["server"]), choice.cluster)
        sent = inner.send(broadcast._replace(variables=model), own)
        sent = sent._replace(variables=model) if broadcast.testing else sent
        sent = inner.send_to(sent, own, local) if inner.send_to else sent
        note = choice._replace(report={}), sent.note
        return sent._replace(note=note, report=merged(sent.report, choice.report))

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        cohort, (choices, notes) = proposal.cohort, proposal.cohort.notes
        own_key = jax.random.fold_in(key, 1)
        found, remembered = assigner.update(
            dataclasses.replace(cohort, notes=choices), state["assigner"], key
        )
        clusters = state["clusters"]
        clusters = clusters if found.parents is None else trees.take(clusters, found.parents)
        members = jax.nn.one_hot(found.clusters, assigner.clusters, axis=0) * cohort.present[None]
        pooled = (
            members if found.kin is None else jnp.matmul(found.kin, members, precision="highest")
        )

        def step(own: Tree, members: jax.Array, pooled: jax.Array) -> Tree:
            start = inner.send(Broadcast(own["model"], cohort.round), own["server"]).variables

            def of(members: jax.Array) -> tuple[Proposal, jax.Array, Tree]:
                sizes = members * cohort.sizes
                part = dataclasses.replace(
                    cohort, sizes=sizes, start=start, notes=notes, population=0
                )
                return aggregate(rule, part, None, own["model"], own["aggregator"], own_key)

            moved, weights, aggregator_state = of(pooled)
            if found.kin is not None:
                apart, weights, _ = of(members)
                heads = trees.select(members.any(), apart.variables, start)
                head = {path: trees.at(heads, path) for path in cohort.anatomy.output_layer or ()}
                moved = moved._replace(variables=trees.with_leaves(moved.variables, head))
            moved, server_state = inner.update(moved, own["server"], jax.random.fold_in(own_key, 1))
            new = {"model": moved.variables, "aggregator": aggregator_state, "server": server_state}
            return trees.select(pooled.any(), own | new, own), weights * (members @ cohort.shares)

        # A rule that compares the models may copy them all, so it takes one cluster at a time.
        at_once = assigner.clusters if isinstance(rule, SumAggregator) else None
        clusters, weights = jax.lax.map(
            lambda given: step(*given), (clusters, members, pooled), batch_size=at_once
        )
        if smoothing is not None:
            fresh = jnp.where(cohort.round >= max(first_round, assigner.settled), 1 - smoothing, 1)
            mean = optax.incremental_update(clusters["model"], clusters["smoothed"], fresh)
            clusters["smoothed"] = optax.tree.cast_like(mean, clusters["model"])
        return proposal._replace(
            variables=trees.take(tested(clusters), found.main),
            weights=weights.sum(0),
            report=merged(proposal.report, {"allocations": members.T}, found.report),
        ), {"assigner": remembered, "clusters": clusters}

    remembers = (*getattr(rule, "remembers", ()), *inner.remembers)
    discloses = join_disclosures(assigner, inner)
    return Clustered(init, update, remembers=remembers, send_to=send_to, discloses=discloses)
