"""A cohort that covers the estimated distributions."""

import jax
import jax.numpy as jnp

from fedfusion_jax.aggregators.estimates import NAME, distributions
from fedfusion_jax.core.types import Scalar, Setup, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.fusion.balancing import even_cohort
from fedfusion_jax.round.shuffle import shuffled
from fedfusion_jax.round.stages import Sampler, Selection
from fedfusion_jax.round.views import Population

FATIGUE = 0.1
_POOL = 512
_MEETING_ROUNDS = 10
_RECOVERY = 0.9


def balanced(fatigue: Scalar = FATIGUE, domains: bool = True) -> Sampler:
    """Chooses clients whose estimated labels and domains together are nearest to uniform.

    For the first 10 rounds, clients that have never replied come first. Clients of a rare kind are
    then chosen far more often than others; `fatigue` is the cost of each recent round that a client
    has trained. Beyond 512 clients it chooses among so many drawn at random and the recent ones.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), sampler=ff.samplers.balanced())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=5))(state, data)
    >>> print(info.clients)
    [0 1 3 4 5]
    """
    require_range("fatigue", fatigue, 0)

    def init(setup: Setup) -> Tree:
        return {name: jnp.zeros(setup.clients, jnp.float32) for name in ("load", "round")}

    def update(population: Population, state: Tree, key: jax.Array) -> tuple[Selection, Tree]:
        estimates, clients = population.remembered[NAME], len(population.sizes)
        wanted, now = population.cohort_size, population.round.astype(jnp.float32)
        if wanted == clients:
            return Selection(jnp.arange(clients)), state
        pool_key, tie_key = jax.random.split(key)
        pool = jnp.arange(min(clients, max(_POOL, 4 * wanted)))
        if len(pool) < clients:
            drawn = shuffled(jax.random.bits(pool_key, dtype=jnp.uint32), pool, clients)
            pool = jnp.sort(jnp.concatenate([drawn, estimates.recent]))
        usable = (population.sizes[pool] > 0) & (jnp.diff(pool, prepend=-1) > 0)
        if population.online is not None:
            usable &= population.online[pool]
        load = state["load"][pool] * _RECOVERY ** (now - state["round"][pool])
        stranger = (state["round"][pool] == 0) & (now <= _MEETING_ROUNDS)
        costs = fatigue * load + 1e-3 * jax.random.uniform(tie_key, pool.shape)
        costs = jnp.where(usable, costs - 1e2 * stranger, 1e9)
        rows = even_cohort(estimates.offsets(pool), costs, wanted)
        ids = jnp.where(usable[rows], pool[rows], clients)
        return Selection(ids), {
            "load": state["load"].at[ids].set(load[rows] + 1, mode="drop"),
            "round": state["round"].at[ids].set(now, mode="drop"),
        }

    return Sampler(init, update, (distributions(domains),))
