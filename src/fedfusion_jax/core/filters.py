"""Path filters, which say which arrays train and which stay on the client."""

from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core import trees
from fedfusion_jax.core.types import SOWN_LOSSES, Anatomy, Frozen, Model, NormLayer, Path, Variables
from fedfusion_jax.errors import InputError

Filter = Callable[[Variables, Anatomy], Iterable[Path]]
"""`(variables, anatomy) -> paths`"""

FilterLike = Filter | str | Sequence[Filter | str]
"""A filter, a pattern such as `"output"` or `"*/bias"`, or a list of them."""


def _matching(pattern: str, variables: Variables) -> list[Path]:
    names = {path: "/".join(path[1:]) for path in traverse_util.flatten_dict(variables)}
    found = [path for path, name in names.items() if fnmatchcase(f"{name}/", f"{pattern}/*")]
    if not found:
        raise InputError(
            f"The pattern {pattern!r} matches none of the model's arrays. Write it like one of "
            f"{', '.join(list(names.values())[-6:])}, or as a layer's name; * matches anything."
        )
    return found


def as_filter(given: FilterLike) -> Filter:
    """The filter of all the arrays that any of `given` selects."""
    items = [given] if isinstance(given, str) or callable(given) else given

    def select(variables: Variables, anatomy: Anatomy) -> set[Path]:
        found = (f(variables, anatomy) if callable(f) else _matching(f, variables) for f in items)
        return {path for paths in found for path in paths}

    return select


def resolve(
    variables: Variables, anatomy: Anatomy, trainable: Filter | None, local: Filter | None
) -> Anatomy:
    """`anatomy` with the filters' paths, and without the arrays that do not train.

    A normalisation layer of which `trainable` selects nothing keeps its statistics too.
    """
    params = set(traverse_util.flatten_dict({"params": variables["params"]}))
    fixed = set(anatomy.fixed)
    if params and params <= fixed:
        raise InputError(
            "No gradient reaches the model's parameters, so nothing would train. Look for a "
            "stop_gradient, or a rounding, after the last layer."
        )
    if trainable:
        chosen = set(trainable(variables, anatomy))
        idle = (layer for layer in anatomy.norm_layers if chosen.isdisjoint(layer.paths))
        fixed |= (params - chosen) | {path for layer in idle for path in layer.statistics}
        if params <= fixed:
            raise InputError("trainable selects no parameter, so nothing would train. Widen it.")
    layers = [
        NormLayer(name, *(None if path in fixed else path for path in paths))
        for name, *paths in anatomy.norm_layers
    ]
    running = {layer.name for layer in layers if layer.statistics}
    return anatomy._replace(
        norm_layers=tuple(layer for layer in layers if layer.paths),
        norm_inputs=tuple(entry for entry in anatomy.norm_inputs if entry[0] not in running),
        output_layer=None if fixed & set(anatomy.output_layer or ()) else anatomy.output_layer,
        local=tuple(sorted(set(local(variables, anatomy)) - fixed)) if local else (),
        fixed=tuple(sorted(fixed)),
    )


def set_aside(model: Model, variables: Variables, anatomy: Anatomy) -> tuple[Model, Variables]:
    """The arrays that move, and a model that takes only those and holds the others itself."""
    if not anatomy.fixed:
        return model, variables
    fixed = set(anatomy.fixed)
    flat = {p: x for p, x in traverse_util.flatten_dict(variables).items() if p not in fixed}
    statistics = tuple(path for path in anatomy.fixed if path[0] == "batch_stats")

    def train(own: Variables, x: Any, mask: Any, key: Any, frozen: Frozen | None) -> Any:
        if statistics:
            frozen = (frozen or Frozen(jnp.array(False), {}))._replace(fixed=statistics)
        outputs, changed = model.train(own | trees.overlay(variables, own), x, mask, key, frozen)
        updated = trees.overlay({name: own[name] for name in own if name in changed}, changed)
        return outputs, updated | {name: changed[name] for name in changed.keys() & {SOWN_LOSSES}}

    def predict(own: Variables, x: Any) -> Any:
        return model.predict(trees.overlay(variables, own), x)

    moving = {"params": {}, "batch_stats": {}, **traverse_util.unflatten_dict(flat)}
    return model._replace(train=train, predict=predict), moving
