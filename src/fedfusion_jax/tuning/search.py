"""Which trials come next, which of them go on past a stop, and which one wins."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from fedfusion_jax.tuning.ranges import Choices, Ranges, Values, nearest, position, value_at

COMPLETE, PRUNED, DIVERGED = "complete", "pruned", "diverged"
_KEPT, _LEAST_KEPT = 0.25, 2  # at each stop


@dataclasses.dataclass
class Trial:
    """One choice of an algorithm's options, and how it did on held-out data."""

    values: Values
    scores: list[float] = dataclasses.field(default_factory=list)  # at each stop, and at the end
    by_point: dict[str, float] = dataclasses.field(default_factory=dict)  # the latest score's parts
    state: str = PRUNED

    def to_optuna(self, ranges: Ranges) -> FrozenTrial:
        """As Optuna keeps it. One that diverged has no score, so it ranks below all others."""
        return optuna.trial.create_trial(
            state=TrialState.COMPLETE if self.state == COMPLETE else TrialState.PRUNED,
            value=self.scores[-1] if self.state == COMPLETE else None,
            params=self.values,
            distributions=dict(ranges),
            intermediate_values={} if self.state == DIVERGED else dict(enumerate(self.scores)),
            user_attrs=dataclasses.asdict(self),
        )


def best(trials: Sequence[Trial], sign: int) -> int | None:
    """The number of the best of those that got furthest; `sign` is 1 if higher is better."""
    scored = [number for number, trial in enumerate(trials) if trial.state != DIVERGED]
    return max(
        scored, key=lambda n: (len(trials[n].scores), sign * trials[n].scores[-1]), default=None
    )


def promoted(batch: Sequence[Trial], earlier: Sequence[Trial], stop: int, sign: int) -> list[bool]:
    """For each of `batch`, whether it is in the best quarter of all that have come to this stop."""
    peers = [t for t in (*earlier, *batch) if t.state != DIVERGED and len(t.scores) > stop]
    peers.sort(key=lambda trial: -sign * trial.scores[stop])
    kept = peers[: max(_LEAST_KEPT, math.ceil(_KEPT * len(peers)))]
    return [any(trial is other for other in kept) for trial in batch]


def spread(ranges: Ranges, usual: Values, count: int) -> list[Values]:
    """The `usual` values, and then others that cover each range evenly, as a Latin hypercube.

    An option's values depend on its name and range alone, so all algorithms try the same rates.
    """
    columns = {}
    for name, allowed in ranges.items():
        first = nearest(allowed, usual.get(name))
        if isinstance(allowed, Choices):
            cycle, start = allowed.choices, allowed.choices.index(first)
            others = [cycle[(start + step) % len(cycle)] for step in range(1, count)]
        else:
            places = (np.arange(count) + 0.5) / count
            places = np.delete(places, np.abs(places - position(allowed, first) + 1e-6).argmin())
            others = [nearest(allowed, value_at(allowed, place)) for place in places.tolist()]
        order = np.random.default_rng(zlib.crc32(name.encode())).permutation(count - 1)
        columns[name] = [first, *(others[place] for place in order)]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def propose(ranges: Ranges, done: Sequence[Trial], count: int, sign: int) -> list[Values]:
    """The next trials by Optuna's TPE. They depend on `done` alone, so a resumed study repeats."""
    sampler = optuna.samplers.TPESampler(
        seed=len(done), n_startup_trials=0, multivariate=True, constant_liar=True
    )
    study = optuna.create_study(direction=direction(sign), sampler=sampler)
    study.add_trials([trial.to_optuna(ranges) for trial in done])
    asked = [study.ask(dict(ranges)).params for _ in range(count)]
    return [{name: nearest(ranges[name], values[name]) for name in ranges} for values in asked]


def direction(sign: int) -> Any:
    return "maximize" if sign > 0 else "minimize"
