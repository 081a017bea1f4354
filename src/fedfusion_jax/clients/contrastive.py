"""MOON."""

from typing import Any

import jax
import optax

from fedfusion_jax.core.types import Scalar, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.models.projection import with_projection_head
from fedfusion_jax.round.local import Hooks, Step
from fedfusion_jax.round.stages import Client


def contrastive(
    contrast: Scalar = 1.0, temperature: Scalar = 0.5, projection: bool = True
) -> Client:
    """MOON: draws features to the global model's, from the last local one's (arXiv 2103.16257).

    From Li, He and Song; `contrast` is their μ. The features are the output layer's input, and
    those two models give theirs as in testing. `projection` puts the paper's two-layer head before
    the output layer. In a client's first round there is nothing to contrast.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "iid", clients=4)
    >>> client = ff.clients.contrastive(5)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), client=client)
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> sorted(state.variables["params"])
    ['output', 'projection_head']
    """
    require_range("contrast", contrast, 0)
    require_range("temperature", temperature, 1e-6)

    def loss(outputs: Any, params: Tree, local: Step) -> jax.Array:
        own = local.batch_features(params)
        near, far = (
            optax.cosine_similarity(own, local.features(other, local.batch.x), epsilon=1e-8)
            for other in (local.variables, local.memory)
        )
        return local.loss(outputs) + contrast * jax.nn.softplus((far - near) / temperature)

    return Client(
        lambda setup: setup.variables,
        hooks=Hooks(loss=loss, finish=lambda reply, local: (reply, reply.model)),
        network=with_projection_head if projection else None,
    )
