"""Asynchronous rounds: clients come and go in a fixed number of slots, and a buffer fills.

The arrivals depend on times alone, so a round first plays them out, and then trains the clients
that arrived side by side, each from the model that it had been sent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.round import traffic
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.dispatch import Dispatch, Work, sample, work_of
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.views import Broadcast, Population

_STORED = ("variables", "round", "frozen", "extras")


class Slots(NamedTuple):
    """Clients at work. Arrays have a leading axis over them."""

    ids: jax.Array  # the number of clients for a slot that is free
    due: jax.Array  # seconds from the start of the round; infinite for a slot that is free
    row: jax.Array  # where the broadcast that it began from is stored
    work: Work


def _stored(broadcast: Broadcast) -> Tree:
    arrays = {name: getattr(broadcast, name) for name in _STORED}
    return arrays | {"extras": dict(broadcast.extras)}


def _free(count: int, nobody: int) -> Slots:
    numbers, counts = jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32)
    work = Work(numbers, counts, numbers, jnp.zeros(count, bool))
    return Slots(counts + nobody, numbers + jnp.inf, counts, work)


def first_clock(clients: Clients, concurrency: int) -> Tree:
    """Free slots, and room for one more broadcast than they can need at once."""
    if concurrency > clients.data.clients:
        raise InputError(
            f"concurrency is {concurrency}, but there are only {clients.data.clients} clients. "
            f"Lower it."
        )
    if clients.algorithm.server.send_to:
        raise InputError(
            "This server sends each client a model of its own, and an asynchronous run keeps only "
            "the models that were sent to all. Leave out the concurrency."
        )
    rows = jax.tree.map(
        lambda x: jnp.zeros((concurrency + 1, *jnp.shape(x)), jnp.result_type(x)),
        _stored(clients.broadcast),
    )
    return {"slots": _free(concurrency, clients.data.clients), "sent": rows}


class _Events(NamedTuple):
    now: jax.Array
    slots: Slots
    begun: jax.Array  # how many of the queue
    buffer: Slots
    arrived: jax.Array
    wasted: jax.Array  # (2,): the seconds, and the bytes down, of clients that dropped out


def _put(slots: Slots, place: jax.Array, one: Slots) -> Slots:
    return jax.tree.map(lambda x, y: x.at[place].set(y.astype(x.dtype), mode="drop"), slots, one)


def _play(slots: Slots, queue: Slots, size: int, nobody: int) -> _Events:
    """The events until `size` replies have arrived, or nobody is left to send one.

    A free slot goes at once to the next of the `queue`, but only after all that is due at that
    moment. So clients that finish together are all replaced after the step that they complete.
    """
    empty = trees.take(_free(1, nobody), 0)

    def can_begin(events: _Events) -> jax.Array:
        waiting = queue.ids.at[events.begun].get(mode="fill", fill_value=nobody) < nobody
        return waiting & (events.slots.ids == nobody).any() & (events.slots.due > events.now).all()

    def begin(events: _Events) -> _Events:
        one = trees.take(queue, events.begun)
        one, place = one._replace(due=events.now + one.due), events.slots.ids.argmax()
        return events._replace(slots=_put(events.slots, place, one), begun=events.begun + 1)

    def finish(events: _Events) -> _Events:
        now = events.slots.due.min()
        place = jnp.where(events.slots.due == now, events.slots.ids, nobody).argmin()
        one = trees.take(events.slots, place)
        return events._replace(
            now=now,
            slots=_put(events.slots, place, empty),
            buffer=_put(events.buffer, jnp.where(one.work.lost, size, events.arrived), one),
            arrived=events.arrived + ~one.work.lost,
            wasted=events.wasted
            + one.work.lost * jnp.array([one.work.seconds, one.work.bytes_down]),
        )

    zero = jnp.zeros((), jnp.int32)
    return jax.lax.while_loop(
        lambda e: (e.arrived < size) & (can_begin(e) | (e.slots.ids < nobody).any()),
        lambda e: trees.select(can_begin(e), begin(e), finish(e)),
        _Events(jnp.float32(0), slots, zero, _free(size, nobody), zero, jnp.zeros(2, jnp.float32)),
    )


def arrivals(clients: Clients, population: Population, key: jax.Array, luck: jax.Array) -> Dispatch:
    """The next cohort's worth of replies.

    The sampler chooses who takes the slots that fall free, among the clients that are idle when
    the round begins. If more are needed, as at first and after dropouts, they are drawn uniformly.
    """
    clock, size, nobody = (
        clients.state.server["clock"],
        population.cohort_size,
        clients.data.clients,
    )
    slots, concurrency = clock["slots"], len(clock["slots"].ids)
    if size < concurrency > nobody - size + 1:
        warn(
            f"A client replies at most once between two steps, so {concurrency} of {nobody} cannot "
            f"always be at work. Lower the concurrency to {nobody - size + 1}, or add clients."
        )
    idle = (population.reachable & (population.sizes > 0)).at[slots.ids].set(False, mode="drop")
    # With no more slots than a cohort has places, the sampler is asked as in a synchronous round.
    chosen = sample(
        clients, population._replace(online=idle) if concurrency > size else population, key
    )
    order_key, luck = jax.random.split(luck)
    lots = jax.random.uniform(order_key, idle.shape).at[chosen.ids].add(1, mode="drop")
    lots, ids = jax.lax.top_k(jnp.where(idle, lots, -1), min(concurrency + 2 * size, nobody))
    ids = jnp.where(lots >= 0, ids, nobody)

    needed = jnp.where(slots.ids < nobody, slots.row, concurrency + 1)
    row = jnp.zeros(concurrency + 1, bool).at[needed].set(True, mode="drop").argmin()
    rows = jax.tree.map(lambda x, y: x.at[row].set(y), clock["sent"], _stored(clients.broadcast))
    work = work_of(clients, ids, luck)
    events = _play(slots, Slots(ids, work.seconds, jnp.full_like(ids, row), work), size, nobody)

    buffer = trees.take(events.buffer, jnp.argsort(events.buffer.ids))
    buffer = buffer._replace(row=jnp.where(buffer.ids < nobody, buffer.row, row))
    seconds, slots = clock["seconds"] + events.now, events.slots
    clock = {"seconds": seconds, "slots": slots._replace(due=slots.due - events.now), "sent": rows}
    report = {"seconds": seconds, "wasted": events.wasted[0], traffic.DOWN: events.wasted[1]}
    return Dispatch(
        buffer.ids,
        size,
        chosen.states | {"clock": clock},
        merged(chosen.report, report),
        lambda place: clients.broadcast._replace(**trees.take(rows, buffer.row[place])),
        buffer.work.steps if clients.algorithm.client.paced else None,
    )
