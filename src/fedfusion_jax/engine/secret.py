"""A run folder's secret, from which each private algorithm, seed and point derives its own."""

import hmac
import os
from pathlib import Path

import numpy as np

from fedfusion_jax.core.chacha import WORDS
from fedfusion_jax.engine.folder import MAY_CHANGE
from fedfusion_jax.engine.jobs import Job, Lane
from fedfusion_jax.files import atomic_write
from fedfusion_jax.settings.config import FIELDS

_BYTES = 4 * WORDS


def _folder_secret(out: Path) -> bytes:
    """The one that `out` keeps, or a new one. Losing it only gives later rounds other noise."""
    path = out / "checkpoints" / "secret"
    if not path.exists() or path.stat().st_size != _BYTES:
        with atomic_write(path, mode=0o600) as file:
            file.write(os.urandom(_BYTES))
    return path.read_bytes()


def lane_secrets(out: Path, job: Job) -> np.ndarray:
    """`(lanes, WORDS)`. They depend on the settings too, as a copy of `out` may be given others."""
    secret = _folder_secret(out)

    def derived(lane: Lane) -> np.ndarray:
        config = lane.point.config
        settings = [getattr(config, name) for name in FIELDS if name not in MAY_CHANGE]
        options = sorted(config.options[job.spec].items())
        text = ascii((job.spec, lane.point.name, lane.seed, settings, options))
        return np.frombuffer(hmac.digest(secret, text.encode(), "sha256"), "<u4")

    return np.stack([derived(lane) for lane in job.lanes])
