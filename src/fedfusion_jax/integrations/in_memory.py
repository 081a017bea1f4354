"""Fuse models that are in memory: Flax variables, or PyTorch's and Keras's dictionaries."""

import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from fedfusion_jax.core.types import Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion import FusionSettings
from fedfusion_jax.integrations import quantised
from fedfusion_jax.integrations.averaging import average
from fedfusion_jax.integrations.clients import Client, Spec
from fedfusion_jax.integrations.conventions import LayerChoice
from fedfusion_jax.integrations.weighing import Diagnostics, weigh


def fuse(
    models: Iterable[Tree],
    examples: ArrayLike | None = None,
    *,
    key: jax.Array | int = 0,
    settings: FusionSettings | None = None,
    norm_layers: Sequence[LayerChoice] | None = None,
) -> tuple[Tree, Diagnostics]:
    """One FedFusion aggregation of the models that clients returned.

    Args:
      models: one for each client: Flax variables, an NNX state, a PyTorch `state_dict()`, or
        `{v.path: v for v in model.weights}` from Keras.
      examples: how many each client trained on; equal by default. A client with 0 is left out.
      key: a JAX key or a seed, for the VAE.
      settings: the defaults if not given.
      norm_layers: the layers to read, in place of those recognised. Each is a layer's name, or a
        dictionary from `mean`, `variance`, `shift` and `scale` to tensors' names.

    Returns:
      The fused model, with the first model's structure, shapes and dtypes, and the diagnostics.
      Integers are averaged and rounded.
    """
    if isinstance(models, Mapping):
        raise InputError("models must be a list with one model for each client, not a dictionary.")
    models = list(models)
    clients = [_client(f"models[{at}]", model) for at, model in enumerate(models)]
    diagnostics = weigh(clients, examples, key, settings, norm_layers)
    tensors = average(clients, diagnostics.weights)

    def restore(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        return leaf if _is_key(leaf) else _like(leaf, tensors[_name(path)])

    fused = jax.tree.map_with_path(restore, models[0])
    if type(fused) is dict:  # JAX sorts the keys
        fused = {name: fused[name] for name in models[0]}
    return fused, diagnostics


def _name(path: jax.tree_util.KeyPath) -> str:
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):  # the inside of a Flax variable
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _client(label: str, model: Tree) -> Client:
    leaves, specs = {}, {}
    for path, leaf in jax.tree.leaves_with_path(model):
        if _is_key(leaf):
            continue
        name = _name(path)
        if not path:
            raise InputError(
                f"{label} is a {type(leaf).__name__}, not a dictionary of arrays. Pass Flax "
                f"variables, model.state_dict() or {{v.path: v for v in model.weights}}."
            )
        if name in leaves:
            raise InputError(f"{label} has two tensors named {name!r}. Rename one of them.")
        leaves[name] = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
        dtype = leaves[name].dtype
        dtype = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
        if dtype.startswith(("qint", "quint")):  # PyTorch keeps the scale inside these
            raise quantised.refusal(label, name, dtype)
        specs[name] = Spec(tuple(leaves[name].shape), dtype)

    def fetch(names: Collection[str]) -> Iterator[tuple[str, np.ndarray]]:
        return ((name, _as_numpy(leaves[name])) for name in names)

    return Client(label, specs, fetch)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _is_torch(leaf: Any) -> bool:
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def _as_numpy(leaf: Any) -> np.ndarray:
    if not _is_torch(leaf):
        return np.asarray(leaf)
    if leaf.is_floating_point() and leaf.element_size() < 4:  # PyTorch cannot export bfloat16
        leaf = leaf.float()
    return leaf.numpy(force=True)


def _like(leaf: Any, tensor: np.ndarray) -> Any:
    """`tensor` in the framework of `leaf`; Keras's variables are assigned from NumPy arrays."""
    if _is_torch(leaf):
        return sys.modules["torch"].from_numpy(tensor).to(leaf.device, leaf.dtype)
    return jnp.asarray(tensor) if isinstance(leaf, jax.Array) else tensor
