"""Every client alike."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Tree
from fedfusion_jax.round.shuffle import shuffled
from fedfusion_jax.round.stages import Sampler, Selection, no_state
from fedfusion_jax.round.views import Population


def uniform() -> Sampler:
    """Draws the cohort without replacement, each client that is online as likely as another.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), sampler=ff.samplers.uniform())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=5))(state, data)
    >>> print(info.clients)
    [2 5 7 8 9]
    """

    def update(population: Population, state: Tree, key: jax.Array) -> tuple[Selection, Tree]:
        clients, places = len(population.sizes), jnp.arange(population.cohort_size)
        if population.cohort_size == clients:
            return Selection(places), state
        if population.online is None:  # in a time that does not grow with the clients
            seed = jax.random.bits(key, dtype=jnp.uint32)
            return Selection(shuffled(seed, places, clients)), state
        lots = jax.random.uniform(key, (clients,)) + population.online
        return Selection(jax.lax.top_k(lots, population.cohort_size)[1]), state

    return Sampler(no_state, update)
