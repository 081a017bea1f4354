"""How a module treats the batch axis: whether it couples examples, and the losses that it sows."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core.coupling import PROBE_BATCH_SIZES, find_coupling, resize_batch
from fedfusion_jax.core.types import SOWN_LOSSES, Anatomy, Path, Tree
from fedfusion_jax.errors import InputError
from fedfusion_jax.models import dataflow
from fedfusion_jax.models.batch_norm import Batch
from fedfusion_jax.models.inspection import Flat, Inspection, nested
from fedfusion_jax.models.network import BATCH_MASK

_BATCH_SIZE = PROBE_BATCH_SIZES[0]


class BatchAnalysis:
    """Traces the module of `inspection` on batches like `x`, without running it."""

    def __init__(self, inspection: Inspection, x: jax.ShapeDtypeStruct) -> None:
        self._inspection, self._x = inspection, resize_batch(x, _BATCH_SIZE)

    def _train(self, flat: Flat, x: jax.Array) -> tuple[Tree, Tree, Tree]:
        """Return the sown losses, the outputs and the written variables of a training step.

        Flax's BatchNorm layers mask the padding themselves, so they run in inference mode here.
        """
        inspection = self._inspection
        norm_paths = {path[1:-1] for path in inspection.statistics}
        batch = Batch(jnp.ones(len(x), bool), inspection.layout, held=norm_paths)
        outputs, updated = inspection.network.train(nested(flat), x, batch, jax.random.key(0))
        losses, arrays = updated.pop(SOWN_LOSSES, {}), traverse_util.flatten_dict(updated)
        return losses, outputs, [arrays.get(path) for path in sorted(inspection.written)]

    def _create_variables(self) -> Flat:
        return {path: jnp.zeros(x.shape, x.dtype) for path, x in self._inspection.shapes.items()}

    @functools.cached_property
    def _loss_shapes(self) -> dict[str, Tree]:
        return jax.eval_shape(self._train, self._inspection.shapes, self._x)[0]

    @functools.cached_property
    def anatomy(self) -> Anatomy:
        """The inspection's anatomy, with the errors and the parameters that sown losses train."""
        anatomy, trained_paths = self._inspection.anatomy, self._find_loss_parameters()
        fixed = tuple(path for path in anatomy.fixed if path not in trained_paths)
        return anatomy._replace(fixed=fixed, errors=tuple(self._find_errors()))

    def sum_losses(self, losses: dict[str, Tree], batch_size: int) -> jax.Array:
        """Return each example's total of the sown `losses`, as a `(batch_size,)` array.

        A value without a batch axis is added to every example, and so once to the batch's mean.
        """
        total = jnp.zeros(batch_size)
        for name, values in losses.items():
            shapes = [like.shape for like in jax.tree.leaves(self._loss_shapes[name])]
            for value, shape in zip(jax.tree.leaves(values), shapes, strict=True):
                batch_axes = [axis for axis, size in enumerate(shape) if size % _BATCH_SIZE == 0]
                if [shape[axis] for axis in batch_axes] not in ([], [_BATCH_SIZE]):
                    raise InputError(
                        f"The sown loss {name} has shape {jnp.shape(value)} for a batch of "
                        f"{batch_size} examples. Sow a scalar, or one value for each example."
                    )
                total += jnp.sum(value, [x for x in range(len(shape)) if x not in batch_axes])
        return total

    def _find_loss_parameters(self) -> set[Path]:
        """Return the paths of the parameters that the gradient of a sown loss reaches."""
        shapes = self._inspection.shapes
        if not self._inspection.network.sows_losses:
            return set()
        jaxpr = jax.make_jaxpr(lambda *given: self.sum_losses(self._train(*given)[0], _BATCH_SIZE))(
            shapes, self._x
        )
        paths = sorted(shapes)
        candidates = [
            index
            for index, path in enumerate(paths)
            if path[0] == "params" and jnp.issubdtype(shapes[path].dtype, jnp.inexact)
        ]
        return {paths[index] for index in dataflow.inputs_with_gradient(jaxpr, candidates)}

    def _find_errors(self) -> Iterator[str]:
        """Yield a message for each reason why training the module would give a wrong result."""
        network = self._inspection.network
        if coupling := find_coupling(
            lambda x: network.predict(nested(self._create_variables()), x), self._x
        ):
            yield (
                f"In inference mode the model couples the examples of a batch ({coupling}), so "
                f"its predictions would depend on the batch and on its padding. Use running "
                f"statistics in inference mode, or treat each example independently."
            )
        coupling = find_coupling(lambda x: self._train(self._create_variables(), x), self._x)
        if coupling and not network.takes_batch_mask:
            yield (
                f"In training mode the model couples the examples of a batch ({coupling}), so "
                f"it would count the padding of a short batch. Give its __call__ a parameter "
                f"`{BATCH_MASK}`, and exclude the rows where that is false. Sow a loss as one "
                f"value for each example, without the mean."
            )
        for name in sorted(network.untrained_losses):
            yield (
                f"The model sows {name}, which would not be trained. To add it to the loss, sow it "
                f"into the collection 'losses', and list that in any lifted transform's axes. If "
                f"it is only a diagnostic, remove 'loss' from its name."
            )
