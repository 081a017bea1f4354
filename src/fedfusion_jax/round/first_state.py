"""The state before round 1."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fedfusion_jax.core import filters
from fedfusion_jax.core.federation import FederatedData, as_inputs
from fedfusion_jax.core.first_model import adopt
from fedfusion_jax.core.objective import check_outputs
from fedfusion_jax.core.types import Anatomy, Setup, Tree, Variables
from fedfusion_jax.errors import InputError, refuse_idle, warn
from fedfusion_jax.round.algorithm import Algorithm
from fedfusion_jax.round.asynchronous import first_clock
from fedfusion_jax.round.client import Clients, untrained
from fedfusion_jax.round.secret import claims_privacy
from fedfusion_jax.round.state import State


def init(
    key: jax.Array, algorithm: Algorithm, data: FederatedData, variables: Variables | None = None
) -> State:
    """The state before round 1. One key gives every algorithm the same model and batches.

    `variables` is a trained model to start from. An output layer of another width starts fresh.
    """
    model, x = algorithm.model, as_inputs(data.train.x[:2])
    model_key, rounds_key = jax.random.split(key)
    fresh, anatomy = model.init(model_key, x), model.anatomy(x)
    pretrained = variables is not None
    variables = fresh if variables is None else adopt(fresh, variables, anatomy)
    check_outputs(model, variables, data)
    anatomy = filters.resolve(variables, anatomy, algorithm.trainable, algorithm.local)
    anatomy = anatomy._replace(task=data.task)
    _check_anatomy(anatomy, algorithm, data)
    if data.fitted and claims_privacy(algorithm):
        raise InputError(
            "This data's scaling, categories or vocabulary were fitted to its rows, which ε does "
            "not cover. Load it with private=True."
        )
    clients = 1 if algorithm.pools_clients else data.clients
    setup = Setup(filters.set_aside(model, variables, anatomy)[1], anatomy, clients)
    setup = setup._replace(pretrained=pretrained)
    watching = algorithm.attack and algorithm.attack.memory
    server = {
        "sampler": algorithm.sampler.init(setup),
        "aggregator": algorithm.aggregator.init(setup),
        "server": algorithm.server.init(setup),
        "remembered": {name: memory.init(setup) for name, memory in algorithm.memories.items()},
        "attack": watching.init(setup) if watching else (),
    }

    def for_all(own: Tree) -> Tree:
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (clients, *jnp.shape(leaf))), own)

    own = for_all(untrained(algorithm, setup))
    state = State(variables, server, own, jnp.zeros((), jnp.int32), rounds_key, anatomy)
    timing = algorithm.timing
    if (timing or data.profiles) and not algorithm.pools_clients:
        clock = {"seconds": jnp.zeros((), jnp.float32)}
        if timing and timing.concurrency:
            clock |= first_clock(Clients.of(algorithm, state, data, key), timing.concurrency)
        state = state.replace(server=server | {"clock": clock})
    if algorithm.uplink:
        setup = setup._replace(message=_blank_message(algorithm, state, data))
        state = state.replace(clients=own | {"uplink": for_all(algorithm.uplink.init(setup))})
    return state


def _blank_message(algorithm: Algorithm, state: State, data: FederatedData) -> Tree:
    def message(state: State, data: FederatedData) -> Tree:
        clients = Clients.of(algorithm, state, data, state.key)
        return clients.train(clients.receive(jnp.zeros((), int))[1])[0].message

    return optax.tree.zeros_like(jax.eval_shape(message, state, data))


def _check_anatomy(anatomy: Anatomy, algorithm: Algorithm, data: FederatedData) -> None:
    for message in anatomy.errors:
        refuse_idle(message)
    if anatomy.unsquashed and anatomy.task == "regression":
        raise InputError(
            "The model ends in a sigmoid or a softmax, which the default loss undoes. To keep it "
            "for regression, pass ff.adapt(module, logits=False)."
        )
    sizes, single = data.train.size, algorithm.recipe.batch_size == 1
    if not (algorithm.pools_clients or isinstance(sizes, jax.core.Tracer)):
        single |= bool(np.median(np.asarray(sizes)) == 1)
    if single and any(layer.mean for layer in anatomy.norm_layers):
        warn(
            "BatchNorm normalises each batch by its own mean, and these batches hold one example, "
            "so it erases what the model should learn from. Use LayerNorm (--norm layer), or "
            "larger batches and clients."
        )
