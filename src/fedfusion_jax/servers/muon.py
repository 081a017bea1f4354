"""A server optimiser that takes a step of its own length, in the direction of the updates."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util

from fedfusion_jax.core.types import Path, Scalar, Setup, Tree
from fedfusion_jax.errors import require_range
from fedfusion_jax.servers.optimizers import ModelOptimizer

MOMENTUM, RATE = 0.8, 0.8

_QUINTIC = 3.4445, -4.7750, 2.0315  # Jordan et al.'s
_ITERATIONS = 5
_DELAY = 8  # the step falls as 1 / √(rounds + this)
_OTHERS = 0.1  # Adam's step, over a matrix's relative one
_MEMORY = 0.99  # of Adam's second moment
_CARE = 0.1  # the factor on the steps of a model that was trained before


def orthogonalised(matrix: jax.Array) -> jax.Array:
    """`matrix` with its singular values brought near to 1, by Newton–Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _QUINTIC

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.T
        return a * x + (b * gram + c * gram @ gram) @ x

    return jax.lax.fori_loop(0, _ITERATIONS, iterate, _unit(matrix))


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(), 1e-36))


def _is_matrix(path: Path, x: jax.Array) -> bool:
    return x.ndim > 1 and path[-1] not in ("bias", "scale")


def _norm(matrix: jax.Array) -> jax.Array:
    """Its Frobenius norm or, if it starts at zero, that of a freshly drawn one."""
    norm = jnp.linalg.norm(matrix.astype("float32").ravel())
    return jnp.where(norm > 0, norm, math.sqrt(matrix.shape[-1] / 3))


def muon(server_momentum: Scalar = MOMENTUM, server_lr: Scalar = RATE) -> ModelOptimizer:
    """Adds to the aggregate an orthogonalised step, as Muon takes (Jordan et al., 2024).

    The step follows the updates' Nesterov momentum, and its length does not depend on theirs. In
    round t each of L hidden matrices moves by `server_lr` / √(L(t + 8)) times its first norm. The
    output layer, embeddings, biases and scales take Adam's step. A pretrained model moves a tenth
    as far, except for its output layer.

    >>> import jax, optax, fedfusion_jax as ff
    >>> data = ff.federate(ff.load("digits"), "shards:2", clients=10)
    >>> algorithm = ff.fedavg(ff.models.Linear(10), optax.sgd(0.1), server=ff.servers.muon())
    >>> state = ff.init(jax.random.key(0), algorithm, data)
    >>> state, history = ff.simulate(algorithm, state, data, rounds=3)
    >>> print(f"{history.test_accuracy[-1]:.2f}")
    0.74
    """
    require_range("server_momentum", server_momentum, 0, 1)
    require_range("server_lr", server_lr, 0)

    def init(setup: Setup) -> Tree:
        arrays = traverse_util.flatten_dict(optax.tree.cast(setup.variables["params"], "float32"))
        output = [path[1:] for path in setup.anatomy.output_layer or ()]
        others = {*output, *(path[1:] for path in setup.anatomy.embeddings)}
        hidden = [path for path, x in arrays.items() if _is_matrix(path, x) and path not in others]
        flat = {
            "squares": {p: jnp.zeros_like(x) for p, x in arrays.items() if p not in hidden},
            "norms": {path: jnp.zeros((), "float32") for path in hidden},
            "careful": {
                path: jnp.array(setup.pretrained and path not in output) for path in arrays
            },
        }
        state = {name: traverse_util.unflatten_dict(own) for name, own in flat.items()}
        state["momentum"] = optax.tree.zeros_like(setup.variables["params"], jnp.float32)
        return state | {name: jnp.zeros((), "float32") for name in ("count", "seen")}

    def update(grads: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        given, count = optax.tree.cast(grads, "float32"), state["count"] + 1
        # Every round counts alike, however long the clients' steps were.
        direction = optax.tree.scale(1 / jnp.maximum(optax.tree.norm(given), 1e-18), given)
        momentum = optax.tree.update_moment(direction, state["momentum"], server_momentum, 1)
        ahead = optax.tree.update_moment(direction, momentum, server_momentum, 1)
        flat, arrays = traverse_util.flatten_dict(direction), traverse_util.flatten_dict(params)
        squares, norms, careful = (
            traverse_util.flatten_dict(state[name]) for name in ("squares", "norms", "careful")
        )
        seen = _MEMORY * state["seen"] + (1 - _MEMORY)
        squares = {p: _MEMORY * x + (1 - _MEMORY) * flat[p] ** 2 for p, x in squares.items()}
        norms = {p: jnp.where(x > 0, x, _norm(arrays[p])) for p, x in norms.items()}
        rate = server_lr / jnp.sqrt(max(len(norms), 1) * (count + _DELAY))
        noise = 1e-3 / math.sqrt(optax.tree.size(given))  # what is smaller may be rounding error

        def step(path: Any, x: jax.Array) -> jax.Array:
            if path in squares:
                x = _OTHERS * x / (jnp.sqrt(squares[path] / seen) + noise)
            else:
                x = norms[path] * _unit(orthogonalised(x.reshape(-1, x.shape[-1]))).reshape(x.shape)
            return jnp.where(careful[path], _CARE * rate, rate) * x

        steps = traverse_util.path_aware_map(step, ahead)
        updates = jax.tree.map(lambda g, own: (-g - own).astype(g.dtype), grads, steps)
        squares, norms = map(traverse_util.unflatten_dict, (squares, norms))
        new = {"momentum": momentum, "squares": squares, "norms": norms}
        return updates, state | new | {"count": count, "seen": seen}

    return ModelOptimizer(init, update)
