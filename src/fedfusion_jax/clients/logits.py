"""Losses that allow for a client's own labels, so that it does not learn its skew."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fedfusion_jax.clients.hooks import ClientRule
from fedfusion_jax.core.types import Report, Scalar, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.round.local import Local, Step
from fedfusion_jax.round.stages import Client
from fedfusion_jax.servers.target import ADJUSTMENT, CLASS_SHARES, shifted
from fedfusion_jax.tasks import has_classes, require_classes


def _shifted_loss(outputs: jax.Array, shifts: jax.Array, local: Step) -> jax.Array:
    """The loss with `shifts`, one for each class, added to the logits."""
    require_classes(local.anatomy.task, "A client that shifts logits")
    return local.loss(shifted(outputs, jnp.broadcast_to(shifts, (len(outputs), len(shifts)))))


def logit_adjusted(adjustment: Scalar = 1.0, first_visit: bool = True) -> Client:
    """Adds the log of the client's own label counts to its logits (Menon et al., arXiv 2007.07314).

    The shift is `adjustment` · log(n + 1), in training only, and the counts are not sent. Without
    `first_visit` a client's first round is not adjusted, so that its model still shows its labels,
    and a task without classes is left as it is.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> client = ff.clients.logit_adjusted()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.33
    """
    require_range("adjustment", adjustment, 0)

    return (
        _adjusted(lambda local: adjustment) if first_visit else adjusted_later(lambda _: adjustment)
    )


def _adjusted(strength: Callable[[Local], Scalar], **hooks: Any) -> Client:
    def loss(outputs: Any, params: Tree, local: Step) -> jax.Array:
        if hooks and not has_classes(local.anatomy.task):
            return local.loss(outputs)
        shifts = jnp.log1p(local.label_counts)
        if CLASS_SHARES in local.extras:  # all 0 before the server has the counts
            shares = local.extras[CLASS_SHARES][: len(shifts)]
            shifts -= jnp.log(jnp.where(shares > 0, shares, 1))
        return _shifted_loss(outputs, strength(local) * shifts, local)

    def report(params: Tree, local: Local) -> Report:
        return {ADJUSTMENT: jnp.float32(strength(local))}

    client = ClientRule(loss=loss, report=report, **hooks)
    return client._replace(discloses="whether each client adjusted its logits")


def adjusted_later(
    strength: Callable[[Local], Scalar], needs: Callable[[Local], Scalar] = lambda local: 1.0
) -> Client:
    """A client that adjusts its logits by `strength`, after a round that shows it `needs` to."""
    return _adjusted(
        lambda local: strength(local) * local.memory,
        init=lambda params: jnp.zeros(()),
        remember=lambda params, local: jnp.float32(needs(local)),
    )


def calibrated_logits(tau: Scalar = 1.0) -> Client:
    """FedLC: takes τ·n^(−1/4) off the logit of a class held n times (Zhang et al., 2209.00189).

    A class that the client lacks counts as n = 1e-8.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> client = ff.clients.calibrated_logits()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.37
    """
    require_range("tau", tau, 0)

    def loss(outputs: Any, params: Tree, local: Step) -> jax.Array:
        return _shifted_loss(outputs, -tau * jnp.maximum(local.label_counts, 1e-8) ** -0.25, local)

    return ClientRule(loss=loss)
