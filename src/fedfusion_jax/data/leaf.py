"""The JSON files of the LEAF benchmark, in which each user is a client."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedfusion_jax.data.arrays import build
from fedfusion_jax.data.checks import read_text
from fedfusion_jax.data.dataset import Dataset
from fedfusion_jax.data.folders import DataFile
from fedfusion_jax.data.study import NEXT_TOKEN, Study
from fedfusion_jax.errors import InputError

_FEMNIST = (28, 28, 1)


def load_leaf(source: Path, files: Sequence[DataFile], study: Study) -> Dataset:
    notes: list[str] = []
    arrays: dict[str, Any] = {}
    for file in files:
        suffix = "_test" if file.test else ""
        for user, x, y in _users(file.path, notes):
            arrays.setdefault(f"x{suffix}", []).extend(map(_example, x))
            arrays.setdefault(f"y{suffix}", []).extend(y)
            arrays.setdefault(f"client{suffix}", []).extend([user] * len(x))
    if not arrays.get("x"):
        raise InputError(f"{source} has no user with training examples. Generate it again.")
    first = arrays["x"][0]
    if isinstance(first, str) and first.lower().endswith((".jpg", ".png")):
        raise InputError(
            f"{source} names image files, such as {first}, and does not hold them. "
            "Lay them out as USER/CLASS/image, and load that folder."
        )
    if isinstance(first, str) and study.task != NEXT_TOKEN and " " in arrays["y"]:
        raise InputError(f"The labels in {source} are the next character. Use --task next-token.")
    if study.task != NEXT_TOKEN and all(_is_femnist(arrays[n]) for n in arrays if n[0] == "x"):
        arrays |= {n: [np.reshape(row, _FEMNIST) for row in arrays[n]] for n in arrays if "x" in n}
        notes.append("Rows of 784 numbers are read as FEMNIST's images of 28×28.")
    try:
        data = build(study, **arrays)
    except InputError as error:
        raise InputError(f"{source}{_with_user(str(error), arrays)}") from None
    return data.with_features(data.x, data.x_test, notes)


def _users(path: Path, notes: list[str]) -> Iterator[tuple[str, list, list]]:
    try:
        content = json.loads(unicodedata.normalize("NFC", read_text(path, notes)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is truncated or not JSON ({error}). Copy it again.") from None
    if not isinstance(content, dict) or not isinstance(content.get("user_data"), dict):
        raise InputError(
            f"{path} is not in LEAF's layout, which is "
            '{"user_data": {"USER": {"x": [...], "y": [...]}}}. Save a table as CSV instead.'
        )
    users, counts = content.get("users"), content.get("num_samples")
    promised = {}
    if isinstance(users, list) and isinstance(counts, list):
        promised = dict(zip(map(str, users), counts, strict=False))
    for user in dict.fromkeys([*promised, *content["user_data"]]):
        examples = content["user_data"].get(user)
        x, y = (examples.get(name) if isinstance(examples, dict) else None for name in "xy")
        if not (isinstance(x, list) and isinstance(y, list)):
            raise InputError(f"{path}: user {user!r} has no lists x and y in user_data. Add them.")
        if not len(x) == len(y) == promised.get(user, len(x)):
            raise InputError(
                f"{path}: user {user!r} has {len(x)} examples and {len(y)} labels, and "
                f"num_samples says {promised.get(user)!r}. Generate the file again."
            )
        yield user, x, y


def _with_user(message: str, arrays: dict[str, Any]) -> str:
    """`message`, with the example that it names counted among those of its own user."""
    if not (place := re.match(r"([xy])(_test)?\[(\d+)", message)):
        return f": {message}"
    users, row = arrays[f"client{place[2] or ''}"], int(place[3])
    own = f"{place[1]}[{users[:row].count(users[row])}{message[place.end() :]}"
    return f", {'test ' * bool(place[2])}user {users[row]!r}: {own}"


def _example(x: Any) -> Any:
    """Sent140 keeps a tweet after its id, date, query and user."""
    is_tweet = isinstance(x, list) and len(x) == 5 and isinstance(x[-1], str)
    return x[-1] if is_tweet else x


def _is_femnist(rows: list) -> bool:
    return all(isinstance(row, list) and len(row) == 784 for row in rows)
