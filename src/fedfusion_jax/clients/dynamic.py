"""FedDyn."""

import jax
import jax.numpy as jnp
import optax

from fedfusion_jax.clients.control_variates import zero_params
from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import InputError, require_range
from fedfusion_jax.round.local import Hooks, Local, Step
from fedfusion_jax.round.stages import Client, Proposal, Server
from fedfusion_jax.round.views import Reply
from fedfusion_jax.servers.clusters import all_clients


def _moves(params: Tree, local: Local) -> Tree:
    return jax.tree.map(lambda m, w, w0: m + w - w0, local.memory, params, local.start)


def _finish(reply: Reply, local: Local) -> tuple[Reply, Tree]:
    return reply._replace(size=jnp.ones(())), _moves(reply.model["params"], local)


def _shifted(proposal: Proposal, mean: Tree, key: jax.Array) -> tuple[Proposal, Tree]:
    cohort, params = proposal.cohort, proposal.variables["params"]
    share = cohort.present.sum() / all_clients(proposal, "FedDyn")
    moved = optax.tree.scale(share, optax.tree.sub(params, cohort.start["params"]))
    mean = optax.apply_updates(mean, moved)
    variables = {**proposal.variables, "params": optax.tree.add(params, mean)}
    return proposal._replace(variables=variables), mean


def dynamic_regulariser(alpha: Scalar = 0.01) -> Client:
    """FedDyn: a pull that each client shifts by its past moves (Acar et al., arXiv 2111.04263).

    With m the sum of the client's earlier w − w₀, the gradient gains α_k·(w − w₀ + m). The server
    averages the clients equally, and adds the mean of all clients' m. As in the authors' code, α_k
    is `alpha` over the client's size relative to the mean one, so that every example counts alike.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> client = ff.clients.dynamic_regulariser(0.1)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.76
    """
    require_range("alpha", alpha, 0)

    def gradient(grads: Tree, params: Tree, local: Step) -> Tree:
        if (size := local.trainer.relative_size) is None:
            raise InputError(
                "This would void the privacy guarantee. FedDyn tells each client the others' mean "
                "size. Leave it out."
            )
        return optax.tree.add_scale(grads, alpha / size, _moves(params, local))

    hooks = Hooks(gradient=gradient, finish=_finish)
    return Client(zero_params, server=Server(zero_params, _shifted), hooks=hooks)
