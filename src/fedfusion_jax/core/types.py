"""Models, and the arrays in them, as the round and its stages know them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

Tree = Any
"""Any pytree of arrays."""

Variables = dict[str, Any]
"""Flax's layout: `params`, `batch_stats` (empty without BatchNorm), and any other collection."""

Path = tuple[str, ...]
"""The keys that lead to one array in `Variables`, its collection first."""

Scalar = float | jax.Array
"""A hyperparameter that may be traced, and so swept with `jax.vmap`."""

Report = Mapping[str, Any]
"""Arrays by name, which reach `Info.report`, the run folder and the report."""

NORM_INPUTS = "norm_inputs"
"""The collection in which a model that is given it adds up the moments of `Anatomy.norm_inputs`."""

SOWN_LOSSES = "sown_losses"
"""The entry, among the collections that `Model.train` returns, of the losses that a module sows."""


class NormLayer(NamedTuple):
    """Where one normalisation layer keeps its arrays; `None` for those it lacks."""

    name: str
    mean: Path | None
    variance: Path | None
    shift: Path | None
    scale: Path | None

    @property
    def statistics(self) -> tuple[Path, ...]:
        return tuple(path for path in (self.mean, self.variance) if path)

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.statistics + tuple(path for path in (self.shift, self.scale) if path)


class Anatomy(NamedTuple):
    """Where a model keeps the arrays that have a part of their own in a round."""

    norm_layers: tuple[NormLayer, ...] = ()
    output_layer: tuple[Path, ...] | None = None  # its bias, if it has one, and its kernel
    local: tuple[Path, ...] = ()  # each client goes on from its own
    fixed: tuple[Path, ...] = ()  # not trained, and hidden from every stage
    task: str = "classification"  # the data's; see `tasks.has_classes`
    errors: tuple[str, ...] = ()  # why the model cannot train correctly; `init` raises them
    unsquashed: bool = False  # whether the module's final sigmoid or softmax is undone
    momenta: tuple[tuple[str, float], ...] = ()  # of the BatchNorm layers, by their names
    norm_inputs: tuple[tuple[str, int], ...] = ()
    """The names and input widths of the normalisation layers that keep no running statistics."""
    embeddings: tuple[Path, ...] = ()
    """The parameters with several axes that are looked up or added, and not only multiplied."""


class Setup(NamedTuple):
    """What is known before round 1."""

    variables: Variables
    anatomy: Anatomy
    clients: int
    message: Tree = None  # for an uplink: zeros like a client's message
    pretrained: bool = False  # whether `variables` come from earlier training

    @property
    def output_shape(self) -> tuple[int, int]:
        """How many features the output layer is given, and how many outputs it has."""
        from fedfusion_jax.core import representation, trees  # which import this module

        path = representation.output_layer(self.anatomy, "This part")[-1]
        kernel = trees.at(self.variables, path)
        return kernel.size // kernel.shape[-1], kernel.shape[-1]


class Frozen(NamedTuple):
    """Statistics that BatchNorm normalises with while `active`, in place of the batch's."""

    active: jax.Array  # () bool
    batch_stats: Tree
    fixed: tuple[Path, ...] = ()  # the layers with statistics among these run as in testing


class Model(NamedTuple):
    """A network as pure functions. `adapt` makes one from a Flax module."""

    init: Callable[[jax.Array, jax.Array], Variables]
    """`(key, x) -> variables`"""
    train: Callable[[Variables, jax.Array, jax.Array, jax.Array, Frozen | None], Any]
    """`(variables, x, mask, key, frozen) -> (outputs, the collections that changed)`"""
    predict: Callable[[Variables, jax.Array], jax.Array]
    """`(variables, x) -> outputs`"""
    loss: Callable[..., jax.Array]
    """`(outputs, y) -> (batch,)`, with a parameter `mask` if it couples the examples of a batch."""
    anatomy: Callable[[jax.Array], Anatomy] = lambda x: Anatomy()
    """`(x) -> anatomy`"""
