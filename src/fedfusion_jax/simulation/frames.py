"""A history as a pandas frame."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import pandas as pd

from fedfusion_jax.errors import InputError


def history_frame(history: Any, axes: Sequence[str]) -> pd.DataFrame:
    """A row for each round, and a column for each entry of `history` that has one number a round.

    `axes` names the leading axes that `jax.vmap` added; by default they are `run`, `run_2`, ...
    """
    shape = np.shape(history.round) or (1,)
    names = [axes] if isinstance(axes, str) else list(axes)
    names = names or [f"run_{at + 1}" if at else "run" for at in range(len(shape) - 1)]
    if len(names) != len(shape) - 1:
        raise InputError(
            f"This history has {len(shape) - 1} axes before its rounds, not {len(names)}. "
            "Give one name for each vmap, the outermost first."
        )
    fields = dict(vars(history))
    report = fields.pop("report")
    fields |= fields.pop("metrics")
    for path, values in jax.tree.leaves_with_path(report):
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        fields[f"reported_{name}" if name in (*fields, *names) else name] = values
    columns = dict(zip(names, np.indices(shape), strict=False))
    columns |= {name: x for name, x in fields.items() if np.shape(x) == np.shape(history.round)}
    return pd.DataFrame({name: np.ravel(np.asarray(x)) for name, x in columns.items()})
