"""One round: sampler, client, uplink, aggregator, server."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.objective import as_scaled_for
from fedfusion_jax.fusion import screening
from fedfusion_jax.round.aggregation import aggregate
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.asynchronous import arrivals
from fedfusion_jax.round.attack import Attackers
from fedfusion_jax.round.client import Clients
from fedfusion_jax.round.cohort import Participation, Trained, population_of, train_cohort
from fedfusion_jax.round.dispatch import Dispatch, in_time, require_clock, sample
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.secret import lacks_secret, private_keys, with_fresh_secret
from fedfusion_jax.round.state import Info, State
from fedfusion_jax.round.views import Cohort


def play_round(
    algorithm: Algorithm,
    participation: Participation,
    placement: Placement,
    state: State,
    data: FederatedData,
) -> tuple[State, Info]:
    """One round, as each device under `placement.spread` runs it."""
    if lacks_secret(algorithm, state):
        play = functools.partial(play_round, algorithm, participation, placement, data=data)
        return with_fresh_secret(play, placement, state)
    data = Attackers.of(algorithm.attack, state.key, data.clients).poisoned(data)
    data = as_scaled_for(algorithm.model, data)
    if algorithm.pools_clients:
        algorithm = algorithm._replace(attack=None, timing=None)
        data, participation = data.pooled(), Participation()
    else:
        require_clock(algorithm, state, data)
    chex.assert_tree_shape_prefix(state.clients, data.train.size.shape)
    keys = round_keys(state)
    if algorithm.aggregator.private:
        keys = keys._replace(**private_keys(algorithm, state, keys.sampler, keys.aggregator))

    clients = Clients.of(algorithm, state, data, keys.clients)
    population = population_of(clients, participation, placement, keys.online)
    if "clock" not in state.server:
        dispatch = sample(clients, population, keys.sampler)
    else:
        by_the_clock = arrivals if "slots" in state.server["clock"] else in_time
        dispatch = by_the_clock(clients, population, keys.sampler, keys.clock)
    return serve(clients, dispatch, train_cohort(clients, dispatch, placement), keys)


def serve(
    clients: Clients, dispatch: Dispatch, trained: Trained, keys: "Keys"
) -> tuple[State, Info]:
    """The server's half of a round."""
    algorithm, state, attackers = clients.algorithm, clients.state, clients.attackers
    new, report = dict(dispatch.states), dispatch.report
    if "clock" in new:
        report = {
            **report,
            "staleness": trained.cohort.staleness.mean(where=trained.cohort.present),
        }
    old, cohort, sums = state.server, trained.cohort, trained.sums
    if attackers.attack.collude:
        (cohort, new["attack"]), sums = (
            attackers.colluded(cohort, trained.offsets, old["attack"]),
            None,
        )

    noted = {
        name: memory.update(cohort, old["remembered"][name], keys.memory)
        for name, memory in algorithm.memories.items()
    }
    new["remembered"] = {name: remembered for name, (_, remembered) in noted.items()}
    cohort = dataclasses.replace(cohort, remembered=new["remembered"])
    proposal, weights, aggregator = aggregate(
        algorithm.aggregator, cohort, sums, clients.current, old["aggregator"], keys.aggregator
    )
    proposal, server = algorithm.server.update(proposal, old["server"], keys.server)

    # A round without a usable client is skipped, unless that would tell who took part.
    acts = cohort.present.any() | algorithm.aggregator.private
    moved = trees.overlay(state.variables, proposal.variables), aggregator, server
    variables, new["aggregator"], new["server"] = trees.select(
        acts, moved, (state.variables, old["aggregator"], old["server"])
    )
    states = jax.tree.map(
        lambda everyone, own: everyone.at[cohort.ids].set(own, mode="drop"),
        state.clients,
        trained.states,
    )
    weights = weights if proposal.weights is None else proposal.weights
    reports = report, trained.report, *(own for own, _ in noted.values()), proposal.report
    counted = {} if algorithm.pools_clients else trained.bytes
    info = Info(
        round=cohort.round,
        clients=cohort.ids - 1 if algorithm.pools_clients else cohort.ids,
        weights=weights,
        train_loss=trained.loss,
        dropped=trained.dropped,
        outsized=jnp.int32(-1) if algorithm.aggregator.private else _outsized(cohort),
        diverged=(~acts & (trained.dropped > 0)) | ~trees.all_finite(variables),
        report=merged(*reports, counted, attackers.report(cohort.ids, weights)),
    )
    after = state.replace(variables=variables, server=old | new, clients=states, round=cohort.round)
    return after, info


def _outsized(cohort: Cohort) -> jax.Array:
    excesses = screening.excesses(cohort.lengths, cohort.steps)
    return jnp.where(excesses.max() > screening.OUTSIZED, cohort.ids[excesses.argmax()], -1)


class Keys(NamedTuple):
    """A round's random keys. A new one goes at the end, so that the others stay as they are."""

    sampler: jax.Array
    clients: jax.Array  # each folds in its id
    aggregator: jax.Array
    online: jax.Array
    memory: jax.Array
    server: jax.Array
    clock: jax.Array


def round_keys(state: State) -> Keys:
    """The keys of the round after `state`."""
    key = jax.random.fold_in(state.key, state.round)
    further = (jax.random.fold_in(key, number) for number in range(3, len(Keys._fields)))
    return Keys(*jax.random.split(key, 3), *further)


def make_round(
    algorithm: Algorithm,
    *,
    clients_per_round: int | None = None,
    placement: Placement | None = None,
    online: float | None = None,
) -> Callable[[State, FederatedData], tuple[State, Info]]:
    """The pure function `(state, data) -> (state, info)` of one round, ready for `jax.jit`.

    Args:
      algorithm: such as `fedfusion(model, optimizer)`.
      clients_per_round: how many clients the sampler chooses; all by default.
      placement: the devices, and the clients that each runs at a time.
      online: the probability that a client can be reached in a round; by default it always can.
    """
    placement, participation = placement or Placement(), Participation(clients_per_round, online)

    def one_round(state: State, data: FederatedData) -> tuple[State, Info]:
        return play_round(algorithm, participation, placement, state, data)

    return placement.spread(one_round)
