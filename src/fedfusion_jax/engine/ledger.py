"""What each private model has spent, and the page in a run folder that says what ε covers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.aggregators.accounting import Spending
from fedfusion_jax.engine.devices import Arrays
from fedfusion_jax.engine.inheritance import OPEN_ANCESTOR
from fedfusion_jax.engine.jobs import Job
from fedfusion_jax.files import write_text
from fedfusion_jax.migrations.privacy_3 import FULL_TAILS
from fedfusion_jax.results import privacy


def _plain(value: np.floating) -> float:
    return float(str(value))  # 1e-05, where float() gives 9.99999974738e-06


def record_of(job: Job, history: Arrays) -> dict[str, Any] | None:
    """The `privacy` of a lane's model after the rounds of `history`; None if it has none.

    It is published with the model, so it is made from the settings and the noise levels alone.
    """
    if (mechanism := job.get_mechanism()) is None:
        return None
    secret = mechanism.noise_seed is None
    own = [
        Spending(_plain(noise), job.rate, len(list(rounds)), secret)
        for noise, rounds in itertools.groupby(history["noise"])
    ]
    epsilon = _plain(history["epsilon"][-1])
    return {
        "epsilon": epsilon if math.isfinite(epsilon) else None,
        "delta": mechanism.delta,
        "private": mechanism.is_private and math.isfinite(epsilon),
        "spent": [spending._asdict() for spending in (*mechanism.earlier, *own)],
        FULL_TAILS: True,
        OPEN_ANCESTOR: bool((job.lanes[0].point.spent or {}).get(OPEN_ANCESTOR)),
    }


def write_statement(folder: Path, models: Mapping[Path, privacy.Model]) -> None:
    """Write PRIVACY.txt, for these private algorithms' models in `folder` or below it."""

    def listed(paths: Sequence[Path]) -> str:
        lines = (f"  {p.relative_to(folder).as_posix()}: {models[p].text}\n" for p in paths)
        return "".join(lines) or "  none\n"

    covered = [path for path, model in models.items() if model.record["private"]]
    text = f"Covered by ε:\n{listed(covered)}"
    if covered[1:]:
        text += (
            f"Published together, they spend {privacy.together([models[p] for p in covered])}.\n"
        )
    if others := [path for path in models if path not in covered]:
        text += f"\nNot covered:\n{listed(others)}{privacy.WHY_NOT}\n"
    text += (
        "\nNo other file is covered. Scores, losses, cohorts, label counts, reports, clients' own "
        "models\nand other algorithms' models are exact. Never share checkpoints/: with the secret "
        "there,\nthe noise can be subtracted. Delete it once you will not resume the run.\n"
    )
    write_text(folder / "PRIVACY.txt", text)
