"""Parts that decide what a client does. `chain` joins several."""

from fedfusion_jax.clients.contrastive import contrastive
from fedfusion_jax.clients.control_variates import control_variates
from fedfusion_jax.clients.dynamic import dynamic_regulariser
from fedfusion_jax.clients.hooks import chain
from fedfusion_jax.clients.logits import calibrated_logits, logit_adjusted
from fedfusion_jax.clients.normalised_steps import normalised_steps
from fedfusion_jax.clients.proximal import proximal
from fedfusion_jax.clients.short_steps import short_steps

__all__ = [
    "calibrated_logits",
    "chain",
    "contrastive",
    "control_variates",
    "dynamic_regulariser",
    "logit_adjusted",
    "normalised_steps",
    "proximal",
    "short_steps",
]
