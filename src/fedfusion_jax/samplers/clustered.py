"""A cohort that is spread over clusters of similar updates."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core.types import Report, Tree
from fedfusion_jax.fusion.sketch import sketch
from fedfusion_jax.round.stages import Memory, Sampler, Selection, no_state
from fedfusion_jax.round.views import Cohort, Population

_WIDTH = 256
_PASSES = 10


def _note(cohort: Cohort, directions: jax.Array, key: jax.Array) -> tuple[Report, jax.Array]:
    moves = jax.tree.map(
        lambda w, w0: w - w0[None], cohort.models["params"], cohort.start["params"]
    )
    new = jax.vmap(optax.projections.projection_l2_sphere)(sketch(jax.tree.leaves(moves), _WIDTH))
    new = jnp.where(cohort.present[:, None], jnp.nan_to_num(new), directions[cohort.ids])
    return {}, directions.at[cohort.ids].set(new.astype(directions.dtype), mode="drop")


def _clusters(points: jax.Array, centres: jax.Array) -> jax.Array:
    """Each point's cluster, by k-means from `centres`."""

    def nearest(centres: jax.Array) -> jax.Array:
        return (jnp.square(centres).sum(1)[None] - 2 * points @ centres.T).argmin(1)

    def improve(_: jax.Array, centres: jax.Array) -> jax.Array:
        members = jax.nn.one_hot(nearest(centres), len(centres), axis=0, dtype=points.dtype)
        held = members.sum(1, keepdims=True)
        return jnp.where(held > 0, members @ points / held, centres)

    return nearest(jax.lax.fori_loop(0, _PASSES, improve, centres))


def clustered() -> Sampler:
    """Spreads the cohort over clusters of like updates (after Fraboni et al., arXiv 2105.05883).

    Clients are lined up by cluster, and taken at even steps from a random start. Each stays as
    likely as any other, so only the variance falls. The clusters come from k-means on the direction
    of each client's last update.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), sampler=ff.samplers.clustered())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm, clients_per_round=5))(state, data)
    >>> print(info.clients)
    [0 2 4 6 8]
    """

    def update(population: Population, state: Tree, key: jax.Array) -> tuple[Selection, Tree]:
        directions, wanted = population.remembered["directions"], population.cohort_size
        order_key, start_key = jax.random.split(key)
        order = jax.random.permutation(order_key, len(directions))
        cluster = _clusters(directions, directions[order[:wanted]])
        line = order[jnp.argsort(jnp.where(population.reachable, cluster, wanted)[order])]
        length = jnp.maximum(population.reachable.sum(), wanted)
        places = (jnp.arange(wanted) + jax.random.uniform(start_key)) * (length / wanted)
        return Selection(line[places.astype(int)]), state

    memory = Memory("directions", lambda setup: jnp.zeros((setup.clients, _WIDTH)), _note)
    return Sampler(no_state, update, (memory,))
