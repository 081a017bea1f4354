"""Parts that decide what leaves a client."""

from fedfusion_jax.uplinks.chain import chain
from fedfusion_jax.uplinks.compressors import quantize, sign, topk

__all__ = ["chain", "quantize", "sign", "topk"]
