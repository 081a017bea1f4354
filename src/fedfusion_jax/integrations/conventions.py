"""Find layers by the names that PyTorch, Keras and Flax give their tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fedfusion_jax.core.types import NormLayer
from fedfusion_jax.errors import InputError
from fedfusion_jax.fusion.settings import KINDS
from fedfusion_jax.integrations.clients import Spec

LayerChoice = str | Mapping[str, str]
"""A layer's name, or its tensors' names under the keys `mean`, `variance`, `shift` and `scale`."""

_KIND_OF = {
    **dict.fromkeys(("running_mean", "moving_mean", "mean"), "mean"),
    **dict.fromkeys(("running_var", "moving_variance", "var"), "variance"),
    **dict.fromkeys(("bias", "beta"), "shift"),
    **dict.fromkeys(("weight", "gamma", "scale"), "scale"),
}
# Flax keeps one layer in two collections, and TensorFlow appends ":0".
_NAME = re.compile(r"(?:(?:params|batch_stats)[./])?(?:(.*)[./])?(.*?)(?::\d+)?", re.DOTALL)
_SOUNDS_LIKE_NORM = re.compile(r"(norm[^./]*|(^|[./_])(ln|bn|gn)(_?\d+|_f)?)$", re.IGNORECASE)


def find_norm_layers(
    specs: Mapping[str, Spec], chosen: Sequence[LayerChoice] | None = None
) -> tuple[NormLayer, ...]:
    """The `chosen` layers, or else all that can be recognised. Each path is one tensor's name."""
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(specs):  # so that the order within a file changes nothing
        parts = _NAME.fullmatch(name)
        assert parts
        modules[parts[1] or ""][parts[2]] = name

    if chosen is not None:
        choices = [chosen] if isinstance(chosen, str | Mapping) else chosen
        layers = [_chosen_layer(choice, modules, specs) for choice in choices]
    else:
        layers = [
            _layer(name, _by_kind(tensors))
            for name, tensors in sorted(modules.items())
            if _is_norm(name, tensors, specs)
        ]
    if not layers:
        raise InputError(
            f"FedFusion infers the clients' distributions from their normalisation layers, and "
            f"none was recognised among {_some(specs)}. If the model has BatchNorm, GroupNorm or "
            f"LayerNorm, name its tensors: --norm-layers mean=A,variance=B,shift=C,scale=D, or in "
            f'Python norm_layers=[{{"mean": "A", ...}}].'
        )
    return tuple(layers)


def find_output_layer(
    specs: Mapping[str, Spec], chosen: Sequence[str] | None = None
) -> tuple[str, ...]:
    """The names of a bias and its kernel: those `chosen`, or else the last dense layer's."""
    if chosen is None:
        pairs = [
            (bias, kernel)
            for bias in specs
            for kernel in (bias.replace("bias", name) for name in ("weight", "kernel"))
            if kernel != bias and kernel in specs and len(specs[kernel].shape) == 2
        ]
        chosen = pairs[-1] if pairs else None
    ranks = [len(specs[name].shape) if name in specs else 0 for name in chosen or ()]
    if chosen is None or ranks not in ([], [1, 2]):
        raise InputError(
            f"The last dense layer was not found among {_some(specs)}. Name its tensors as "
            f"output_layer=(bias, kernel), or give output_layer=() if the task has no classes."
        )
    return tuple(chosen)


def _by_kind(tensors: Mapping[str, str]) -> dict[str, str]:
    return {_KIND_OF[leaf]: name for leaf, name in tensors.items() if leaf in _KIND_OF}


def _layer(name: str, by_kind: Mapping[str, str]) -> NormLayer:
    return NormLayer(name, **{k: (by_kind[k],) if k in by_kind else None for k in KINDS})


def _is_norm(name: str, tensors: Mapping[str, str], specs: Mapping[str, Spec]) -> bool:
    by_kind = _by_kind(tensors)
    shapes = {specs[tensor].shape for tensor in by_kind.values()}
    if len(shapes) != 1:  # a dense or convolutional layer's weight and bias differ in shape
        return False
    shape = shapes.pop()
    if not shape or 0 in shape:
        return False
    if {"mean", "variance"} <= by_kind.keys():
        return True
    if len(by_kind) < len(tensors):  # a kernel, say
        return False
    # A lone vector may be RMSNorm's or PReLU's, and only the layer's name can tell.
    lone = len(shape) == 1 and bool(_SOUNDS_LIKE_NORM.search(name))
    return lone or {"shift", "scale"} <= by_kind.keys()


def _chosen_layer(
    choice: LayerChoice, modules: Mapping[str, Mapping[str, str]], specs: Mapping[str, Spec]
) -> NormLayer:
    if isinstance(choice, str):
        by_kind = _by_kind(modules.get(choice, {}))
        if not by_kind:
            known = [name for name, tensors in modules.items() if _by_kind(tensors)]
            raise InputError(
                f"There is no layer {choice!r} with tensors of the usual names; there are "
                f"{_some(known)}. Name one of them, or give the tensors' own names as "
                f"{', '.join(KINDS)}."
            )
        return _layer(choice, by_kind)
    if not choice or not set(choice) <= set(KINDS):
        raise InputError(f"A layer's tensors are some of {', '.join(KINDS)}, not {list(choice)}.")
    for kind, name in choice.items():
        if name not in specs:
            raise InputError(f"There is no tensor {name!r} to be the {kind} among {_some(specs)}.")
    return _layer("+".join(choice.values()), choice)


def _some(names: Sequence[str] | Mapping[str, Spec]) -> str:
    shown = ", ".join(map(repr, list(names)[:6])) or "none"
    return shown + f" and {len(names) - 6} more" * (len(names) > 6)
