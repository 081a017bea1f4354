"""Many rounds, evaluation included, in one `lax.scan`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fedfusion_jax import defaults
from fedfusion_jax.aggregators.private import mechanism_of
from fedfusion_jax.core.federation import FederatedData
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError, require_count
from fedfusion_jax.evaluation.scoring import Scores, measure
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.cohort import Participation
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.play import play_round
from fedfusion_jax.round.state import History, State
from fedfusion_jax.simulation.progress import Watcher
from fedfusion_jax.tasks import TASKS


class Plan(NamedTuple):
    """The settings of a scan that are not the algorithm's."""

    participation: Participation
    eval_every: int
    placement: Placement


def only_if(condition: jax.Array, function: Callable[[], Tree]) -> Tree:
    """`function()`, or NaNs of its shapes."""
    function = jax.jit(function)  # traced once for both uses
    blank = jax.tree.map(lambda like: jnp.full_like(like, jnp.nan), jax.eval_shape(function))
    return jax.lax.cond(condition, function, lambda: blank)


def play_and_test(
    algorithm: Algorithm, plan: Plan, data: FederatedData, last: jax.Array, state: State
) -> tuple[State, History, Scores]:
    """One round, then a test if it is due or the round is number `last`. `Scores` are by client."""
    state, info = play_round(algorithm, plan.participation, plan.placement, state, data)
    due = (state.round % plan.eval_every == 0) | (state.round == last)

    def test() -> Tree:
        return measure(algorithm, plan.placement, state, data)

    metrics, by_client = test() if plan.eval_every == 1 else only_if(due, test)
    return state, History(**vars(info), evaluated=due, metrics=metrics.scores), by_client


def simulate(
    algorithm: Algorithm,
    state: State,
    data: FederatedData,
    rounds: int,
    *,
    clients_per_round: int | None = None,
    eval_every: int = defaults.EVAL_EVERY,
    placement: Placement | None = None,
    online: float | None = None,
    progress: bool = False,
    callback: Callable[[History], object] | None = None,
) -> tuple[State, History]:
    """Run `rounds` more rounds from `state` in one scan.

    Each call compiles anew; wrap it in `jax.jit` to reuse the program, and in `jax.vmap` to run
    several seeds or learning rates at once.

    Args:
      algorithm: such as `fedfusion(model, optimizer)`.
      state: from `init`, or from an earlier call.
      data: from `federate`.
      rounds: how many to run.
      clients_per_round: how many clients the sampler chooses each round; all by default.
      eval_every: test after every so many rounds, and after the last.
      placement: the devices, and the clients that each runs at a time.
      online: the probability that a client can be reached in a round; by default it always can.
      progress: show a bar with the latest score.
      callback: is given each round's row of the history as NumPy arrays, while the scan runs.
        Under `jax.vmap` it is called for each run.
    """
    require_count("rounds", rounds)
    require_count("eval_every", eval_every)
    plan = Plan(Participation(clients_per_round, online), eval_every, placement or Placement())

    if mechanism := mechanism_of(algorithm):
        done = 0 if isinstance(state.round, jax.core.Tracer) else int(state.round)
        rate = plan.participation.cohort_size(data.clients) / data.clients
        if spent := mechanism.resolve_delta(data.clients).overspent(rate, done + rounds):
            raise InputError(
                f"{done + rounds} rounds would spend ε = {spent:.3g}, past epsilon="
                f"{mechanism.epsilon:g}. Raise epsilon or planned_rounds, or run fewer rounds."
            )
    watcher = Watcher(rounds, TASKS[data.task].main, progress, callback)

    def scan(state: State, data: FederatedData) -> tuple[State, History]:
        last = state.round + rounds

        def step(state: State, done: jax.Array) -> tuple[State, History]:
            state, entry, _ = play_and_test(algorithm, plan, data, last, state)
            watcher.tell(plan.placement, done, entry)
            return state, entry

        return jax.lax.scan(step, state, jnp.arange(1, rounds + 1))

    return watcher.wait(jax.jit(plan.placement.spread(scan))(state, data))
