"""FedNova."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.clients.step_length import distance_travelled
from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.round.local import Hooks, Local
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Client, Proposal, Server, no_state
from fedfusion_jax.round.views import Reply


def _finish(reply: Reply, local: Local) -> tuple[Reply, Tree]:
    effort = {"effort": distance_travelled(local, local.steps)}
    return reply._replace(message=merged(reply.message, effort)), local.memory


def _evened(proposal: Proposal, state: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
    cohort, shares = proposal.cohort, proposal.weights
    effort = cohort.messages["effort"]
    if shares is None:
        raise InputError(
            "FedNova rescales a weighted mean of updates, and this aggregator gives none, so the "
            "two do not combine. Use one or the other."
        )
    more = shares * (jnp.where(effort > 0, (shares * effort).sum() / effort, 0) - 1)
    moved = optax.tree.add_scale(cohort.average(more), -more.sum(), cohort.start["params"])
    params = optax.apply_updates(proposal.variables["params"], moved)
    return proposal._replace(variables={**proposal.variables, "params": params}), state


def normalised_steps() -> Client:
    """Gives a client no more say for taking more steps (Wang et al., arXiv 2007.07481).

    Its message is how far its steps go under a constant gradient. The server divides each update by
    that, and multiplies their mean by the mean one.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> client = ff.clients.normalised_steps()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.55
    """
    discloses = "how far each client's steps go under a constant gradient"
    return Client(
        server=Server(no_state, _evened), hooks=Hooks(finish=_finish), discloses=discloses
    )
