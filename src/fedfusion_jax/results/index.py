"""Read a run folder's TOML and JSON files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fedfusion_jax.errors import InputError
from fedfusion_jax.results.layout import FORMAT_VERSION, Entry
from fedfusion_jax.results.records import Scoring
from fedfusion_jax.results.sheets import damaged


class Index(NamedTuple):
    """index.json, which says what the CSV files must hold."""

    entries: list[Entry]
    examples: dict[int, int]  # by seed
    classes: list[str]
    clients: list[str]
    sites: list[str]
    unseen: list[str]


def read_document(path: Path, parse: Callable[[str], Any] = json.loads) -> dict[str, Any]:
    """A file that has a `format_version` that this release can read."""
    try:
        document = parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise damaged(path, "it has no valid format_version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade fedfusion-jax."
        )
    return document


def read_index(path: Path) -> Index:
    index = read_document(path)
    try:
        examples = {int(seed): int(count) for seed, count in index["examples"].items()}
        index = {"sites": [], "unseen": []} | index  # format 1 has neither
        names = ([str(name) for name in index[key]] for key in Index._fields[2:])
        return Index([_entry(fields) for fields in index["records"]], examples, *names)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, f"an entry is missing or malformed: {error}") from None


def _entry(fields: dict[str, Any]) -> Entry:
    places = fields["rows"].get("weights.csv", 0) // max(fields["rounds"], 1)
    fields = {"places": places, "further": {}, "by_client": []} | fields  # format 1 has none
    main, lower_is_better, models, higher_is_better = Scoring(**fields.get("scoring", {}))
    scoring = Scoring(main, tuple(lower_is_better), models, tuple(higher_is_better))
    fields["scoring"] = scoring._asdict()
    for name, kind in Entry.__annotations__.items():
        if not isinstance(fields[name], kind):
            raise TypeError(name)
    return Entry(*(fields[name] for name in Entry._fields))
