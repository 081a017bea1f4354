"""Checkpoints of version 0.3 and earlier, whose states and histories lack some current arrays."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

_STARTS_AT_ZERO = (":aggregator:reference_loss", ":target:class_shares")
_MUON_NORM = r"(state:server:server:.*optimizer):norms:(.+)"


def upgrade_state(arrays: Arrays, expected: Mapping[str, Any]) -> Arrays:
    """Return `arrays` with those that are missing, given the `expected` shapes and types by name.

    Muon used to orthogonalise embeddings and output layers without a bias. They now take Adam's
    step, whose second moment starts as that of a unit vector spread evenly over the array.
    """
    upgraded = dict(arrays)
    for name in expected.keys() - arrays.keys():
        if name.endswith(_STARTS_AT_ZERO):
            upgraded[name] = np.zeros(expected[name].shape, expected[name].dtype)
    for name in arrays.keys() - expected.keys():
        match = re.fullmatch(_MUON_NORM, name)
        if match and (moment := f"{match[1]}:squares:{match[2]}") in expected:
            like, run_count = expected[moment], upgraded.pop(name).size
            upgraded[moment] = np.full(like.shape, run_count / like.size, like.dtype)
    return upgraded


def upgrade_history(history: Arrays, checkpoint: Arrays) -> Arrays:
    """Return `history` with the client accuracies of an algorithm with a target marked as adjusted.

    They were measured with each client's class shares, so the plain ones are unknown.
    """
    has_target = "state:server:server:target:wanted" in checkpoint
    if not has_target or "client_adjusted_accuracy_mean" in history:
        return history
    upgraded = dict(history)
    for summary in ("weighted", "mean", "worst"):
        scores = history[f"client_accuracy_{summary}"]
        upgraded[f"client_adjusted_accuracy_{summary}"] = scores
        upgraded[f"client_accuracy_{summary}"] = np.full_like(scores, np.nan)
    return upgraded
