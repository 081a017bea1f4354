"""The only place that maps over a round's clients."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Report, Tree, Variables
from fedfusion_jax.errors import InputError, require_count, require_range
from fedfusion_jax.round import traffic, waiting
from fedfusion_jax.round.aggregation import terms
from fedfusion_jax.round.batches import Shard
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.dispatch import Dispatch
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.views import Cohort, Population


class Participation(NamedTuple):
    """How many clients a round asks for, and how likely each is to be reachable."""

    clients_per_round: int | None = None
    online: float | None = None

    def cohort_size(self, clients: int) -> int:
        """The size of a cohort, or an error if the settings cannot be met."""
        count = clients if self.clients_per_round is None else self.clients_per_round
        require_count("clients_per_round", count)
        if count > clients:
            raise InputError(
                f"clients_per_round is {count}, but there are only {clients} clients. Lower it."
            )
        return count


def population_of(
    clients: Clients, participation: Participation, placement: Placement, key: jax.Array
) -> Population:
    """What the sampler is shown."""
    sizes = clients.data.train.size
    online = None if clients.data.unseen is None else sizes > 0  # held-out clients take no place
    if participation.online is not None:
        require_range("online", participation.online, 0, 1, closed=True)
        drawn = jax.random.bernoulli(key, participation.online, sizes.shape)
        online = drawn if online is None else drawn & online

    def losses(ids: jax.Array) -> jax.Array:
        def ask(position: jax.Array) -> jax.Array:
            _, local = clients.receive(ids[position])
            return local.test(local.variables)

        table = placement.deal(sizes[ids])
        return placement.in_order(table, placement.map(ask, placement.mine(table)), len(ids))

    if (timing := clients.algorithm.timing) and timing.concurrency:
        participation = participation._replace(
            clients_per_round=timing.buffer or participation.clients_per_round
        )
        if participation.clients_per_round is None and timing.concurrency < len(sizes):
            raise InputError(
                "Say how many replies make one asynchronous step, as in --clients-per-round 10."
            )
    return Population(
        sizes=sizes,
        online=online,
        cohort_size=participation.cohort_size(len(sizes)),
        round=clients.broadcast.round,
        remembered=clients.state.server["remembered"],
        losses=losses,
        model_bytes=traffic.model_bytes(clients.broadcast.variables, clients.state.anatomy),
    )


class Trained(NamedTuple):
    """The outcome of the clients' work."""

    cohort: Cohort
    sums: Tree | None  # of the clients' `terms`
    states: Tree  # what each keeps
    offsets: Tree  # what each was sent less `cohort.start`, if the server sends each its own
    loss: jax.Array  # () the mean over the examples trained on
    dropped: jax.Array  # () clients left out for non-finite values
    bytes: Report  # sent and received by all that trained, those left out too

    @property
    def report(self) -> Report:
        """The mean of the clients' reports, over those present."""
        present = self.cohort.present
        reports = optax.tree.cast(self.cohort.reports, jnp.float32)
        return trees.weighted_sum(present / present.sum(), reports)


def _as_dispatched(clients: Clients, dispatch: Dispatch, position: jax.Array) -> Clients:
    """`clients` as the one at this position meets them: with the model and the time that it had."""
    if dispatch.most_steps is not None:
        recipe = clients.algorithm.recipe._replace(most_steps=dispatch.most_steps[position])
        clients = clients._replace(algorithm=clients.algorithm._replace(recipe=recipe))
    return clients._replace(broadcast=dispatch.sent(position)) if dispatch.sent else clients


def _rebased(model: Variables, sent: Variables, start: Variables) -> Variables:
    """A stale client's `model` as if it had begun from `start`. What it measured stays as it is."""
    moved = optax.tree.add(start, optax.tree.sub(model, sent))
    return moved | {"batch_stats": model["batch_stats"]}


def train_cohort(clients: Clients, dispatch: Dispatch, placement: Placement) -> Trained:
    """The replies of the clients that were dispatched."""
    algorithm, state, data, ids = clients.algorithm, clients.state, clients.data, dispatch.ids
    start, examples = clients.broadcast.variables, Shard.of(data.train, ids).size
    add = functools.partial(terms, algorithm.aggregator, state.server["aggregator"], start)

    @jax.jit  # traced once, also where its shapes are needed first
    def train(position: jax.Array) -> tuple[Tree, Tree]:
        client = ids.at[position].get(mode="fill", fill_value=data.clients)
        then = _as_dispatched(clients, dispatch, position)
        sent, local = then.receive(client)
        reply, own = then.answer(client, sent, local)
        length = trees.distance(reply.model["params"], sent.variables["params"])
        if dispatch.sent and algorithm.timing and not algorithm.timing.whole_models:
            reply = reply._replace(model=_rebased(reply.model, sent.variables, start))
        report, size = dict(reply.report), 1 if algorithm.sampler.by_size else reply.size
        counted = {name: report.pop(name) for name in (traffic.UP, traffic.DOWN)}
        reply = reply._replace(report=report, size=jnp.float32(size))
        # A zero weight would not be enough to leave a client out: 0 · NaN is NaN.
        usable = trees.all_finite((reply.model, reply.loss, reply.message, sent.note, own))
        usable &= local.trainer.shard.size > 0
        offset = optax.tree.sub(sent.variables, start) if algorithm.server.send_to else None
        found = reply, (sent.note, offset), length, clients.broadcast.round - sent.round
        blank, *rest = optax.tree.zeros_like(found)
        absent = (blank._replace(model=start), *rest), trees.take(state.clients, client)
        (reply, note, length, staleness), own = trees.select(usable, (found, own), absent)
        kept = reply, note, own, usable, counted, length, staleness
        held = reply.model["params"]
        if not algorithm.server.send_to:  # a server that sends each its own reads them whole
            held = waiting.held(held, start["params"], len(ids))
        return (kept, held), add(reply.model, reply.message, reply.size, staleness)

    def weighted(weights: jax.Array, position: jax.Array) -> tuple[Tree, Tree]:
        weight = weights.at[position].get(mode="fill", fill_value=0)
        ((reply, *_), _), _ = train(position)
        return (), optax.tree.scale(weight, reply.model["params"])

    table = placement.deal(examples)
    slots = placement.mine(table)
    (here, held), sums = placement.map_and_sum(train, slots)
    gathered = placement.in_order(table, here, len(ids))
    replies, (notes, offsets), states, usable, counted, lengths, staleness = gathered

    def average(weights: jax.Array) -> Tree:
        if placement.replay:
            again = functools.partial(weighted, weights)
            return placement.total(placement.map_and_sum(again, slots)[1])
        own = weights.at[slots].get(mode="fill", fill_value=0)
        return placement.total(waiting.weighted_sum(own, held, start["params"], placement))

    cohort = Cohort(
        ids=ids,
        sizes=replies.size,
        steps=replies.steps,
        models=replies.model,
        start=start,
        round=clients.broadcast.round,
        anatomy=state.anatomy,
        average=average,
        label_counts=data.label_counts[ids] if algorithm.reads_labels else None,
        losses=replies.loss,
        lengths=lengths,
        class_counts=data.class_counts,
        staleness=staleness,
        messages=replies.message,
        reports=replies.report,
        notes=notes,
        population=data.clients,
        asked=dispatch.asked,
    )
    seen = (examples * usable).astype(jnp.float32)
    return Trained(
        cohort,
        placement.total(sums),
        states,
        offsets,
        loss=(seen / seen.sum() * replies.loss).sum(),
        dropped=((examples > 0) & ~usable).sum(),
        bytes={name: traffic.total(each, examples > 0) for name, each in counted.items()},
    )
