"""FedProx."""

import jax

from fedfusion_jax.clients.hooks import ClientRule
from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.local import Step
from fedfusion_jax.round.stages import Client

MU = 0.01


def proximal(mu: Scalar = MU) -> Client:
    """Adds μ·(w − w₀) to the gradient (Li et al., arXiv 1812.06127).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=ff.clients.proximal(0.1))
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.54
    """
    require_range("mu", mu, 0)

    def gradient(grads: Tree, params: Tree, local: Step) -> Tree:
        return jax.tree.map(lambda g, w, w0: g + mu * (w - w0), grads, params, local.start)

    return ClientRule(gradient=gradient)
