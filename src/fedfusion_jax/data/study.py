"""What is predicted and who is tested on, whatever the source. It imports nothing heavy."""

import dataclasses
import math
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING, Any

from fedfusion_jax.errors import InputError, require_count, suggest

if TYPE_CHECKING:
    from fedfusion_jax.data.encoding import Encoding

CLASSIFICATION, MULTILABEL, REGRESSION, NEXT_TOKEN = TASKS = (
    "classification",
    "multilabel",
    "regression",
    "next-token",
)
FILL, DROP, REFUSE = MISSING = ("fill", "drop", "refuse")
TEST_FRACTION = 0.2
MAX_FOLDS = 20
SEQUENCE_LENGTH = 80


@dataclasses.dataclass(frozen=True)
class Study:
    """The arguments that `load` and `from_arrays` share."""

    task: str = CLASSIFICATION
    test_fraction: float | None = None
    holdout_clients: Any = ()  # one name or several, which become a tuple
    label_threshold: float | None = None
    sequence_length: int | None = None
    classes: Any = ()  # likewise
    private: bool = False  # whether no client's examples may shape the encoding, or another's split
    encoding: "Encoding | None" = None  # to use, and not to fit
    public: bool = False  # whether the data is only read to fit an encoding on
    format_2: bool = False  # whether to split and encode as the run folders of formats 1 and 2 did
    folds: int | None = None
    fold: int | None = None  # the one that is tested on, from 1
    preprocessor: Any = None  # a pretrained model's `Tokenizer` or `ImageEncoder`
    lenient: bool = False  # whether to guess at ambiguous input, as earlier releases did
    from_table: bool = False  # whether the labels are cells, where -1 has no conventional meaning

    @property
    def strict(self) -> bool:
        """Whether ambiguous input is rejected."""
        return not (self.lenient or self.format_2)

    def stored(self, kind: type) -> Any:
        """The given encoding's encoder of inputs or else the preprocessor, if of this kind."""
        offered = self.encoding and self.encoding.inputs, self.preprocessor
        return next((each for each in offered if isinstance(each, kind)), None)

    def __post_init__(self) -> None:
        for name in ("holdout_clients", "classes"):
            object.__setattr__(self, name, names_in(getattr(self, name)))
        if self.task not in TASKS:
            raise InputError(f"There is no task {self.task!r}. {suggest(str(self.task), TASKS)}")
        if self.test_fraction is not None and not _between(0, self.test_fraction, 1):
            raise InputError(
                f"test_fraction must be above 0 and below 1, not {self.test_fraction!r}."
            )
        if self.folds is not None or self.fold is not None:
            check_folds(self.folds, self.fold)
            if self.test_fraction is not None:
                raise InputError("With folds, every example is tested on. Leave out test_fraction.")
        if self.label_threshold is not None:
            if not _between(-math.inf, self.label_threshold, math.inf):
                raise InputError(f"label_threshold must be a number, not {self.label_threshold!r}.")
            if self.task not in (CLASSIFICATION, MULTILABEL):
                raise InputError(f"label_threshold cannot apply to {self.task}. Leave it out.")
        if self.classes and (self.task in (REGRESSION, NEXT_TOKEN) or self.label_threshold):
            raise InputError("classes applies only where labels have names. Leave it out.")
        if len(set(self.classes)) < len(self.classes) or len(self.classes) == 1:
            raise InputError(f"classes needs two names or more, each once, not {self.classes}.")
        if self.sequence_length is not None:
            require_count("sequence_length", self.sequence_length)
            if self.task != NEXT_TOKEN and not hasattr(self.preprocessor, "length"):
                raise InputError(
                    "sequence_length needs the task next-token, or a pretrained model of text. "
                    "Leave it out."
                )


def check_folds(folds: Any, fold: Any) -> None:
    """Refuse a fold that is not one of so many."""
    if folds not in range(2, MAX_FOLDS + 1):
        raise InputError(f"folds must be one number from 2 to {MAX_FOLDS}, not {folds!r}.")
    if fold not in range(1, folds + 1):
        raise InputError(f"fold must be from 1 to {folds}, the number of folds, not {fold!r}.")


def names_in(given: Any) -> tuple[str, ...]:
    """One name, several or None, as a tuple of strings."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return tuple(map(str, given))
    return () if given is None else (str(given),)


def _between(low: float, value: Any, high: float) -> bool:
    return isinstance(value, Real) and low < float(value) < high
