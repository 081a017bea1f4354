"""A client that hardly leaves the global model, for a server that takes the long step."""

import jax.numpy as jnp
import optax

from fedfusion_jax.clients.hooks import ClientRule
from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.local import Step
from fedfusion_jax.round.stages import Client

SHORTEN = 0.03


def short_steps(shorten: Scalar = SHORTEN) -> Client:
    """Multiplies each local step by `shorten`, for a server with a step of its own, as muon has.

    Where `norm_stats` can fix BatchNorm's statistics, steps are short only while it does.
    A client that takes fewer steps than the mean one takes longer ones, to go about as far.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> parts = {"client": ff.clients.short_steps(), "server": ff.servers.muon()}
    >>> algorithm = ff.fedavg(ff.models.MLP(10), optax.sgd(0.01), norm_stats="shared", **parts)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.88
    """
    require_range("shorten", shorten, 1e-6, 1, closed=True)

    def update(updates: Tree, local: Step) -> Tree:
        trainer = local.trainer
        whole = trainer.recipe._replace(most_steps=None).steps(trainer.shard.size)
        work = local.steps / whole * (1 if trainer.relative_size is None else trainer.relative_size)
        short = trainer.frozen is None or trainer.frozen.active
        factor = jnp.where(short, jnp.minimum(shorten / work, 1), 1)
        return optax.tree.cast_like(optax.tree.scale(factor, updates), updates)

    return ClientRule(update=update)
