"""SCAFFOLD."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.clients.step_length import distance_travelled
from fedfusion_jax.core.types import Setup, Tree
from fedfusion_jax.round.local import Hooks, Local, Step
from fedfusion_jax.round.reports import merged
from fedfusion_jax.round.stages import Client, Proposal, Server
from fedfusion_jax.round.views import Broadcast, Reply
from fedfusion_jax.servers.clusters import all_clients


def zero_params(setup: Setup) -> Tree:
    return optax.tree.zeros_like(setup.variables["params"])


def _rate(local: Local, step: jax.Array | int) -> jax.Array:
    return local.scale * distance_travelled(local, 1, step)


def _corrected(updates: Tree, local: Step) -> Tree:
    drift = optax.tree.sub(local.extras["control"], local.memory)
    return optax.tree.add_scale(updates, -_rate(local, local.step), drift)


def _finish(reply: Reply, local: Local) -> tuple[Reply, Tree]:
    length = jax.lax.fori_loop(0, local.steps, lambda t, s: s + _rate(local, t), jnp.zeros(()))

    def one(mean: jax.Array, w0: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.where(length > 0, (w0 - w) / length - mean, 0)

    change = jax.tree.map(one, local.extras["control"], local.start, reply.model["params"])
    reply = reply._replace(message=merged(reply.message, {"control": change}))
    return reply, optax.apply_updates(local.memory, change)


def _send(broadcast: Broadcast, control: Tree) -> Broadcast:
    return broadcast._replace(extras=merged(broadcast.extras, {"control": control}))


def _gather(proposal: Proposal, control: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
    share = 1 / all_clients(proposal, "SCAFFOLD")
    return proposal, optax.apply_updates(
        control, optax.tree.scale(share, proposal.message["control"])
    )


def control_variates() -> Client:
    """Corrects each step by control variates (Karimireddy et al., arXiv 1910.06378, option II).

    After optimiser step t, momentum included, w moves by −η_t·(c − c_k). At the end the client
    keeps c_k − c + (w₀ − w)/Σ η_t, and its message is the change. The server sends c, the mean of
    all clients' controls.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> client = ff.clients.control_variates()
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, info = jax.jit(ff.make_round(algorithm))(state, data)
    >>> print(int(info.bytes_up), int(info.bytes_down))
    20800 20800
    """
    server = Server(zero_params, _gather, _send)
    hooks = Hooks(update=_corrected, finish=_finish)
    return Client(
        zero_params, server=server, hooks=hooks, discloses="each client's control variate"
    )
