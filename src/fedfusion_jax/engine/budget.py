"""Keeping a run within its `epsilon=`, and raising that when the run is resumed."""

import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fedfusion_jax.engine.jobs import Job
from fedfusion_jax.errors import InputError
from fedfusion_jax.results.privacy import epsilon_text
from fedfusion_jax.settings import specs
from fedfusion_jax.settings.algorithms import PLANNED_AS

_MARGIN = 1 + 2e-6  # so that the ε that is offered is enough


def raises(new: str, old: str) -> bool:
    """Whether the two algorithms are the same, but for a larger epsilon in `new`."""
    (name, now), (old_name, before) = specs.split(new), specs.split(old)
    budget, old_budget = now.pop("epsilon", None), before.pop("epsilon", None)
    if not (isinstance(budget, int | float) and isinstance(old_budget, int | float)):
        return False
    return (name, now) == (old_name, before) and budget > old_budget


def with_raised_budgets(
    settings: Mapping[str, Any], algorithms: Sequence[str], saved: Mapping[str, Any]
) -> dict[str, Any]:
    """`settings`, in which each algorithm that raises a `saved` one's epsilon takes its place."""
    options, before = dict(settings.get("options", {})), saved.get("algorithm", ())
    for new, old in zip(algorithms, [before] if isinstance(before, str) else before, strict=False):
        if raises(new, old):
            options[new] = {PLANNED_AS: old} | saved.get("options", {}).get(old, {})
    return {**settings, "options": options}


def require_budgets(jobs: Sequence[Job], is_finished: Callable[[Job], bool]) -> None:
    """Refuse to go on with a job whose last round would be past its epsilon."""
    needed: dict[str, float] = {}
    for job in jobs:
        mechanism = job.get_mechanism()
        spent = mechanism and mechanism.overspent(job.rate, job.config.rounds)
        if spent and not is_finished(job):  # an earlier release let a run pass it
            needed[job.spec] = max(spent * _MARGIN, needed.get(job.spec, 0))
    if not needed:
        return
    spec, config = next(iter(needed)), jobs[0].config
    raised = [
        _with_epsilon(each, needed[each]) if each in needed else each for each in config.algorithm
    ]
    fix = f"To spend that, add --algorithm {shlex.join(raised)}"
    if raised == list(config.algorithm):
        fix = "To spend that, raise epsilon where the algorithm is defined."
    raise InputError(
        f"So many rounds of {spec} would spend ε = {epsilon_text(needed[spec])}, which is past its "
        f"budget. Give fewer --rounds. {fix}"
    )


def _with_epsilon(spec: str, epsilon: float) -> str:
    return re.sub(r"(?<=[:,])\s*epsilon\s*=[^,]*", f"epsilon={epsilon_text(epsilon)}", spec)
