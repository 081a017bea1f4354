"""Building a client from hooks into its training, and joining several clients into one."""

import functools
from collections.abc import Callable
from typing import Any

from fedfusion_jax import servers
from fedfusion_jax.clients.padding_checks import with_padding_check
from fedfusion_jax.core.types import Report, Tree, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.local import Hooks, Local, Step
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Client, join_disclosures, train_as_sent
from fedfusion_jax.round.views import Reply

_PLAIN = Hooks()


def ClientRule(
    gradient: Callable[[Tree, Tree, Step], Tree] = _PLAIN.gradient,
    update: Callable[[Tree, Step], Tree] = _PLAIN.update,
    init: Callable[[Tree], Tree] = lambda params: (),
    remember: Callable[[Tree, Local], Tree] = lambda params, local: local.memory,
    *,
    loss: Callable[[Any, Tree, Step], Any] = _PLAIN.loss,
    report: Callable[[Tree, Local], Report] = lambda params, local: {},
) -> Client:
    """A `Client` that trains the model that it is sent, with these hooks into its steps.

    Args:
      gradient: `(grads, params, local) -> grads`, before the optimiser.
      update: `(updates, local) -> updates`, after the optimiser and the schedule.
      init: `(params) -> memory` of a client that has not trained yet.
      remember: `(trained params, local) -> memory`, which is `local.memory` in its next round.
      loss: `(outputs, params, local) -> (batch,)`, the loss of each example in `local.batch`.
      report: `(trained params, local) -> report`.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> client = ff.ClientRule(loss=lambda outputs, params, local: 2 * local.loss(outputs))
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.67
    """

    def finish(reply: Reply, local: Local) -> tuple[Reply, Tree]:
        params = reply.model["params"]
        reply = reply._replace(report=merged(reply.report, report(params, local)))
        return reply, remember(params, local)

    step_hooks: dict[str, Any] = {"loss": loss, "gradient": gradient, "update": update}
    checked_hooks: dict[str, Any] = {
        name: with_padding_check(name, hook)
        for name, hook in step_hooks.items()
        if hook is not getattr(_PLAIN, name)
    }
    hooks = Hooks(**checked_hooks, finish=finish)
    return Client(lambda setup: init(setup.variables["params"]), hooks=hooks)


def chain(*clients: Client) -> Client:
    """One client with the hooks of all these in turn: each one's loss is the next's `local.loss`.

    At most one of them may have an `update` or a `personalise` of its own.
    """
    return functools.reduce(_pair, clients) if clients else Client()


def _pair(a: Client, b: Client) -> Client:
    leaders = [c.update is not train_as_sent or bool(c.personalise) for c in (a, b)]
    if all(leaders) or (a.network and b.network):
        raise InputError("Two clients both decide which models train. Leave one out.")
    leader, (first, second) = (a, b)[leaders[1]], (a.hooks, b.hooks)

    def own(local: Any, at: int) -> Any:
        return local.replace(memory=local.memory[at])

    def update(variables: Variables, states: Tree, local: Local) -> tuple[Reply, Tree]:
        reply, state = leader.update(variables, states[leaders[1]], own(local, leaders[1]))
        return reply, (states[0], state) if leaders[1] else (state, states[1])

    def personalise(variables: Variables, states: Tree, local: Local) -> Variables:
        assert leader.personalise
        return leader.personalise(variables, states[leaders[1]], own(local, leaders[1]))

    def loss(outputs: Any, params: Tree, local: Step) -> Any:
        inner = own(local, 1).replace(loss=lambda out: first.loss(out, params, own(local, 0)))
        return second.loss(outputs, params, inner)

    def gradient(grads: Tree, params: Tree, local: Step) -> Tree:
        return second.gradient(first.gradient(grads, params, own(local, 0)), params, own(local, 1))

    def moves(updates: Tree, local: Step) -> Tree:
        return second.update(first.update(updates, own(local, 0)), own(local, 1))

    def finish(reply: Reply, local: Local) -> tuple[Reply, Tree]:
        reply, one = first.finish(reply, own(local, 0))
        reply, other = second.finish(reply, own(local, 1))
        return reply, (one, other)

    halves = {str(at): client.server for at, client in enumerate((a, b)) if client.server}
    return Client(
        lambda setup: (a.init(setup), b.init(setup)),
        update if any(leaders) else train_as_sent,
        personalise if leader.personalise else None,
        servers.chain(**halves) if halves else None,
        Hooks(loss, gradient, moves, finish),
        a.network or b.network,
        a.paced or b.paced,
        join_disclosures(a, b),
    )
