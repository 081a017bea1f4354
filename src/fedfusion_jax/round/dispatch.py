"""Who trains in a round, from which model, and which of them reply in time."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.profiles import Profiles
from fedfusion_jax.core.types import Report, Tree
from fedfusion_jax.errors import InputError, refuse_idle
from fedfusion_jax.round import traffic
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.batches import Shard
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Timing
from fedfusion_jax.round.state import State
from fedfusion_jax.round.views import Broadcast, Population


class Dispatch(NamedTuple):
    """The clients whose replies a round uses."""

    ids: jax.Array  # ascending, and then the empty places
    asked: int
    states: dict[str, Tree]  # the sampler's, and the clock's if there is one
    report: Report
    sent: Callable[[jax.Array], Broadcast] | None = None
    """`place -> what that client was sent`, if not what this round sends."""
    most_steps: jax.Array | None = None  # for each place, if clients stop early


def require_clock(algorithm: Algorithm, state: State, data: FederatedData) -> None:
    """Refuse a state whose clock is not the one that this algorithm and data need."""
    clock, timing = state.server.get("clock", {}), algorithm.timing
    slots = len(clock["slots"].ids) if "slots" in clock else None
    if (bool(clock), slots) != (bool(timing or data.profiles), timing and timing.concurrency):
        raise InputError("The state was made with other profiles or timing. Call init with these.")


def admitted(ids: jax.Array, population: Population) -> jax.Array:
    """The chosen ids that can train, ascending, and then the empty places."""
    ids, nobody = jnp.asarray(ids), len(population.sizes)
    if ids.ndim != 1 or not ids.size or not jnp.issubdtype(ids.dtype, jnp.integer):
        raise InputError(f"A sampler must select a row of integer ids, not {jax.typeof(ids)}.")
    ids = jnp.sort(ids)
    usable = (ids >= 0) & (ids < nobody) & (jnp.diff(ids, prepend=-1) != 0)
    if population.online is not None:
        usable &= population.online[ids]
    return jnp.sort(jnp.where(usable, ids, nobody))


def sample(clients: Clients, population: Population, key: jax.Array) -> Dispatch:
    """The sampler's cohort, in a round without a clock."""
    before = clients.state.server["sampler"]
    chosen, state = clients.algorithm.sampler.update(population, before, key)
    ids = admitted(chosen.ids, population)
    return Dispatch(ids, population.cohort_size, {"sampler": state}, chosen.report)


class Work(NamedTuple):
    """What some clients' turns will be like. Arrays have a leading axis over those clients."""

    seconds: jax.Array  # to receive, train and reply; 0 for one without examples
    steps: jax.Array
    bytes_down: jax.Array
    lost: jax.Array  # whether it drops out, which the server notices when its reply is due


def work_of(clients: Clients, ids: jax.Array, key: jax.Array) -> Work:
    """The work of `ids`, were they to begin now. A client that is `paced` may stop early."""
    data, recipe, timing = clients.data, clients.algorithm.recipe, clients.algorithm.timing
    profile = trees.take(data.profiles or Profiles.of(jnp.ones(data.clients)), ids)

    def counts(client: jax.Array) -> Tree:
        # Only the counts are read, so the training itself is left out of the program.
        reply, _ = clients.answer(client, *clients.receive(client))
        return reply.steps, reply.report[traffic.UP], reply.report[traffic.DOWN]

    (steps, up, down), sizes = jax.lax.map(counts, ids), Shard.of(data.train, ids).size
    link = down / profile.down + up / profile.up

    def seconds(steps: jax.Array) -> jax.Array:
        training = recipe.examples(sizes, steps) * profile.seconds_per_example
        return jnp.where(sizes > 0, link + training, 0).astype(jnp.float32)

    if timing and clients.algorithm.client.paced:
        usual = jnp.nanquantile(jnp.where(sizes > 0, seconds(steps), jnp.nan), 0.5, method="lower")
        waiting = timing.concurrency is None and timing.over_select == 1
        budget = jnp.fmin(jnp.inf if waiting else usual, _deadline(timing)) * (1 - 1e-5)
        fitting = recipe.steps_within(sizes, (budget - link) / profile.seconds_per_example)
        steps = jnp.where(seconds(steps) > budget / (1 - 1e-5), jnp.clip(fitting, 1, steps), steps)
    lots = jax.vmap(lambda client: jax.random.uniform(jax.random.fold_in(key, client)))(ids)
    return Work(seconds(steps), steps, down, lots < profile.dropout)


def _deadline(timing: Timing) -> jax.Array:
    return jnp.float32(jnp.inf if timing.deadline is None else timing.deadline)


def in_time(clients: Clients, population: Population, key: jax.Array, luck: jax.Array) -> Dispatch:
    """A synchronous round, which ends at its deadline, or once a cohort or everyone is heard of."""
    timing, asked = clients.algorithm.timing or Timing(), population.cohort_size
    invited = min(math.ceil(asked * timing.over_select - 1e-9), len(population.sizes))
    if timing.over_select > 1 and invited == asked:
        refuse_idle("over_select needs clients to spare. Give a smaller --clients-per-round.")
    chosen = sample(clients, population._replace(cohort_size=invited), key)
    work, places = work_of(clients, chosen.ids, luck), asked if invited > asked else len(chosen.ids)

    arriving = (work.seconds > 0) & ~work.lost & (work.seconds <= _deadline(timing))
    rank = jnp.argsort(jnp.argsort(jnp.where(arriving, work.seconds, jnp.inf)))
    used = arriving & (rank < places)
    full = used.sum() == places
    length = jnp.minimum(work.seconds.max(where=used | ~full, initial=0), _deadline(timing))
    clock = {"seconds": clients.state.server["clock"]["seconds"] + length}
    report = clock | {
        "wasted": jnp.minimum(work.seconds, length).sum(where=~used),
        traffic.DOWN: work.bytes_down.sum(where=~used & (work.seconds > 0)),
    }
    ids = jnp.where(used, chosen.ids, len(population.sizes))
    order = jnp.argsort(ids)[:places]
    paced = work.steps[order] if clients.algorithm.client.paced else None
    states, report = chosen.states | {"clock": clock}, merged(chosen.report, report)
    return Dispatch(ids[order], asked, states, report, most_steps=paced)
