"""Each client by its own coin."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy

from fedfusion_jax.core.types import Tree
from fedfusion_jax.round.stages import Sampler, Selection, no_state
from fedfusion_jax.round.views import Population

OVERFLOW = 1e-15
"""A bound on the chance that a round draws more clients than it has places."""


def places(clients: int, expected: int) -> int:
    """The fewest places that all fill up with a chance below `OVERFLOW`, or one for each client."""
    more_than = scipy.special.bdtrc(np.arange(clients), clients, expected / clients)
    return min(int((more_than > OVERFLOW).sum()) + 1, clients)


def _draw(population: Population, state: Tree, key: jax.Array) -> tuple[Selection, Tree]:
    clients, expected = len(population.sizes), population.cohort_size
    if expected == clients:
        return Selection(jnp.arange(clients)), state
    # A comparison of floats would round the rate up, and so above the one that is accounted for.
    drawn = jax.random.bits(key, (clients,), jnp.uint32) < np.uint32(2**32 * expected // clients)
    return Selection(jnp.flatnonzero(drawn, size=places(clients, expected), fill_value=-1)), state


def poisson() -> Sampler:
    """Draws each client independently, so that a cohort has the asked size on average.

    A round has spare places, and may be empty. A client that is drawn but offline is not replaced.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), sampler=ff.samplers.poisson())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=5))(state, data)
    >>> print(info.clients[info.weights > 0])
    [1 2 3 4 5 7 8]
    """
    return Sampler(no_state, _draw)
