"""IFCA's way to find clusters."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core.types import Setup, Tree, Variables
from fedfusion_jax.errors import InputError, require_count, require_range
from fedfusion_jax.round import traffic
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.views import Cohort
from fedfusion_jax.servers.clusters import Assigner, Assignment, Choice

CLUSTERS = 2


def _reshuffled(variables: Variables, number: jax.Array) -> Variables:
    """Random weights as another draw: each array's entries in a new order."""
    keys = optax.tree.split_key_like(jax.random.key(number), variables["params"])

    def one(key: jax.Array, leaf: jax.Array) -> jax.Array:
        return jax.random.permutation(key, leaf.ravel()).reshape(leaf.shape)

    return {**variables, "params": jax.tree.map(one, keys, variables["params"])}


def _choose(models: Variables, state: Tree, local: Local) -> Choice:
    losses = jnp.where(state["in_use"], jax.lax.map(local.test, models), jnp.inf)
    best = jnp.where(local.steps > 0, losses.argmin(), state["examples"].argmax())
    others = (state["in_use"].sum() - 1) * traffic.model_bytes(local.variables, local.anatomy)
    return Choice(best, losses.min(), {"cluster_loss": losses.min(), traffic.DOWN: others})


def _update(cohort: Cohort, state: Tree, key: jax.Array) -> tuple[Assignment, Tree]:
    (chosen, losses, _), in_use, examples = cohort.notes, state["in_use"], state["examples"]
    worst, numbers = jnp.where(cohort.present, losses, -jnp.inf).argmax(), jnp.arange(len(in_use))
    founded = jnp.where(examples.any() & ~in_use.all(), in_use.argmin(), chosen[worst])
    parents, chosen = numbers.at[founded].set(chosen[worst]), chosen.at[worst].set(founded)
    sizes = jax.ops.segment_sum(cohort.sizes, chosen, len(numbers))
    state = {"in_use": in_use | (sizes > 0), "examples": examples + sizes.astype(examples.dtype)}
    return Assignment(chosen, state["examples"].argmax(), parents), state


def lowest_loss(clusters: int = CLUSTERS, random_start: bool = False) -> Assigner:
    """For `by_cluster`: each client is sent every model, and joins the one with its lowest loss.

    From Ghosh et al., arXiv 2006.04088, who start the models at random, as `random_start` does;
    one that no client then chooses is never trained. By default one model is in use at first, and
    each round from the second founds another from the client that was served worst. The global
    model is the one that has seen the most examples.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "groups:4,1", examples_per_client=40)
    >>> server = ff.servers.by_cluster(ff.servers.lowest_loss(3))
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=server)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.client_accuracy_mean[-1]:.2f}")
    0.63
    """
    require_count("clusters", clusters)
    require_range("clusters", clusters, 1, 100_000, closed=True)

    def init(setup: Setup) -> Tree:
        if clusters > setup.clients:
            raise InputError(
                f"clusters is {clusters}, but there are {setup.clients} clients. Lower it."
            )
        in_use = (jnp.arange(clusters) == 0) | random_start
        return {"in_use": in_use, "examples": jnp.zeros(clusters)}

    discloses = "which cluster's model fits each client best, and its loss under that model"
    assigner = Assigner(clusters, init, _choose, _update, discloses=discloses)
    return assigner._replace(first_model=_reshuffled) if random_start else assigner
