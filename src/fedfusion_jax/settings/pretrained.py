"""Whether a run's model is a pretrained transformer, and the defaults that then change."""

import os
from collections.abc import Mapping
from typing import Any

from fedfusion_jax.defaults import HUB
from fedfusion_jax.settings.plugins import is_plugin
from fedfusion_jax.settings.registry import MODELS, plain

OPTIMIZER, LORA_RATE, WHOLE_RATE = "adamw", 0.001, 0.00005
DEPENDENT = ("optimizer", "lr")


def is_pretrained(model: str) -> bool:
    """Whether the name is an address on the Hugging Face Hub, or a folder's."""
    if is_plugin(model) or plain(model) in MODELS:
        return False
    is_path = os.sep in model and not model.endswith(".py")
    return model.startswith(HUB) or is_path or os.path.isdir(model)  # noqa: PTH112 (never raises)


def defaults_for(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `DEPENDENT` settings. The usual ones would undo the model's training."""
    if not is_pretrained(settings.get("model", "mlp")) or settings.get("optimizer") == "sgd":
        return {}
    return {"optimizer": OPTIMIZER, "lr": LORA_RATE if settings.get("lora") else WHOLE_RATE}
