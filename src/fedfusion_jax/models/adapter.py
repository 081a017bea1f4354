"""Turn a Flax module into the pure functions that the simulator trains."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen as nn, traverse_util

from fedfusion_jax.core.hashing import quick_key
from fedfusion_jax.core.types import (
    NORM_INPUTS,
    SOWN_LOSSES,
    Anatomy,
    Frozen,
    Model,
    Tree,
    Variables,
)
from fedfusion_jax.errors import InputError, warn
from fedfusion_jax.models import kernels
from fedfusion_jax.models.batch_analysis import BatchAnalysis
from fedfusion_jax.models.batch_norm import SENT, Batch
from fedfusion_jax.models.inspection import Flat, Inspection, nested
from fedfusion_jax.models.linen_adapter import LinenNetwork
from fedfusion_jax.models.network import Call, Network
from fedfusion_jax.models.norm_inputs import noting_in, tallied
from fedfusion_jax.tasks.classification import cross_entropy


def _network_type(module: Any) -> Callable[[Any, Call], Network]:
    if isinstance(module, nn.Module):
        return LinenNetwork
    from flax import nnx  # slow to import, and not needed for Linen

    from fedfusion_jax.models.nnx_adapter import NnxNetwork

    maker = module.func if isinstance(module, functools.partial) else module
    maker = maker.__init__ if isinstance(maker, type) else maker  # type: ignore[misc]
    if isinstance(module, nnx.Module) or (
        callable(maker) and "rngs" in inspect.signature(maker).parameters
    ):
        return NnxNetwork
    raise InputError(
        f"{module!r} is not a model. Pass an instance of a Linen or NNX module, such as "
        f"MLP(classes=10), or a function that takes `rngs` and returns an NNX module."
    )


def _inspector(module: Any, inputs: Any) -> Callable[[jax.Array], Inspection]:
    """`(x) -> inspection`, which traces the module once for each shape of example."""
    network_type = _network_type(module)

    @functools.cache
    def inspection(shape: tuple[int, ...], dtype: Any, positional: bool = True) -> Inspection:
        try:
            return Inspection(network_type(module, Call(inputs, positional)), shape, dtype)
        except errors.FlaxError as error:
            raise InputError(f"Flax cannot run the model: {error}") from None
        except (TypeError, ValueError) as error:
            if not positional or isinstance(error, InputError):
                raise
        return inspection(shape, dtype, positional=False)

    return lambda x: inspection(x.shape[1:], jnp.result_type(x))


def _cast(tree: Tree, dtype: Any) -> Tree:
    def one(leaf: jax.Array) -> jax.Array:
        return leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf

    return jax.tree.map(one, tree)


def _stored(inspection: Inspection, flat: Flat) -> Flat:
    """The module's arrays as a round holds them: a flag that changes becomes a number."""

    def dtype(path: Any) -> Any:
        own = inspection.shapes[path].dtype
        return jnp.int32 if own == jnp.bool_ and path in inspection.written else own

    return {path: jnp.asarray(value, dtype(path)) for path, value in flat.items()}


def _restored(inspection: Inspection, variables: Variables) -> Flat:
    """The reverse. Arrays are found by name, since a file cannot tell a slash in a key from two."""
    given = traverse_util.flatten_dict(variables, sep="/")
    return {
        path: given[name] != 0 if like.dtype == bool else given[name]
        for path, like in inspection.shapes.items()
        if (name := "/".join(path)) in given
    }


def _sent_statistics(inspection: Inspection, frozen: Frozen | None) -> Flat:
    sent = traverse_util.flatten_dict({"batch_stats": frozen.batch_stats}) if frozen else {}
    return {
        (*p[:-1], SENT[p[-1]]): value for p, value in sent.items() if p in inspection.statistics
    }


def adapt(
    module: Any,
    *,
    loss: Callable[..., jax.Array] = cross_entropy,
    dtype: Any = None,
    tuned: bool | None = None,
    inputs: Callable[[jax.Array], Any] | None = None,
    logits: bool | None = None,
) -> Model:
    """A Flax module as a `Model`. Algorithms call this themselves when given a module.

    Args:
      module: a Linen module; an NNX module, whose weights every seed then starts from; or a
        function that takes `rngs` and returns an NNX module.
      loss: `(outputs, labels) -> (batch,)`, one value per example. If it couples the examples of
        a batch, it takes a third parameter, `mask`, which is false for the padding.
      dtype: a compute type such as `jnp.bfloat16`. Weights, statistics, the optimiser and the
        loss stay in float32.
      tuned: true for the CPU kernels, false for XLA's own; by default, those that suit the device.
      inputs: for a module with several, makes a tuple or a dictionary of them from a batch.
      logits: whether outputs that are probabilities are turned back into logits; by default,
        just for the default loss.
    """
    inspect_for = _inspector(module, inputs)
    wants_logits = loss is cross_entropy if logits is None else logits

    @functools.cache
    def analyse_batches(
        inspection: Inspection, shape: tuple[int, ...], dtype: Any
    ) -> BatchAnalysis:
        return BatchAnalysis(inspection, jax.ShapeDtypeStruct((1, *shape), dtype))

    def get_analysis(x: jax.Array) -> BatchAnalysis:
        return analyse_batches(inspect_for(x), x.shape[1:], jnp.result_type(x))

    def as_logits(inspection: Inspection, outputs: jax.Array) -> jax.Array:
        if wants_logits:
            return inspection.to_logits(outputs) if inspection.to_logits else outputs
        if logits is None and outputs.shape[1:] in ((), (1,)) and inspection.to_logits:
            warn(
                "The model's one output is a probability, but accuracy reads it as a logit. Leave "
                "out the final sigmoid and write the loss for logits, or use the default loss."
            )
        return outputs

    def run(function: Callable[..., Tree], flat: Flat, x: jax.Array) -> Tree:
        if jax.default_backend() == "cpu" if tuned is None else tuned:
            function = kernels.tuned(function)
        elif tuned is None and jax.default_backend() == "gpu":
            function = kernels.mappable(function)
        variables = nested(flat)
        if dtype is None:
            return function(variables, x)
        variables["params"] = _cast(variables["params"], dtype)
        return _cast(function(variables, _cast(x, dtype)), jnp.float32)

    def train(
        variables: Variables, x: jax.Array, mask: jax.Array, key: jax.Array, frozen: Frozen | None
    ) -> tuple[jax.Array, Tree]:
        inspection, batch = inspect_for(x), Batch(mask, inspect_for(x).layout)
        if frozen:
            held = {path[1:-1] for path in frozen.fixed if path in inspection.statistics}
            batch = batch._replace(frozen=frozen.active, held=held)
        flat, sums = _restored(inspection, variables), variables.get(NORM_INPUTS, {})

        def function(variables: Variables, x: jax.Array) -> Tree:
            given: dict[str, jax.Array] = {}
            noted = batch._replace(note=noting_in(given)) if sums else batch
            outputs, new = inspection.network.train(variables, x, noted, key)
            return outputs, new, {name: tallied(sums[name], given[name], mask) for name in sums}

        outputs, new, added = run(function, flat | _sent_statistics(inspection, frozen), x)
        sown_losses = new.pop(SOWN_LOSSES)
        flat |= {
            p: v for p, v in traverse_util.flatten_dict(new).items() if p in inspection.written
        }
        changed = {"batch_stats", *(path[0] for path in inspection.written)}
        after = nested(_stored(inspection, {p: v for p, v in flat.items() if p[0] in changed}))
        after = {name: after[name] for name in changed} | ({NORM_INPUTS: added} if sums else {})
        if sown_losses:
            after[SOWN_LOSSES] = get_analysis(x).sum_losses(sown_losses, len(x))
        return as_logits(inspection, outputs), after

    def predict(variables: Variables, x: jax.Array) -> jax.Array:
        inspection = inspect_for(x)
        return as_logits(
            inspection, run(inspection.network.predict, _restored(inspection, variables), x)
        )

    @jax.jit
    def init(key: jax.Array, x: jax.Array) -> Variables:
        inspection = inspect_for(x)
        return nested(_stored(inspection, inspection.init(quick_key(key), x)))

    def anatomy(x: jax.Array) -> Anatomy:
        inspection = inspect_for(x)
        unsquashed = wants_logits and bool(inspection.to_logits)
        return get_analysis(x).anatomy._replace(unsquashed=unsquashed)

    return Model(init, train, predict, loss, anatomy)
