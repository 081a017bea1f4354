"""Whether a record's ε is a guarantee, and the ε of publishing several models together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedfusion_jax.migrations.privacy_3 import is_guarantee
from fedfusion_jax.results.records import Record, Run

NOT_PRIVATE = "not private"
WHY_NOT = (
    "The noise is repeatable (noise_seed), absent (noise=0) or truncated (a run that an earlier "
    "release began), or the first model is not known to be private or public."
)


def epsilon_text(epsilon: float) -> str:
    """ε rounded up to two decimals, so that it claims no more privacy than there is."""
    return f"{math.ceil(epsilon * 100 * (1 - 1e-6)) / 100:.2f}" if math.isfinite(epsilon) else "∞"


def is_private(records: Iterable[Record]) -> bool:
    """Whether every round of them says that it was private. Those of formats 1 and 2 do not."""
    return all("private" in r.history and (r.history["private"] == 1).all() for r in records)


class Model(NamedTuple):
    """A private algorithm's model under one seed."""

    record: Mapping[str, Any]  # its `privacy`: epsilon, delta, private, and all that it has spent
    inherited: int = 0  # how many of those spendings are its first model's
    first_model: str = ""  # a digest of that

    @property
    def text(self) -> str:
        epsilon = math.inf if self.record["epsilon"] is None else self.record["epsilon"]
        text = f"ε = {epsilon_text(epsilon)} at δ = {self.record['delta']:.3g}"
        return text if self.record["private"] else f"{text}, {NOT_PRIVATE}"


def together(models: Sequence[Model]) -> str:
    """The ε of all of them, at the smallest δ. A first model that they share counts once."""
    from fedfusion_jax.aggregators import accounting  # imports JAX

    first = {model.first_model: model.record["spent"][: model.inherited] for model in models}
    own = [model.record["spent"][model.inherited :] for model in models]
    spent = [accounting.Spending(**each) for part in (*first.values(), *own) for each in part]
    delta = min(model.record["delta"] for model in models)
    return f"ε = {epsilon_text(accounting.total_epsilon(spent, delta))} at δ = {delta:.3g}"


def private_models(runs: Sequence[Run]) -> list[Model]:
    """The runs' models that ε covers. One that started from another of them has only its own."""
    by_run = {
        run.folder.resolve(): [
            Model(entry, entry["inherited"], entry["first_model"])
            for entry in run.summary.get("privacy", ())
            if is_guarantee(entry)
        ]
        for run in runs
    }

    def counted(model: Model, start: Path) -> Model:
        spent = model.record["spent"]
        sources = (m for folder, own in by_run.items() if start.is_relative_to(folder) for m in own)
        if any(source.record["spent"] == spent[: model.inherited] for source in sources):
            return Model({**model.record, "spent": spent[model.inherited :]})
        return model

    return [
        counted(model, Path(run.config.get("init_from", "")))
        for run in runs
        for model in by_run[run.folder.resolve()]
    ]
