"""Each site's scores alone, federated and pooled, and whether federating is worth it there."""

from collections.abc import Sequence
from typing import NamedTuple

from fedfusion_jax.reporting.comparison import Series
from fedfusion_jax.reporting.details import alike_seeds
from fedfusion_jax.reporting.scales import Scale
from fedfusion_jax.results import intervals
from fedfusion_jax.results.statistics import Estimate

WAYS = ("alone", "federated", "pooled")


class Answer(NamedTuple):
    """One site's scores in each of the `WAYS`, and its gain: federated minus alone."""

    scores: list[Estimate | None]
    gain: Estimate | None
    guessing: float
    verdict: str  # yes, no, unclear or unknown

    def sentence(self, scale: Scale) -> str:
        """Whether federating is worth it for the site."""
        alone, federated, _ = self.scores
        if not (self.gain and self.gain.interval and alone and federated):
            return "Unknown: it has too few test examples, never trains, or a run diverged."
        opening = {"yes": "Yes", "no": "No", "unclear": "Too close to call"}[self.verdict]
        text = (
            f"{opening}: its {scale.word} is {scale.value(federated.mean)} federated and "
            f"{scale.value(alone.mean)} alone, a change of {scale.gap(self.gain)}."
        )
        if max(scale.sign * (x.mean - self.guessing) for x in (alone, federated)) < 1e-6:
            text += f" Neither beats guessing, which scores {scale.value(self.guessing)}."
        return text


def answers(ways: Sequence[Series], scale: Scale) -> list[Answer]:
    """Each client's answer, over the seeds that gave it the same examples."""
    seeds = alike_seeds(ways)
    records = [[r for r in series.records if r.seed in seeds] for series in ways]
    run, found = ways[0].run, []
    for client, name in enumerate(run.client_names):
        own = [[] if name in run.unseen_clients else records[0], *records[1:]]
        gain = intervals.difference(own[1], own[0], client=client)
        verdict = "unknown"
        if gain and gain.interval:
            low, high = sorted(scale.sign * end for end in gain.interval)
            verdict = "yes" if low > 0 else "no" if high < 0 else "unclear"
        scores = [intervals.score(each, client) for each in own]
        found.append(Answer(scores, gain, records[0][0].by_client["guessing"][client], verdict))
    return found
