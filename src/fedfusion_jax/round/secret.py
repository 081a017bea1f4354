"""Where a private round's cohort and noise come from: a secret, and not the run's seed.

A state from `init` holds none, and each round then asks the operating system for its own. So no two
runs share one, whatever state they start from. A caller that must be able to play a round again, as
a run folder must after a crash, sets `State.secret` and keeps it safe.
"""

import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from fedfusion_jax.core.chacha import WORDS, wide_key
from fedfusion_jax.errors import warn
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.placement import Placement
from fedfusion_jax.round.state import Info, State

OVER_BUDGET = "over_budget"
"""The entry of a report that marks a round which was left out, as it would have passed epsilon."""


def _noise_seed(algorithm: Algorithm) -> int | None:
    return getattr(algorithm.aggregator.update, "noise_seed", None)


def claims_privacy(algorithm: Algorithm) -> bool:
    """Whether the algorithm is private, and no simulation that anyone can repeat."""
    return algorithm.aggregator.private and _noise_seed(algorithm) is None


def lacks_secret(algorithm: Algorithm, state: State) -> bool:
    """Whether the round needs a secret that `state` does not hold."""
    return claims_privacy(algorithm) and state.secret is None


def private_keys(
    algorithm: Algorithm, state: State, sampler: jax.Array, aggregator: jax.Array
) -> dict[str, jax.Array]:
    """The keys, by name, that a private round uses in place of those that come from the seed.

    The clients' are among them. From the seed, a client's batches would depend on its number, and
    so on who else has joined.
    """
    if (seed := _noise_seed(algorithm)) is not None:  # 0 leaves the seed's own
        words = (jax.random.key_data(key) ^ np.uint32(seed) for key in (sampler, aggregator))
        return dict(
            zip(("sampler", "aggregator"), map(jax.random.wrap_key_data, words), strict=True)
        )
    assert state.secret is not None
    drawing, noising, own = jax.random.split(
        jax.random.fold_in(wide_key(state.secret), state.round), 3
    )
    clients = jax.random.wrap_key_data(
        jax.random.bits(own, jax.random.key_data(sampler).shape, "uint32")
    )
    return {"sampler": drawing, "aggregator": noising, "clients": clients}


def _from_system(_: jax.Array) -> np.ndarray:
    return np.frombuffer(os.urandom(4 * WORDS), np.uint32)


def _warn_if(over_budget: jax.Array) -> None:
    if over_budget:
        warn("epsilon is spent, so further rounds learn nothing. Raise it, or planned_rounds.")


def with_fresh_secret(
    play: Callable[[State], tuple[State, Info]], placement: Placement, state: State
) -> tuple[State, Info]:
    """`play(state)` under a secret that is drawn when the program runs, and then forgotten."""

    def once(state: State, _: None) -> tuple[State, Info]:
        model = sum((x.ravel()[:1] != 0).sum() for x in jax.tree.leaves(state.variables))
        own = io_callback(_from_system, jax.ShapeDtypeStruct((WORDS,), jnp.uint32), model)
        after, info = play(state.replace(secret=placement.join(own[None])[0]))
        return after.replace(secret=None), info

    # `vmap` repeats a callback only if its argument is batched. A scan's first model is batched
    # whenever its next one is, so each point of a sweep draws its own, even from a shared state.
    after, infos = jax.lax.scan(once, state, length=1)
    info = jax.tree.map(lambda x: x[0], infos)
    if OVER_BUDGET in info.report:
        jax.debug.callback(_warn_if, info.report[OVER_BUDGET])
    return after, info
