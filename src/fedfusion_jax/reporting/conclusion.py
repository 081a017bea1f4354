"""Which federated method is best, as far as the intervals show, and a sentence that says so."""

from collections.abc import Sequence
from typing import NamedTuple

from fedfusion_jax.reporting.comparison import Series, by_data, guessing
from fedfusion_jax.reporting.scales import Scale, scale_of
from fedfusion_jax.results import intervals, statistics
from fedfusion_jax.results.statistics import Estimate


class Lead(NamedTuple):
    """The federated method with the best mean on some data, and its least certain lead."""

    series: Series
    score: float
    rival: Series | None = None
    difference: Estimate | None = None
    clear: bool = False  # whether it leads every other federated method, over several seeds


def lead_of(members: Sequence[Series], comparisons: int) -> Lead | None:
    """The lead among series on the same data. One with a diverged seed is not ranked.

    No lead is clear if another seed of such a series scores at least as well as the leader.
    """
    scale = scale_of(members)
    estimates = {series: statistics.mean_score(series.records) for series in members}
    scores = {s: found.mean for s, found in estimates.items() if found and s.federated}
    if not scores:
        return None
    best = max(scores, key=lambda series: scale.sign * scores[series])
    leads = {
        other: intervals.difference(best.records, other.records, comparisons)
        for other in scores
        if other is not best
    }
    if not leads:
        return Lead(best, scores[best])

    def least(other: Series) -> tuple[float, float]:
        found = leads[other]
        ends = found.interval if found and found.interval else [-scale.sign * float("inf")]
        return min(scale.sign * end for end in ends), -scale.sign * scores[other]

    rival = min(leads, key=least)
    seeds = all(found and "seeds" in found.covers for found in leads.values())
    unranked_scores = (statistics.score(r) for s in _find_diverged(members) for r in s.records)
    is_beaten = any(x is not None and scale.sign * (x - scores[best]) >= 0 for x in unranked_scores)
    is_clear = seeds and least(rival)[0] > 0 and not is_beaten
    return Lead(best, scores[best], rival, leads[rival], is_clear)


def _find_diverged(members: Sequence[Series]) -> list[Series]:
    return [s for s in members if s.federated and statistics.count_diverged(s.records)]


def best_series(everything: Sequence[Series], comparisons: int) -> list[Series]:
    """The federated method that is clearly the best on each data, where one is."""
    leads = (lead_of(members, comparisons) for members in by_data(everything))
    return [lead.series for lead in leads if lead and lead.clear]


def conclusion(members: Sequence[Series], comparisons: int) -> str:
    """A sentence on the federated methods among series on one data, and then the yardsticks."""
    scale, lead = scale_of(members), lead_of(members, comparisons)
    if lead is None:
        return "No federated method has a score under all its seeds."
    name, score = lead.series.label, f"{scale.examples} {scale.word} of {scale.value(lead.score)}"
    diverged = [
        f"{series.label} diverged under {statistics.count_diverged(series.records)} of "
        f"{len(series.records)} seeds, and is not ranked."
        for series in _find_diverged(members)
    ]
    if lead.rival is None:
        qualifier = "that did not diverge" if diverged else "here"
        text = f"{name}, the only federated method {qualifier}, has a mean {score}."
    else:
        gap = f"{lead.rival.label} by {scale.gap(lead.difference)}" if lead.difference else ""
        text = f"No federated method is clearly the best: {name} leads with a mean {score}"
        if lead.clear:
            text = f"{name} is the best federated method, with a {score}, and differs from {gap}"
        elif not lead.difference:
            text += f", but cannot be paired with {lead.rival.label}"
        else:
            text += f", and differs from {gap}"
        covers = lead.difference.covers if lead.difference else ("seeds", "examples")
        if "seeds" not in covers:
            text += "; one seed cannot show which method is better"
        elif "examples" not in covers:
            text += "; that interval covers the seeds only"
        text += "."
    return " ".join([text, *diverged, *_yardsticks(members, lead, scale, comparisons)])


def _yardsticks(members: Sequence[Series], lead: Lead, scale: Scale, comparisons: int) -> list[str]:
    sentences = []
    for other in (s for s in members if not s.federated and s.run is lead.series.run):
        if gap := intervals.difference(lead.series.records, other.records, comparisons):
            sentences.append(f"It differs from {other.label} by {scale.gap(gap)}.")
    if (guess := guessing(lead.series.run).get(f"test_{scale.name}")) is not None:
        doubt = ", which is as good" * (scale.sign * (lead.score - guess) < 1e-6)
        sentences.append(f"Guessing scores {scale.value(guess)}{doubt}.")
    return sentences
