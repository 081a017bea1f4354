"""A fine-tuned transformer's parameters as an adapter of the PEFT library, and back."""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedfusion_jax.core.adapters import A, B
from fedfusion_jax.core.types import Path
from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations.huggingface.hub import Address
from fedfusion_jax.integrations.huggingface.transformers import Pretrained

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_EMBEDDINGS = ("tokens", "next", "positions", "types", "patches", "class_token")

Params = dict[Path, np.ndarray]


def _key(base: Pretrained, path: Path) -> str:
    factor = {A: "lora_A", B: "lora_B"}.get(path[-1])
    name = f"{base.names.layer(path)}.{factor}.weight" if factor else base.names.array(path)
    return f"base_model.model.{base.names.in_memory(name)}"


def _parted(base: Pretrained, params: Params) -> tuple[Params, Params]:
    """The factors that PEFT adds to the checkpoint's kernels, and the arrays that it replaces."""
    stock = dict(base.read(path for path in params if path[-1] not in (A, B)))
    factors: Params = {}
    whole: Params = {}
    for layer in dict.fromkeys(path[:-1] or path for path in params):
        own = {path: x for path, x in params.items() if path[: len(layer)] == layer}
        kernel, a, b = (*layer, "kernel"), own.pop((*layer, A), None), own.pop((*layer, B), None)
        is_head = layer[0] in base.names.head and layer[0] != "next"
        changed = {p for p, x in own.items() if is_head or not np.array_equal(x, stock.get(p, ()))}
        if changed and layer[0] in _EMBEDDINGS:
            raise InputError(
                f"The embedding {layer[0]} has trained, and an adapter cannot hold that. Leave it "
                f"out of --trainable."
            )
        if a is None or b is None:
            whole |= own if changed else {}
        elif changed - {kernel}:
            whole |= own | {kernel: own[kernel] + a @ b}
        else:
            if changed:  # as by FedEx-LoRA, whose change has full rank
                change = own[kernel] - stock[kernel] + a @ b
                identity = np.eye(min(change.shape), dtype=change.dtype)
                a, b = (identity, change) if len(identity) == len(change) else (change, identity)
            factors |= {(*layer, A): a, (*layer, B): b}
    return factors, whole


def to_peft(base: Pretrained, params: Params) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What goes into `CONFIG` and into `WEIGHTS`."""
    if not any(path[-1] == B for path in params):
        raise InputError("The model has no adapters to export. Train it with --lora RANK.")
    names, (factors, whole) = base.names, _parted(base, params)
    ranks = {names.in_memory(names.layer(p)): len(x) for p, x in factors.items() if p[-1] == B}
    if not ranks:
        raise InputError("Every adapted layer's bias has trained too. Narrow --trainable.")
    ((rank, _),) = collections.Counter(ranks.values()).most_common(1)
    others = {name: own for name, own in ranks.items() if own != rank}
    # PEFT keeps a head as one module, whatever layers it has.
    saved = {names.head.get(p[0], "").split(".")[0] or names.layer(p) for p in whole}
    text_task = "SEQ_CLS" if ("output", "kernel") in params else "CAUSAL_LM"
    address = Address.of(base.source) if base.source.startswith(HUB) else Address(base.source)
    config = {
        "peft_type": "LORA",
        "task_type": None if base.architecture.patches else text_task,
        "base_model_name_or_path": address.repository,
        "revision": address.revision,
        "r": rank,
        "lora_alpha": rank,
        "rank_pattern": others,
        "alpha_pattern": others,
        "target_modules": sorted(ranks),
        "modules_to_save": sorted(map(names.in_memory, saved)) or None,
        "fan_in_fan_out": names.inputs_first,
        "inference_mode": True,
    }
    tensors = {_key(base, path): np.ascontiguousarray(x.T) for path, x in factors.items()}
    return config, tensors | {_key(base, p): names.theirs(p, x) for p, x in whole.items()}


def base_of(config: Mapping[str, Any]) -> str:
    """The checkpoint that an adapter from `to_peft` is for."""
    name, revision = str(config.get("base_model_name_or_path")), config.get("revision")
    return str(Address(name, revision)) if revision else name


def from_peft(base: Pretrained, paths: list[Path], tensors: Mapping[str, np.ndarray]) -> Params:
    """The parameters at `paths`, and the factors, of the model that `to_peft` was given."""
    params = dict(base.read(paths))
    for path in paths:
        if (key := _key(base, path)) in tensors:
            params[path] = base.names.ours(path, tensors[key])
        for factor in ((*path[:-1], name) for name in (A, B) if path[-1] == "kernel"):
            if (key := _key(base, factor)) in tensors:
                params[factor] = tensors[key].T
    return params
