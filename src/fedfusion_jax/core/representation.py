"""The input of a model's output layer, read without changing the model."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Anatomy, Path, Tree, Variables
from fedfusion_jax.errors import InputError


def output_layer(anatomy: Anatomy, reader: str) -> tuple[Path, ...]:
    """Return `anatomy.output_layer`, or raise an error that names `reader` if there is none."""
    if anatomy.output_layer is None:
        raise InputError(
            f"{reader} reads the model's output layer, and found none that trains and has a "
            f"`kernel`. End the model with such a dense layer."
        )
    return anatomy.output_layer


def get_output_bias(anatomy: Anatomy) -> Path | None:
    """Return the path of the output layer's bias, or None if there is no such bias."""
    return next(iter((anatomy.output_layer or ())[:-1]), None)


def require_output_bias(anatomy: Anatomy, reader: str) -> tuple[Path, Path]:
    """Return the paths of the output bias and kernel, or raise an error that names `reader`."""
    kernel = output_layer(anatomy, reader)[-1]
    if (bias := get_output_bias(anatomy)) is None:
        raise InputError(
            f"{reader} needs a bias in the model's output layer, and {'/'.join(kernel[1:-1])} has "
            f"none. Build that layer with use_bias=True, or choose another method."
        )
    return bias, kernel


def representation(
    run: Callable[[Variables], tuple[jax.Array, Tree]],
    variables: Variables,
    layer: tuple[Path, ...],
) -> tuple[jax.Array, Tree]:
    """`(batch, features)` that the output `layer` is given, and the second result of `run`.

    `run(variables)` returns the model's outputs first. An output's derivative by its column of the
    kernel is that input, times its derivative by the bias, if any. Only the last layer is
    differentiated, so this costs about one forward pass.
    """

    def first_output(arrays: list[jax.Array]) -> tuple[jax.Array, Tree]:
        outputs, rest = run(trees.with_leaves(variables, dict(zip(layer, arrays, strict=True))))
        return outputs.reshape(len(outputs), -1)[:, 0], rest

    arrays = jax.lax.stop_gradient([trees.at(variables, path) for path in layer])
    (*bias, kernel), rest = jax.jacrev(first_output, has_aux=True)(arrays)
    factor = jnp.where(bias[0][:, :1] == 0, 1, bias[0][:, :1]) if bias else 1
    return kernel[..., 0].reshape(len(kernel), -1) / factor, rest
