"""The images on which `scripts/record_timm.py` recorded timm's logits."""

from pathlib import Path

import numpy as np

MODEL = "resnet18.a1_in1k"
LOGITS = Path(__file__).with_name("timm_logits.npy")


def images():
    """Two of 224×201 coloured ripples. The odd width shows a padding on the wrong side."""
    image, row, column, colour = np.mgrid[1:3, :224, :201, 1:4]
    return (np.sin(image * row * column / 900 + colour * column / 17) / 2 + 0.5).astype("f")
