"""What the compressors share: vectors, error feedback, and counting the bytes."""

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import NORM_INPUTS, Anatomy, Setup, Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.round import traffic
from fedfusion_jax.round.local import Local
from fedfusion_jax.round.stages import Message, Uplink

Code = list[tuple[jax.Array, int]]
"""Arrays, each with the bits that one entry takes: 32 for float32, or fewer for small integers."""


class Codec(NamedTuple):
    """A way to write a vector in few bits. Both ends know its length and the round's key."""

    encode: Callable[[jax.Array, jax.Array], Code]
    """`(vector, key) -> code`"""
    decode: Callable[[list[jax.Array], int, jax.Array], jax.Array]
    """`(the code's arrays, length, key) -> vector`"""


def require_switch(name: str, value: object) -> None:
    if value not in (True, False):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def _coded(update: Tree, anatomy: Anatomy) -> dict[str, dict[Any, jax.Array]]:
    """The arrays to compress, as "params" and "message". Numbers alone and moments are not."""
    found: dict[str, dict[Any, jax.Array]] = {}
    for path, x in jax.tree.leaves_with_path(update):
        part, names = path[0].key, tuple(getattr(entry, "key", entry) for entry in path)
        sent = part == "message" and x.ndim and jnp.issubdtype(x.dtype, jnp.inexact)
        if (sent and names[1] != NORM_INPUTS) or (part == "params" and names not in anatomy.local):
            found.setdefault(part, collections.OrderedDict())[path] = x
    if not found:
        raise InputError("Every parameter is local, so there is nothing to compress.")
    return found


def compressor(codec: Codec, feedback: bool) -> Uplink:
    """Sends the parameters that travel through `codec`, the message too, and statistics whole.

    With `feedback`, a client adds to each what its earlier encodings left out.
    """
    require_switch("feedback", feedback)

    def init(setup: Setup) -> Tree:
        parts = _coded({**setup.variables, "message": setup.message}, setup.anatomy)
        lengths = {name: optax.tree.size(arrays) for name, arrays in parts.items() if feedback}
        return {name: jnp.zeros(length, jnp.float32) for name, length in lengths.items()}

    def update(update: Tree, owed: Tree, local: Local) -> tuple[Message, Tree]:
        size = traffic.model_bytes(update, local.anatomy)
        decoded: Tree = {}
        rest: Tree = {}
        for name, arrays in _coded(update, local.anatomy).items():
            key = local.key if name == "params" else jax.random.fold_in(local.key, 2)
            flat, unflatten = ravel_pytree(arrays)
            vector = flat.astype(jnp.float32) + (owed[name] if feedback else 0)
            code = codec.encode(vector, key)
            sent = codec.decode([array for array, _ in code], len(vector), key)
            sent += 0 * vector.sum()  # a non-finite update must not come out finite
            size += sum(-(-x.size * bits // 8) for x, bits in code) - trees.size_in_bytes(arrays)
            decoded |= unflatten(sent.astype(flat.dtype))
            rest |= {name: vector - sent} if feedback else {}
        return Message(jax.tree.map_with_path(decoded.get, update), bytes=size), rest

    return Uplink(init, update, codes_messages=True)
