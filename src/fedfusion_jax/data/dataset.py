"""A labelled data set in host memory, before it is dealt to clients."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fedfusion_jax.data import splits
from fedfusion_jax.data.checks import whole_number
from fedfusion_jax.data.encoding.stored import Encoding, Layout
from fedfusion_jax.data.encoding.target import TargetScale
from fedfusion_jax.data.study import CLASSIFICATION
from fedfusion_jax.data.windows import separated
from fedfusion_jax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Training and test examples. `load` and `from_arrays` build one.

    Features are uint8 pixels (divided by 255 on the device), int32 token ids or other integers,
    or float32. Do not change the arrays in place: `federate` keeps their device copies.

    For multilabel, `y` is float32 (examples, labels) of 0 and 1. For regression it is float32
    (examples,) or (examples, targets), in its own units. For next-token it is int32, like `x` and
    one step on, and 0 is padding. `class_names` always names the outputs that a model needs.
    """

    x: np.ndarray  # (examples, ...); images are (examples, height, width, channels)
    y: np.ndarray  # (examples,) int32 indices into class_names
    x_test: np.ndarray
    y_test: np.ndarray
    class_names: tuple[str, ...]
    client: np.ndarray | None = None  # (examples,) int32 indices into client_names
    client_test: np.ndarray | None = None  # -1 where the client is not known
    client_names: tuple[str, ...] = ()
    vocabulary_size: int | None = None  # for text; id 0 is padding
    notes: tuple[str, ...] = ()  # what a run should tell its user
    encoder: Callable[[Any], np.ndarray] | None = None  # see `encode`
    task: str = CLASSIFICATION
    unseen_clients: tuple[str, ...] = ()  # those of client_names that have test examples only
    group: np.ndarray | None = None  # (examples,) integers; a group stays on one side of a split
    group_test: np.ndarray | None = None
    time: np.ndarray | None = None  # (examples,); a split holds out each client's latest
    may_overlap: bool = False  # whether a split looks for overlapping windows of one text
    target: TargetScale | None = None  # this and the rest are parts of `encoding`
    label_threshold: float | None = None
    layout: Layout | None = None
    private: bool = False

    @property
    def encoding(self) -> Encoding | None:
        """How the examples were encoded, to store with a model; None if that is not known."""
        if not dataclasses.is_dataclass(self.encoder):
            return None
        return Encoding(
            self.encoder,
            self.task,
            self.class_names,
            self.target,
            self.label_threshold,
            self.layout,
            self.private,
        )

    @property
    def classes(self) -> int:
        return len(self.class_names)

    @property
    def input_names(self) -> tuple[str, ...]:
        """A table's features, or the token of each id; none for other data."""
        return getattr(self.encoder, "names", ())

    @property
    def strata(self) -> np.ndarray:
        """Each training example's class, or 0 for every example if the task has no classes."""
        return self.y if self.task == CLASSIFICATION else np.zeros(len(self.y), np.int32)

    def __repr__(self) -> str:
        outputs = "classes" if self.task == CLASSIFICATION else f"outputs for {self.task}"
        return (
            f"Dataset({len(self.y)} training and {len(self.y_test)} test examples, "
            f"{self.x.dtype}{list(self.x.shape[1:])}, {self.classes} {outputs})"
        )

    def with_note(self, note: str) -> "Dataset":
        return dataclasses.replace(self, notes=(*self.notes, note))

    def with_features(
        self, x: np.ndarray, x_test: np.ndarray, notes: Iterable[str] = (), **fields: Any
    ) -> "Dataset":
        """The same examples, encoded. `notes` say how."""
        return dataclasses.replace(self, x=x, x_test=x_test, notes=(*notes, *self.notes), **fields)

    def with_unseen_clients(self) -> "Dataset":
        """The same, with every client that has only test examples counted as unseen."""
        if self.client is None or self.client_test is None:
            return self
        unseen = np.setdiff1d(self.client_test[self.client_test >= 0], self.client)
        names = {*self.unseen_clients, *(self.client_names[at] for at in unseen)}
        return dataclasses.replace(
            self, unseen_clients=tuple(name for name in self.client_names if name in names)
        )

    def encode(self, raw: Any) -> np.ndarray:
        """New raw examples as rows like those of `x`, for prediction.

        `raw` has the form of the source: an array, a list of sentences, a list of image files, or
        for a table a file, a data frame or a list of dictionaries from column name to value.
        """
        return np.asarray(raw, self.x.dtype) if self.encoder is None else self.encoder(raw)

    def fingerprint(self) -> str:
        """A hash of the examples and names: the same for the same data, wherever it came from."""
        digest = hashlib.sha256()
        digest.update(ascii((self.class_names, self.client_names, self.vocabulary_size)).encode())
        if self.task != CLASSIFICATION:
            digest.update(self.task.encode())
        if self.target:
            digest.update(b"squashed" if self.target.squashed else b"standardised")
        for array in (self.x, self.y, self.x_test, self.y_test, self.client, self.client_test):
            if array is None:
                digest.update(b"absent")
            else:
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:32]

    def validation_split(self, examples_or_fraction: float, seed: int = 0) -> "Dataset":
        """A data set for tuning, whose test set is a stratified part of this one's training set."""
        examples = examples_or_fraction
        if 0 < examples < 1:
            examples = max(1, round(examples * len(self.y)))
        most = len(self.y) - len(np.unique(self.strata))
        if not 1 <= examples <= most or examples != int(examples):
            raise InputError(
                f"Cannot hold out {examples_or_fraction} of {len(self.y)} training examples for "
                f"validation. Give a fraction between 0 and 1, or a count from 1 to {most}."
            )
        seed = whole_number("The seed", seed, least=0)
        if not self.private:
            held = splits.held_out(self, int(examples), seed)
        elif examples_or_fraction < 1 or self.client is None:
            share = examples_or_fraction if examples_or_fraction < 1 else examples / len(self.y)
            held = splits.held_out_privately(self, share, seed + 1)
        else:  # an equal number from each client, as the others' sizes are private
            shares = examples / len(self.client_names) / np.bincount(self.client)[self.client]
            held = splits.held_out_privately(self, np.minimum(shares, 0.5), seed + 1)
        data = self.tested_on(held)
        data = data.with_note(
            f"Scores are on {len(data.y_test)} training examples held out for validation."
        )
        return data if self.group is None else data.with_unseen_clients()

    def tested_on(self, held: np.ndarray, among: np.ndarray | slice = slice(None)) -> "Dataset":
        """`split(held)`, without those `among` the examples that would tie its sides together."""
        held, dropped = held.copy(), np.zeros_like(held)
        client = None if self.client is None else self.client[among]
        if self.time is not None and self.group is not None:
            parts = splits.apart_in_time(self.group[among], client, held[among], self.private)
            held[among], dropped[among] = parts
        if self.may_overlap:
            whole = self.x if self.y.ndim == 1 else np.column_stack([self.x, self.y[:, -1]])
            tested, overlapping = separated(whole[among], client, held[among], self.private)
            held[among], dropped[among] = tested, dropped[among] | overlapping
        if not dropped.any():
            return self.split(held)
        what = "overlap held-out text" if self.may_overlap else "would put a group on both sides"
        data = self.split(dropped).split(held[~dropped])
        return data.with_note(f"{dropped.sum()} examples {what}, and are not used.")

    def split(self, held: np.ndarray) -> "Dataset":
        """A data set whose test set is the training examples that `held` marks."""
        return dataclasses.replace(
            self,
            x=self.x[~held],
            y=self.y[~held],
            x_test=self.x[held],
            y_test=self.y[held],
            group=None if self.group is None else self.group[~held],
            group_test=None if self.group is None else self.group[held],
            time=None if self.time is None else self.time[~held],
            client=None if self.client is None else self.client[~held],
            client_test=None if self.client is None else self.client[held],
        )
