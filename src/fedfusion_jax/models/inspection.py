"""What a module does with examples of one shape, found by tracing it once in each mode."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, traverse_util

from fedfusion_jax.core.types import Anatomy, NormLayer, Path, Variables
from fedfusion_jax.errors import InputError
from fedfusion_jax.models import dataflow, probabilities
from fedfusion_jax.models.batch_norm import MARK, SENT, Batch, Layout
from fedfusion_jax.models.network import Network
from fedfusion_jax.models.norm_inputs import noting_in

Flat = dict[Path, Any]

_BATCH = 8 * MARK
_NOT_CREATED = (
    errors.ScopeParamNotFoundError,
    errors.ScopeVariableNotFoundError,
    errors.ScopeCollectionNotFound,
    errors.InvalidRngError,
)


def nested(flat: Flat) -> Variables:
    return {"params": {}, "batch_stats": {}, **traverse_util.unflatten_dict(flat)}


def _name(path: Path) -> str:
    return "/".join(path)


def _one_array(outputs: Any, mode: str) -> None:
    if not hasattr(outputs, "shape"):
        raise InputError(
            f"The model must return one array, the logits, not several values, but in {mode} it "
            f"returns a {type(outputs).__name__}. Wrap it in a module that picks the logits."
        )


class Inspection:
    """Making one refuses, by name, whatever the simulator could not run as Flax would."""

    def __init__(self, network: Network, shape: tuple[int, ...], dtype: Any) -> None:
        self.network, self.layout = network, Layout()
        self._batch = lambda size: jax.ShapeDtypeStruct((size, *shape), dtype)
        self._modes = [False]
        try:
            self._trace_training()
        except _NOT_CREATED:  # some layers exist only in training
            self._modes.append(True)
            self._trace_training()
        self.layout.runs = dataflow.batch_runs(self._training, _BATCH)
        self._testing, self.outputs = jax.make_jaxpr(
            lambda flat, x: network.predict(nested(flat), x), return_shape=True
        )(self.shapes, self._batch(2))
        _one_array(self.outputs, "testing")

    def init(self, key: jax.Array, x: jax.Array) -> Flat:
        """The module's own arrays. Testing's values win, since training may already count."""
        made = [self.network.init(key, x, training) for training in reversed(self._modes)]
        return {path: v for tree in made for path, v in traverse_util.flatten_dict(tree).items()}

    def _shapes(self, batch: int) -> Flat:
        return jax.eval_shape(lambda x: self.init(jax.random.key(0), x), self._batch(batch))

    def _trace_training(self) -> None:
        self.shapes = self._shapes(_BATCH)  # in the order of the traces' inputs
        for path, like in self.shapes.items():
            if not hasattr(like, "dtype") or jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
                raise InputError(
                    f"The variable {_name(path)} is not one array of numbers, so it cannot be "
                    f"averaged. Keep an array in each variable, and draw keys from a stream."
                )
            if _BATCH in like.shape:
                self._require_shape(path, self._shapes(2)[path])

        def train(flat: Flat, x: jax.Array, mask: jax.Array) -> tuple[Any, Flat]:
            inputs: dict[str, jax.Array] = {}
            batch = Batch(mask, self.layout, note=noting_in(inputs))
            outputs, new = self.network.train(nested(flat), x, batch, jax.random.key(0))
            _one_array(outputs, "training")
            self._widths = tuple((name, given.shape[-1]) for name, given in sorted(inputs.items()))
            new = traverse_util.flatten_dict(new)
            return outputs, {path: jnp.asarray(new.get(path, old)) for path, old in flat.items()}

        self._training, (_, after) = jax.make_jaxpr(train, return_shape=True)(
            self.shapes, self._batch(_BATCH), jax.ShapeDtypeStruct((_BATCH,), bool)
        )
        for path, like in after.items():
            self._require_shape(path, like)

    def _require_shape(self, path: Path, like: Any) -> None:
        if like.shape != self.shapes[path].shape:
            raise InputError(
                f"The variable {_name(path)} changes its shape with the batch, so clients cannot "
                f"share it. Start such state afresh in each call, or sow it."
            )

    @functools.cached_property
    def statistics(self) -> set[Path]:
        """Those of the BatchNorm layers that measure the batch."""
        return {("batch_stats", *path, name) for path, _ in self.layout.axes for name in SENT}

    @functools.cached_property
    def written(self) -> set[Path]:
        """The arrays that a call in training mode changes."""
        jaxpr, paths = self._training, list(self.shapes)
        others = [
            at
            for at, path in enumerate(paths)
            if path[0] != "params"
            and path not in self.statistics
            and dataflow.copied_input(jaxpr, at + 1) != at
        ]
        return self.statistics | {paths[at] for at in others}

    def _fixed(self) -> Iterable[Path]:
        """Parameters that are read but get no gradient, and other arrays that are never written."""
        floats = [
            at
            for at, (path, like) in enumerate(self.shapes.items())
            if path[0] == "params" and jnp.issubdtype(like.dtype, jnp.inexact)
        ]
        read = dataflow.inputs_read(self._training, [0])
        free = (set(floats) - read) | dataflow.inputs_with_gradient(self._training, floats)
        return (p for at, p in enumerate(self.shapes) if at not in free and p not in self.written)

    def _norm_layers(self) -> Iterable[NormLayer]:
        places = (
            ("batch_stats", "mean"),
            ("batch_stats", "var"),
            ("params", "bias"),
            ("params", "scale"),
        )
        for path in sorted(self.network.norm_paths):
            wanted = [(collection, *path, name) for collection, name in places]
            if any(place in self.shapes for place in wanted):
                yield NormLayer(_name(path), *(p if p in self.shapes else None for p in wanted))

    def _output_layer(self) -> tuple[Path, ...] | None:
        """The bias, if any, and the kernel of the last layer read that is as wide as the output."""
        width = self.outputs.shape[1:][-1:] or (1,)
        paths = {
            id(variable): path
            for variable, (path, like) in zip(
                self._testing.invars, self.shapes.items(), strict=False
            )
            if like.shape[-1:] == width and path[0] == "params"
        }
        operands = (operand for step in self._testing.eqns for operand in step.invars)
        read = [paths[id(operand)] for operand in operands if id(operand) in paths]
        kernel = next((path for path in reversed(read) if path[-1] == "kernel"), None)
        if kernel is None:
            return None
        bias = (*kernel[:-1], "bias")
        return (bias, kernel) if bias in read else (kernel,)

    def _find_embeddings(self) -> Iterable[Path]:
        """Yield the parameters with several axes that the model does not use only as a factor."""
        factors = dataflow.find_matrix_inputs(self._testing, len(self.shapes))
        for index, (path, like) in enumerate(self.shapes.items()):
            is_table = path[-1] == "embedding" or (path[-1] != "kernel" and index not in factors)
            if path[0] == "params" and like.ndim > 1 and is_table:
                yield path

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        layers, fixed = tuple(self._norm_layers()), tuple(self._fixed())
        momenta = tuple((_name(path), x) for path, x in self.layout.momenta.items())
        return Anatomy(
            layers,
            self._output_layer(),
            fixed=fixed,
            momenta=momenta,
            norm_inputs=self._widths,
            embeddings=tuple(self._find_embeddings()),
        )

    @functools.cached_property
    def to_logits(self) -> Callable[[jax.Array], jax.Array] | None:
        is_free = [path[0] == "params" for path in self.shapes]
        return probabilities.to_logits(self._testing, [*is_free, True])
