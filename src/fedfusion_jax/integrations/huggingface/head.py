"""Convert an output layer to the order and the units in which PEFT reports it."""

import numpy as np

from fedfusion_jax.data.encoding.target import TargetScale
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.huggingface.peft import Params
from fedfusion_jax.integrations.huggingface.transformers import Pretrained

_KERNEL, _BIAS, _NORM_BIAS = ("output", "kernel"), ("output", "bias"), ("norm", "bias")
_TOLERANCE = 1e-4  # in standard deviations of the target


def choose_output_order(base: Pretrained, class_names: tuple[str, ...]) -> list[int]:
    """Return the index in `class_names` of each exported output.

    A class that the checkpoint's `id2label` names keeps its index there. The others fill the
    remaining indices in order.
    """
    indices = range(len(class_names))
    matched = dict(zip(base.match_labels(class_names), indices, strict=True))
    matched = {output: index for output, index in matched.items() if output in indices}
    unmatched = iter(sorted(set(indices) - set(matched.values())))
    return [matched[output] if output in matched else next(unmatched) for output in indices]


def permute_outputs(params: Params, order: list[int]) -> Params:
    """Return `params` in which output `i` is the former output `order[i]`."""
    return params | {path: params[path][..., order] for path in (_KERNEL, _BIAS) if path in params}


def fold_target_scale(params: Params, target: TargetScale) -> Params:
    """Return `params` whose outputs are in the target's units.

    Raises:
      InputError: if no parameter of the network can represent the conversion.
    """
    advice = (
        "Export with --standardised and convert the outputs yourself, or use `fedfusion predict`."
    )
    if target.squashed:
        raise InputError(
            f"A private regression outputs the standardised value asinh(target), and a linear "
            f"output layer cannot invert that. {advice}"
        )
    mean, scale = np.array(target.mean), np.array(target.scale)
    folded = {_KERNEL: params[_KERNEL] * scale}
    if _BIAS in params:
        folded[_BIAS] = params[_BIAS] * scale + mean
    else:
        remainder = np.broadcast_to(mean, folded[_KERNEL].shape[1:])
        if _NORM_BIAS in params:  # GPT-2's last LayerNorm directly precedes the output layer
            shift = np.linalg.lstsq(folded[_KERNEL].T, remainder)[0]
            folded[_NORM_BIAS] = params[_NORM_BIAS] + shift
            remainder = remainder - shift @ folded[_KERNEL]
        if (np.abs(remainder) > _TOLERANCE * scale).any():
            raise InputError(
                f"The model outputs standardised values, and its output layer has no bias that "
                f"could add the target's mean ({', '.join(f'{x:g}' for x in mean)}). {advice}"
            )
    return params | {path: values.astype(np.float32) for path, values in folded.items()}
