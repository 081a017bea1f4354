"""Simulated attacks by some of the clients, as in `fedavg(..., attack=attacks.sign_flip(5))`.

The seed picks the attackers, alike for every algorithm. Except under `mimic`, they leave their
BatchNorm statistics as training left them.
"""

import jax
import jax.numpy as jnp
import optax
from jax.scipy.special import ndtri

from fedfusion_jax.aggregators.robust import inner_products
from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Report, Scalar, Tree, Variables
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.attack import Attack
from fedfusion_jax.round.stages import Memory
from fedfusion_jax.round.views import Cohort

__all__ = ["Attack", "alie", "ipm", "label_flip", "mimic", "noise", "random_labels", "sign_flip"]


def label_flip(attackers: int) -> Attack:
    """Attackers train on mirrored labels: the last class for the first, and so on.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.label_flip(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.61
    """
    return Attack(attackers, relabel=lambda labels, classes, key: classes - 1 - labels)


def random_labels(attackers: int) -> Attack:
    """Attackers train on labels that were drawn once, uniformly and whatever the example.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> attack = ff.attacks.random_labels(2)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=attack)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.68
    """

    def relabel(labels: jax.Array, classes: int, key: jax.Array) -> jax.Array:
        return jax.random.randint(key, labels.shape, 0, classes, labels.dtype)

    return Attack(attackers, relabel=relabel)


def sign_flip(attackers: int, scale: Scalar = 1.0) -> Attack:
    """Attackers send their honest update times −`scale`.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.sign_flip(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.36
    """
    require_range("scale", scale, 0)
    return Attack(attackers, forge=lambda update, key: optax.tree.scale(-scale, update))


def noise(attackers: int, scale: Scalar = 1.0) -> Attack:
    """Attackers send Gaussian noise, with the standard deviation `scale` in each parameter.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.noise(2, 0.1))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.50
    """
    require_range("scale", scale, 0)

    def forge(update: Tree, key: jax.Array) -> Tree:
        return optax.tree.scale(scale, optax.tree.random_like(key, update))

    return Attack(attackers, forge=forge)


def _mean(cohort: Cohort, stacked: Tree) -> Tree:
    return trees.weighted_sum(cohort.present / cohort.present.sum(), stacked)


def alie(attackers: int, scale: Scalar | None = None) -> Attack:
    """Attackers send the honest mean, plus `scale` standard deviations in each parameter.

    This is "a little is enough", from Baruch, Baruch and Goldberg, arXiv 1902.06156. By default
    `scale` is their z: the most that still puts a majority of the clients on the attackers' side.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.alie(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.78
    """
    require_range("scale", 0 if scale is None else scale, 0)

    def collude(honest: Cohort, key: jax.Array) -> Variables:
        others, count = honest.population - attackers, honest.present.sum()
        supporters = max(honest.population // 2 + 1 - attackers, 1)
        z = ndtri(max(1 - supporters / others, 0.5 / others)) if scale is None else scale

        def shifted(stacked: jax.Array) -> jax.Array:
            mean = _mean(honest, stacked)
            variance = _mean(honest, jnp.square(stacked - mean[None]))
            return mean + z * jnp.sqrt(variance * count / jnp.maximum(count - 1, 1))

        return {"params": jax.tree.map(shifted, honest.models["params"])}

    return Attack(attackers, collude=collude)


def ipm(attackers: int, scale: Scalar = 0.1) -> Attack:
    """Attackers send the mean honest update times −`scale`.

    This is inner-product manipulation, from Xie, Koyejo and Gupta, arXiv 1903.03936. The default
    is that of Karimireddy, He and Jaggi's code.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.ipm(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.68
    """
    require_range("scale", scale, 0)

    def collude(honest: Cohort, key: jax.Array) -> Variables:
        start = honest.start["params"]
        update = optax.tree.sub(_mean(honest, honest.models["params"]), start)
        return {"params": optax.tree.add_scale(start, -scale, update)}

    return Attack(attackers, collude=collude)


def _most_extreme(honest: Cohort) -> jax.Array:
    """The place of the client that lies furthest along the updates' direction of most variance."""
    centring = jnp.diag(honest.present) - jnp.outer(
        honest.present, honest.present / honest.present.sum()
    )
    gram = centring @ inner_products(honest) @ centring
    return jnp.where(honest.present, jnp.abs(jnp.linalg.eigh(gram)[1][:, -1]), -1).argmax()


def mimic(attackers: int) -> Attack:
    """Attackers return one honest client's model (Karimireddy et al., arXiv 2006.09365).

    In the first round they pick the client that lies furthest along the direction in which the
    honest updates vary most. In a round without that client, they pick another in the same way.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=6)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), attack=ff.attacks.mimic(2))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.attackers_weight[-1]:.2f} {history.test_accuracy[-1]:.2f}")
    0.33 0.81
    """

    def pick(honest: Cohort, target: jax.Array, key: jax.Array) -> tuple[Report, jax.Array]:
        wanted = (target < 0) & honest.present.any()
        found = jax.lax.cond(wanted, lambda: honest.ids[_most_extreme(honest)], lambda: target)
        return {}, found

    def collude(honest: Cohort, key: jax.Array) -> Variables:
        here = honest.present & (honest.ids == honest.remembered["target"])
        place = jax.lax.cond(here.any(), here.argmax, lambda: _most_extreme(honest))
        return trees.take(honest.models, place)

    memory = Memory("target", lambda setup: jnp.full((), -1, int), pick)
    return Attack(attackers, collude=collude, memory=memory)
