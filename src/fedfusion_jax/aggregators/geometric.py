"""Robust rules that treat an update as one vector. Both count clients alike."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.aggregators.base import stateless
from fedfusion_jax.aggregators.robust import inner_products
from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Scalar, Setup, Tree
from fedfusion_jax.errors import require_count, require_range
from fedfusion_jax.round.stages import Aggregate, Aggregator
from fedfusion_jax.round.views import Cohort

_NEAREST = 1e-8  # Weiszfeld's weights are smoothed by taking no distance as less than this


def geometric_median(iterations: int = 32) -> Aggregator:
    """The point with the least total distance to the updates (Pillutla et al., arXiv 1912.13445).

    It takes `iterations` of Weiszfeld's steps from the model that was sent. The point is a weighted
    mean of the clients, and those are the weights that it reports.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> aggregator = ff.aggregators.geometric_median()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.84
    """
    require_count("iterations", iterations)

    def rule(cohort: Cohort) -> Aggregate:
        gram = inner_products(cohort)
        usable = cohort.present & jnp.isfinite(jnp.diag(gram))
        gram = jnp.where(usable[:, None] & usable[None], gram, 0)

        def step(_: jax.Array, weights: jax.Array) -> jax.Array:
            towards = (gram * weights[None]).sum(1)
            squares = jnp.diag(gram) - 2 * towards + (weights * towards).sum()
            nearness = usable * jax.lax.rsqrt(jnp.maximum(squares, _NEAREST**2))
            return nearness / nearness.sum()

        return Aggregate(jax.lax.fori_loop(0, iterations, step, jnp.zeros(len(gram), gram.dtype)))

    return stateless(rule)._replace(robust=True)


def centered_clip(radius: Scalar | None = 10.0, iterations: int = 3) -> Aggregator:
    """The mean update, each first drawn to within `radius` of the last aggregate.

    From Karimireddy, He and Jaggi, arXiv 2012.10333, with the τ and the `iterations` of their code
    for arXiv 2006.09365. They clip gradients, and this clips updates, so scale `radius` by how far
    a client's steps go. `None` is each iteration's median distance, which needs no tuning. The
    weights that it reports are in proportion to how much of each client's difference was kept.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> aggregator = ff.aggregators.centered_clip(1.0)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), aggregator=aggregator)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.84
    """
    require_count("iterations", iterations)
    if radius is not None:
        require_range("radius", radius, 1e-12)

    def init(setup: Setup) -> Tree:
        return optax.tree.zeros_like(setup.variables["params"])

    def update(cohort: Cohort, last: Tree, key: jax.Array) -> tuple[Aggregate, Tree]:
        def step(moved: Tree, _: None) -> tuple[Tree, jax.Array]:
            centre = optax.tree.add(cohort.start["params"], moved)
            offsets = jax.vmap(optax.tree.sub, (0, None))(cohort.models["params"], centre)
            distances = jnp.where(cohort.present, jax.vmap(optax.tree.norm)(offsets), jnp.nan)
            limit = jnp.nanquantile(distances, 0.5, method="lower") if radius is None else radius
            kept = jnp.where(distances > limit, limit / distances, cohort.present)
            mean = trees.weighted_sum(kept / cohort.present.sum(), offsets)
            return optax.tree.add(moved, mean), kept

        moved, kept = jax.lax.scan(step, last, length=iterations)
        return Aggregate(kept[-1], update={"params": moved}), moved

    return Aggregator(init, update, robust=True)
