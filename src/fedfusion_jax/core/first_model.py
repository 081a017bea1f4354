"""A first model that was trained elsewhere, checked against the one that is to be trained."""

import jax.numpy as jnp
from flax import traverse_util

from fedfusion_jax.core import adapters, trees
from fedfusion_jax.core.types import Anatomy, Path, Variables
from fedfusion_jax.errors import InputError, warn


def _is_adapter(path: Path) -> bool:
    """Whether the array changes no output until it has trained."""
    return path[-1] in (adapters.A, adapters.B) or path[0] == adapters.RESIDUALS


def _some(names: list[str]) -> str:
    return names[0] + f" and {len(names) - 1} more" * (len(names) > 1)


def adopt(fresh: Variables, start: Variables, anatomy: Anatomy) -> Variables:
    """`fresh` with the values of `start`, which may lack only adapters and the output layer."""
    if not hasattr(start, "keys") or "params" not in start:
        raise InputError(
            "A first model has Flax's layout, as in {'params': ..., 'batch_stats': ...}. "
            "For a file or a run folder, pass ff.read_variables(path)."
        )
    start = adapters.with_residuals(start)
    own = {"/".join(path): path for path in traverse_util.flatten_dict(fresh)}
    given = {"/".join(map(str, p)): v for p, v in traverse_util.flatten_dict(start).items()}
    shapes = {name: trees.at(fresh, path).shape for name, path in own.items()}
    differing = [
        name for name in own if name not in given or jnp.shape(given[name]) != shapes[name]
    ]

    head = ["/".join(path) for path in anatomy.output_layer or ()]
    fits = all(jnp.shape(given[name])[:-1] == shapes[name][:-1] for name in head if name in given)
    new = head if fits and set(head) <= set(differing) else []
    new = new + [name for name in own if name not in given and _is_adapter(own[name])]
    advice = "Use the model, and the options, that it was trained with."
    missing = [name for name in own if name not in given and name not in new]
    extra = [name for name in given if name not in own]
    faults = [
        f"{verb} {_some(n)}" for verb, n in (("lacks", missing), ("has the extra", extra)) if n
    ]
    if faults:
        raise InputError(f"The first model {' and '.join(faults)}. {advice}")
    # The output layer's bias may have any width, so it is never the cause.
    for name in sorted(set(differing) - set(new), key=lambda n: (n in head, -len(shapes[n]), n)):
        raise InputError(
            f"In the first model {name} has shape {jnp.shape(given[name])}, but this model needs "
            f"{shapes[name]}. {advice}"
        )
    if head and head[0] in new:
        warn(
            f"The first model has no output layer of width {shapes[head[0]][-1]}, so the layer "
            f"{'/'.join(own[head[0]][1:-1])} starts fresh. Make sure that it trains."
        )
    kept = {path: given[name] for name, path in own.items() if name not in new}
    leaves = {path: jnp.array(value, trees.at(fresh, path).dtype) for path, value in kept.items()}
    return trees.with_leaves(fresh, leaves)
