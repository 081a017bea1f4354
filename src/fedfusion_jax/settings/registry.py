"""Every name that the command line knows, and the public function that it stands for.

A function's optional arguments are the name's options. Reading this module imports nothing heavy.
"""

import operator
from collections.abc import Mapping
from typing import Any

import fedfusion_jax
from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError, suggest
from fedfusion_jax.settings.plugins import is_plugin, load_plugin

ALGORITHMS = {
    "fedavg": "fedavg",
    "fedfusion": "fedfusion",
    "fedfusion-plus": "fedfusion_plus",
    "fedfusion-auto": "fedfusion_auto",
    "fedfusion-personal": "fedfusion_personal",
    "fedprox": "fedprox",
    "scaffold": "scaffold",
    "fednova": "fednova",
    "fedavgm": "fedavgm",
    "fedadam": "fedadam",
    "fedyogi": "fedyogi",
    "fedbn": "fedbn",
    "median": "median",
    "trimmed-mean": "trimmed_mean",
    "krum": "krum",
    "dp-fedavg": "dp_fedavg",
    "fedbuff": "fedbuff",
    "fedasync": "fedasync",
    "ffa-lora": "ffa_lora",
    "fedex-lora": "fedex_lora",
    "ditto": "ditto",
    "fedper": "fedper",
    "fedrep": "fedrep",
    "apfl": "apfl",
    "ifca": "ifca",
    "finetune": "finetune",
    "local": "local",
    "centralized": "centralized",
    "oracle": "oracle",
}

PARTS: dict[str, dict[str, str]] = {
    "sampler": {
        "uniform": "samplers.uniform",
        "poisson": "samplers.poisson",
        "power-of-choice": "samplers.power_of_choice",
        "clustered": "samplers.clustered",
        "balanced": "samplers.balanced",
    },
    "client": {
        "fedprox": "clients.proximal",
        "scaffold": "clients.control_variates",
        "fednova": "clients.normalised_steps",
        "logit-adjusted": "clients.logit_adjusted",
        "fedlc": "clients.calibrated_logits",
        "short-steps": "clients.short_steps",
        "feddyn": "clients.dynamic_regulariser",
        "moon": "clients.contrastive",
    },
    "uplink": {},
    "compress": {name: f"uplinks.{name}" for name in ("quantize", "topk", "sign")},
    "aggregator": {
        "fedavg": "aggregators.mean",
        "discounted": "aggregators.discounted",
        "fedfusion": "aggregators.fusion",
        "balanced": "aggregators.balanced",
        "covering": "aggregators.covering",
        "oracle": "aggregators.oracle",
        "median": "aggregators.median",
        "trimmed-mean": "aggregators.trimmed_mean",
        "krum": "aggregators.krum",
        "geometric-median": "aggregators.geometric_median",
        "centered-clip": "aggregators.centered_clip",
    },
    "server": {
        "fedavgm": "servers.momentum",
        "fedadam": "servers.adam",
        "fedyogi": "servers.yogi",
        "muon": "servers.muon",
    },
    "timing": {name: f"timing.{name}" for name in ("deadline", "asynchronous")},
    "calibrate": {
        "head": "servers.refitted_head",
    },
}

IMPLIED = {
    "server_momentum": ("server", "fedavgm"),
    "mu": ("client", "fedprox"),
    "deadline": ("timing", "deadline"),
    "over_select": ("timing", "deadline"),
    "concurrency": ("timing", "asynchronous"),
}
"""Options that bring in their part, if the algorithm does not have them itself."""

MODELS = {
    "linear": "models.Linear",
    "mlp": "models.MLP",
    "cnn": "models.CNN",
    "lenet": "models.LeNet",
    "cnn4": "models.CNN4",
    "resnet18": "models.ResNet18",
    "resnet18-imagenet": "models.ImageNetResNet18",
    "densenet121": "models.DenseNet121",
    "mobilenetv2": "models.MobileNetV2",
    "bilstm": "models.BiLSTM",
    "transformer": "models.Transformer",
}

AUGMENTATIONS = {
    "crop": "augment.crop",
    "flip": "augment.flip",
    "crop-flip": "augment.crop_and_flip",
}

ATTACKS = {
    name: f"attacks.{name.replace('-', '_')}"
    for name in ("label-flip", "random-labels", "sign-flip", "noise", "alie", "ipm", "mimic")
}


def plain(name: str) -> str:
    """What the spellings of one name have in common."""
    return name.lower().replace("_", "-")


def look_up(kind: str, name: str, known: Mapping[str, str]) -> Any:
    """The object that `name` stands for: one of `known`, or a user's `file.py:name`."""
    if is_plugin(name):
        return load_plugin(name)
    if plain(name) not in known:
        others = ["file.py:name", *[f"{HUB}OWNER/NAME"] * (kind == "model")]
        hint = suggest(name, [*known, *others])
        raise InputError(f"There is no {kind} {name!r}. {hint}")
    return operator.attrgetter(known[plain(name)])(fedfusion_jax)
