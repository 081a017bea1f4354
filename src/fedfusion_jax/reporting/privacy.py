"""ε as the tables show it."""

from collections.abc import Sequence

from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations.privacy_3 import is_guarantee
from fedfusion_jax.reporting.comparison import Series
from fedfusion_jax.reporting.scales import NOTHING
from fedfusion_jax.results import privacy, statistics


def only_simulated(series: Series) -> bool:
    """Whether it has an ε that is no guarantee."""
    spent = statistics.cost(series.records, "epsilon")
    entries = series.run.summary.get("privacy", ())
    has_guarantee = all(is_guarantee(e) for e in entries if e["algorithm"] == series.algorithm)
    return spent is not None and not (has_guarantee and privacy.is_private(series.records))


def epsilon_cell(series: Series) -> str:
    """The ε of each one of its models, marked if that is no guarantee."""
    if (spent := statistics.cost(series.records, "epsilon")) is None:
        return NOTHING
    return privacy.epsilon_text(spent) + f" ({privacy.NOT_PRIVATE})" * only_simulated(series)


def privacy_notes(everything: Sequence[Series]) -> list[str]:
    """What publishing all the private models would spend, and why any other is not private."""
    models = privacy.private_models(list(dict.fromkeys(series.run for series in everything)))
    notes = []
    if models[1:]:
        try:
            total = privacy.together(models)
        except InputError:  # the accountant is an extra, and a report is often made elsewhere
            total = "more than any one; the extra fedfusion-jax[privacy] works out how much"
        notes.append(f"Published together, the {len(models)} private models spend {total}.")
    if any(map(only_simulated, everything)):
        notes.append(f"Not private: ε is only what was simulated. {privacy.WHY_NOT}")
    return notes
