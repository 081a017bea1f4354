"""How a metric is named and written, and which way is better."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fedfusion_jax.errors import InputError
from fedfusion_jax.reporting.comparison import Series, scored_on
from fedfusion_jax.results.statistics import Estimate

NOTHING = "n/a"

_WORDS = {
    "balanced_accuracy": "balanced accuracy",
    "calibration_error": "calibration error",
    "auc": "AUC",
    "f1": "F1",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
}


class Scale(NamedTuple):
    """One metric, named without `test_`."""

    name: str
    lower_is_better: bool = False
    examples: str = "test"  # or "validation", or "test or validation"

    @property
    def word(self) -> str:
        return _WORDS.get(self.name, self.name)

    @property
    def sign(self) -> int:
        """The direction in which it gets better."""
        return -1 if self.lower_is_better else 1

    @property
    def factor(self) -> int:
        """Accuracies are shown in per cent."""
        return 100 if self.name in ("accuracy", "balanced_accuracy") else 1

    def title(self, form: str = "{}") -> str:
        """`form` with the metric in it, as a heading with the unit. Validation is always named."""
        text = form.format(
            f"validation {self.word}" if self.examples == "validation" else self.word
        )
        own = text == self.name and self.name not in ("accuracy", "loss", "perplexity")
        return (text if own else text[0].upper() + text[1:]) + " (%)" * (self.factor > 1)

    @property
    def axis(self) -> str:
        return self.title("{}" if self.examples == "validation" else self.examples + " {}")

    def number(self, value: float) -> str:
        if not math.isfinite(value):
            return NOTHING
        return f"{100 * value:.1f}" if self.factor > 1 else digits(value, 4)

    def value(self, value: float) -> str:
        """A number with its unit."""
        return self.number(value) + "%" * (self.factor > 1)

    def text(self, estimate: Estimate | None) -> str:
        """Mean ± standard deviation."""
        if estimate is None or estimate.std is None:
            return self.number(estimate.mean) if estimate else NOTHING
        mean = self.number(estimate.mean)
        form = ".2g" if "e" in mean or mean == "0" else f".{len(mean.partition('.')[2])}f"
        return f"{mean} ± {self.factor * estimate.std:{form}}"

    def difference(self, value: float) -> str:
        if self.factor > 1:
            return f"{round(100 * value, 1) + 0.0:+.1f}"  # adding 0.0 turns -0.0 into 0.0
        return "+" * (value >= 0) + digits(value + 0.0, 2)

    def interval(self, estimate: Estimate) -> str:
        """That of a difference."""
        return (
            "[{}, {}]".format(*map(self.difference, estimate.interval)) if estimate.interval else ""
        )

    def gap(self, estimate: Estimate) -> str:
        """A difference in a sentence, such as `+1.2 points [-0.3, +2.7]`."""
        unit = " points" * (self.factor > 1)
        return f"{self.difference(estimate.mean)}{unit} {self.interval(estimate)}".rstrip()


def digits(value: float, count: int = 3) -> str:
    """So many significant digits, or all before the point."""
    if 10 ** (count - 1) <= abs(value) < 1e9:
        return f"{value:.0f}"
    return f"{value:#.{count}g}".rstrip(".") if value else "0"


def scale_of(everything: Sequence[Series], name: str | None = None) -> Scale:
    """The scale of the metric `name`, or else of the main metric, which they must share."""
    mains = sorted({series.scoring.main for series in everything}) or ["accuracy"]
    if name is None and len(mains) > 1:
        raise InputError(
            f"These runs have different tasks, scored by {' and '.join(mains)}. Report on each "
            f"apart, or choose a metric that they share with --metric."
        )
    name = name or mains[0]
    lower = any(name in series.scoring.lower_is_better for series in everything)
    examples = sorted({scored_on(series.run) for series in everything})
    return Scale(name, lower, " or ".join(examples) or "test")


def bytes_text(count: float | None) -> str:
    """Such as `12.3 MB`."""
    if count is None:
        return NOTHING
    power = min(int(math.log10(max(count, 1)) // 3), 5)
    return f"{digits(count / 1000**power, 3)} {('B', 'kB', 'MB', 'GB', 'TB', 'PB')[power]}"
