"""An encoding, and its form as JSON data."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedfusion_jax.data.encoding.target import TargetScale
from fedfusion_jax.errors import InputError
from fedfusion_jax.textfiles import key

# The only classes that a stored encoding can name. Arrow and Pillow load slowly, so each module
# is imported when it is needed. Saved models hold these names and those of the classes' fields.
_MODULES = {
    **dict.fromkeys(["Encoding", "Layout", "Notation"], "encoding.stored"),
    **dict.fromkeys(["TableEncoder", "Numeric", "Indicators"], "encoding.table"),
    "Unfitted": "encoding.unfitted",
    "TargetScale": "encoding.target",
    "ArrayEncoder": "encoding.arrays",
    "ImageEncoder": "encoding.images",
    "PixelForm": "pixels",
    "TextEncoder": "text",
    "Tokenizer": "encoding.tokenizer",
    "TokenIds": "token_ids",
}


@dataclasses.dataclass(frozen=True)
class Notation:
    """How a table is written, where its files do not show it."""

    header: tuple[str, ...] = ()  # for files that have none
    missing_values: tuple[str, ...] = ()
    decimal: str | None = None  # for numbers that can be read either way
    by_cell: bool = False  # under privacy, no cell is read in the light of other rows
    units: tuple[tuple[str, str], ...] = ()  # each numeric column's key, and its sign or ""
    assumed_marks: tuple[tuple[str, str], ...] = ()  # columns of only 1,234 and the like, by key


@dataclasses.dataclass(frozen=True)
class Layout:
    """The columns of a table that have a part other than that of a feature."""

    labels: tuple[str, ...] = ()
    id: str | None = None
    client: str | None = None
    example: str | None = None  # the column whose cells are whole examples, such as images
    notation: Notation = Notation()

    def in_plain_spelling(self, ids: Sequence[str]) -> "Layout":
        """The same, whatever the order and the spelling of the columns in the first site's file."""
        client, example = (name and key(name) for name in (self.client, self.example))
        id = min(map(key, ids), default=None)
        return Layout(tuple(map(key, self.labels)), id, client, example, self.notation)


@dataclasses.dataclass(frozen=True)
class Rows:
    """New examples, in the order in which they were given."""

    x: np.ndarray
    ids: np.ndarray  # the cells of an id column, the files of images, or numbers from 1
    id_name: str
    y: np.ndarray | None  # like `Dataset.y`, or None if the examples have no labels
    labelled: np.ndarray  # (examples,) bool: whether `y` holds a label that the model knows
    outside: dict[str, np.ndarray]  # by column, the rows far outside the training range
    unknown: dict[str, np.ndarray]  # by column, the rows of a category that training never saw
    clients: np.ndarray | None = None  # each row's site, if the table names them
    endings: np.ndarray | None = None  # for next-token, like `x` but up to each example's end
    # By column, the rows whose number was filled in, though no training row lacked one.
    filled: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Encoding:
    """All that is needed, beside a model, to predict from raw examples."""

    inputs: Any  # a TableEncoder, TextEncoder, Tokenizer, TokenIds, ImageEncoder or ArrayEncoder
    task: str
    classes: tuple[str, ...] = dataclasses.field(repr=False)  # the names of the outputs
    target: TargetScale | None = None
    label_threshold: float | None = None
    layout: Layout | None = None  # if the examples came from a table
    private: bool = False  # whether it is the same without any one client's examples

    def read(self, raw: Any) -> Rows:
        """Raw examples as model inputs, with their ids and any labels.

        `raw` is the path of a file or a folder, a data frame, an array, or a list of dictionaries,
        sentences or image files.
        """
        from fedfusion_jax.data.encoding.rows import read_rows  # imports Arrow

        return read_rows(self, raw)

    def to_json(self) -> dict[str, Any]:
        """The encoding as dictionaries, lists, strings and numbers."""
        return _plain(self)

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "Encoding":
        """The encoding that `to_json` gave `data` for."""
        try:
            return _built({**data, "type": "Encoding"})
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"The model's encoding is damaged, or is that of a later release ({error!r}). "
                "Copy the model again, or upgrade fedfusion-jax."
            ) from None


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {f.name: _plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
        return {"type": type(value).__name__, **fields}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    if isinstance(value, np.dtype):
        return value.name
    return value.item() if isinstance(value, np.generic) else value


def _built(value: Any) -> Any:
    if isinstance(value, dict):
        module = importlib.import_module(f"fedfusion_jax.data.{_MODULES[value['type']]}")
        fields = {name: _built(field) for name, field in value.items() if name != "type"}
        return getattr(module, value["type"])(**fields)
    return tuple(map(_built, value)) if isinstance(value, list) else value
