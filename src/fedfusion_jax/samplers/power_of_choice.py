"""The clients that the model serves worst."""

import jax
import jax.numpy as jnp

from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import require_count
from fedfusion_jax.round.stages import Sampler, Selection, no_state
from fedfusion_jax.round.views import Population

_DISCLOSES = "the training loss of each candidate, including those that are not chosen"


def power_of_choice(oversample: int = 2) -> Sampler:
    """Takes the candidates with the highest losses (Cho et al., arXiv 2010.01243).

    It draws `oversample` candidates for each place, in proportion to their sizes. Each is sent the
    model, and discloses its training loss. The chosen clients then count alike in the average.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> sampler = ff.samplers.power_of_choice(3)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), sampler=sampler)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=5))(state, data)
    >>> print(info.clients)
    [0 1 2 7 8]
    """
    require_count("oversample", oversample)

    def update(population: Population, state: Tree, key: jax.Array) -> tuple[Selection, Tree]:
        sizes, wanted = population.sizes * population.reachable, population.cohort_size
        lots = jnp.log(sizes) + jax.random.gumbel(key, sizes.shape)
        _, candidates = jax.lax.top_k(lots, min(oversample * wanted, len(sizes)))
        losses = jnp.where(sizes[candidates] > 0, population.losses(candidates), -jnp.inf)
        unchosen = jnp.maximum((sizes[candidates] > 0).sum() - wanted, 0)
        report = {"bytes_down": unchosen * population.model_bytes}
        return Selection(candidates[jax.lax.top_k(losses, wanted)[1]], report), state

    return Sampler(no_state, update, by_size=True, discloses=_DISCLOSES)
