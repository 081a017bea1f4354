"""Record timm's ResNet-18 logits, which the tests compare with ours. It needs `pip install timm`.

python -m scripts.record_timm
"""

import numpy as np
import timm
import torch

from tests.models.timm_case import LOGITS, MODEL, images

if __name__ == "__main__":
    model = timm.create_model(MODEL, pretrained=True).eval()
    mean, std = (np.array(model.pretrained_cfg[name], "f") for name in ("mean", "std"))
    with torch.no_grad():
        logits = model(torch.from_numpy((images() - mean) / std).permute(0, 3, 1, 2))
    np.save(LOGITS, logits.numpy())
