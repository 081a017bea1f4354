"""Rules that resist a few bad clients. All count clients alike, whatever their sizes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedfusion_jax.aggregators.base import stateless
from fedfusion_jax.core.types import Scalar
from fedfusion_jax.errors import InputError, refuse_idle, require_count, require_range
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort

TRIM, BYZANTINE, SELECTED = 0.1, 1, 1


def _central_mean(cut: Callable[[jax.Array], jax.Array]) -> Aggregator:
    """In each coordinate, the mean of what is left after `cut(clients)` values at either end."""

    def rule(cohort: Cohort) -> Aggregate:
        if len(cohort.ids) < 3:
            refuse_idle(
                f"The middle of {len(cohort.ids)} models is their mean, so the median and the "
                f"trimmed mean need at least 3 clients, or buckets, a round."
            )
        count = cohort.present.sum()
        lowest = jnp.clip(cut(count), 0, jnp.maximum(count - 1, 0) // 2)
        rank = jnp.arange(len(cohort.sizes))
        kept = (rank >= lowest) & (rank < count - lowest)

        def reduce(stacked: jax.Array) -> jax.Array:
            columns = jnp.where(cohort.present[None], stacked.reshape(len(stacked), -1).T, jnp.inf)
            centre = jnp.sort(columns, axis=1, stable=False).mean(1, where=kept[None])
            return centre.reshape(stacked.shape[1:])

        return Aggregate(cohort.present / jnp.maximum(count, 1), reduce=reduce)

    return stateless(rule)._replace(robust=True)


def median() -> Aggregator:
    """The coordinate-wise median (Yin et al., arXiv 1803.01498). It reports equal weights.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> aggregator = ff.aggregators.median()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.85
    """
    return _central_mean(lambda count: count)


def trimmed_mean(trim: Scalar = TRIM) -> Aggregator:
    """The coordinate-wise mean without the lowest and highest `trim` of the clients.

    From Yin et al., arXiv 1803.01498. Unless `trim` is 0, at least one client goes at either end.
    It reports equal weights.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> aggregator = ff.aggregators.trimmed_mean(0.2)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.80
    """
    require_range("trim", trim, 0, 0.5)
    # The margin keeps a product such as 0.35 · 20 from rounding down to 6.
    return _central_mean(lambda count: jnp.maximum(trim * count + 1e-4, trim > 0).astype(int))


def inner_products(cohort: Cohort) -> jax.Array:
    """`(cohort, cohort)`, between the updates of the clients' parameters."""

    def products(stacked: jax.Array, start: jax.Array) -> jax.Array:
        updates = (stacked - start[None]).reshape(len(stacked), -1)
        return jnp.matmul(updates, updates.T, precision="highest")

    parts = jax.tree.map(products, cohort.models["params"], cohort.start["params"])
    return jnp.stack(jax.tree.leaves(parts)).sum(0)


def krum(byzantine: int = BYZANTINE, selected: int = SELECTED) -> Aggregator:
    """Average the `selected` clients that lie nearest to their n − `byzantine` − 2 neighbours.

    From Blanchard et al., arXiv 1703.02757. Its guarantee needs n > 2 · `byzantine` + 2; a cohort
    that lost clients still counts one neighbour.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=8)
    >>> aggregator = ff.aggregators.krum(2)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(info.weights.round(2))
    [0. 0. 0. 0. 0. 1. 0. 0.]
    """
    require_count("byzantine", byzantine, 0)
    require_count("selected", selected)

    def rule(cohort: Cohort) -> Aggregate:
        if max(byzantine, selected) > len(cohort.ids):
            raise InputError(
                f"krum's byzantine is {byzantine} and selected is {selected}, but a round has only "
                f"{len(cohort.ids)} clients. Lower them; its guarantee needs more than "
                f"2 × byzantine + 2 clients."
            )

        gram = inner_products(cohort)
        lengths, rank = jnp.diag(gram), jnp.arange(len(gram))
        distances = lengths[:, None] + lengths[None] - 2 * gram
        others = cohort.present[None] & (rank[:, None] != rank[None]) & ~jnp.isnan(distances)
        nearest = jnp.sort(jnp.where(others, distances, jnp.inf), axis=1)
        neighbours = jnp.maximum(cohort.present.sum() - byzantine - 2, 1)
        scores = nearest.sum(1, where=rank[None] < neighbours)
        chosen = (jnp.argsort(jnp.lexsort((scores, ~cohort.present))) < selected) & cohort.present
        return Aggregate(chosen / jnp.maximum(chosen.sum(), 1))

    return stateless(rule)._replace(robust=True)
