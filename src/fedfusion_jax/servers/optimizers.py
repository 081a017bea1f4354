"""Server optimisers. Each takes the global model minus the aggregate as its gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.round.stages import Proposal, Server

MOMENTUM, MOMENTUM_RATE, ADAPTIVE_RATE = 0.9, 1.0, 0.01
_BETA_1, _BETA_2, _TAU = 0.9, 0.99, 1e-3  # Reddi et al.'s


class ModelOptimizer(optax.GradientTransformation):
    """An optimiser whose `init` takes the whole `Setup`, so that it can tell the layers apart."""


def optimised(optimizer: optax.GradientTransformation, first_round: int = 1) -> Server:
    """Moves the parameters by an optax optimiser, from `first_round` on."""

    def update(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
        cohort, target = proposal.cohort, proposal.variables
        start = cohort.start["params"]
        updates, stepped = optimizer.update(optax.tree.sub(start, target["params"]), state, start)
        moved = {**target, "params": optax.apply_updates(start, updates)}
        # Clients did not begin their own layers from the global ones, so those have no gradient.
        moved = trees.with_leaves(moved, {p: trees.at(target, p) for p in cohort.anatomy.local})
        moved, state = trees.select(cohort.round >= first_round, (moved, stepped), (target, state))
        return proposal._replace(variables=moved), state

    if isinstance(optimizer, ModelOptimizer):
        return Server(optimizer.init, update)
    return Server(lambda setup: optimizer.init(setup.variables["params"]), update)


def momentum(
    server_momentum: Scalar = MOMENTUM, server_lr: Scalar = MOMENTUM_RATE
) -> optax.GradientTransformation:
    """Heavy-ball momentum on the server (Hsu et al., arXiv 1909.06335).

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=ff.servers.momentum())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.56
    """
    require_range("server_momentum", server_momentum, 0, 1)
    require_range("server_lr", server_lr, 0)
    return optax.sgd(server_lr, server_momentum)


def _adaptive(
    corrected: Callable[..., optax.GradientTransformation],
    direction: Callable[[jax.Array, jax.Array], jax.Array],
    server_lr: Scalar,
    bias_correction: bool,
) -> optax.GradientTransformation:
    """optax's rule, or Algorithm 2 with v ← v + (1 − β₂) · `direction(Δ², v)`, from v = τ²."""
    require_range("server_lr", server_lr, 0)
    if not isinstance(bias_correction, bool):
        raise InputError(f"bias_correction must be true or false, not {bias_correction!r}.")
    if bias_correction:
        return corrected(server_lr, b1=_BETA_1, b2=_BETA_2, eps=_TAU)

    def init(params: Tree) -> Tree:
        return optax.tree.zeros_like(params), optax.tree.full_like(params, _TAU**2)

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        first = optax.tree.update_moment(grads, state[0], _BETA_1, 1)
        second = jax.tree.map(lambda g, v: v + (1 - _BETA_2) * direction(g * g, v), grads, state[1])
        steps = jax.tree.map(lambda m, v: -server_lr * m / (jnp.sqrt(v) + _TAU), first, second)
        return steps, (first, second)

    return optax.GradientTransformation(init, update)


def adam(
    server_lr: Scalar = ADAPTIVE_RATE, bias_correction: bool = True
) -> optax.GradientTransformation:
    """Adam on the server; without the bias correction, as in Reddi et al., arXiv 2003.00295.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=ff.servers.adam())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.42
    """
    return _adaptive(optax.adam, jnp.subtract, server_lr, bias_correction)


def yogi(
    server_lr: Scalar = ADAPTIVE_RATE, bias_correction: bool = True
) -> optax.GradientTransformation:
    """Yogi on the server; without the bias correction, as in Reddi et al., arXiv 2003.00295.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=ff.servers.yogi())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.36
    """
    return _adaptive(
        optax.yogi, lambda square, v: square * jnp.sign(square - v), server_lr, bias_correction
    )
