"""Where LoRA keeps its arrays. Beside a layer's `kernel` W, its factors make it W + AB."""

from flax import traverse_util

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import Path, Variables

A, B = "lora_a", "lora_b"
"""`(inputs, rank)` and `(rank, outputs)`, named as in Flax's own LoRA layers."""
RESIDUALS = "residuals"
"""The collection in which FedEx-LoRA keeps what is to be added to the arrays of `params`."""


def layers_in(variables: Variables) -> list[Path]:
    """The layers that have adapters, without `params`."""
    return sorted(p[:-1] for p in traverse_util.flatten_dict(variables["params"]) if p[-1] == A)


def with_residuals(variables: Variables) -> Variables:
    """The same model, with any residuals added to its kernels."""
    if RESIDUALS not in variables:
        return variables
    rest = dict(variables)
    residuals = traverse_util.flatten_dict({"params": rest.pop(RESIDUALS)})
    return trees.with_leaves(rest, {p: trees.at(rest, p) + x for p, x in residuals.items()})
