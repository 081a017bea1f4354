"""The privacy that a run inherits from its first model.

A model without a privacy record counts as public only if it is published on the Hugging Face Hub,
if the user declares it so, or if its training data can be loaded again and shares no example with
this run's data.
"""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedfusion_jax.aggregators.accounting import Spending
from fedfusion_jax.data import Dataset
from fedfusion_jax.data.similarity import has_shared_examples
from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError, suppress_warnings, warn
from fedfusion_jax.files import write_text
from fedfusion_jax.integrations.pretrained import encoding_in, read_header
from fedfusion_jax.migrations import folders_3, privacy_3
from fedfusion_jax.results.index import read_document
from fedfusion_jax.results.sheets import damaged
from fedfusion_jax.settings import building
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.toml import read_settings

Record = Mapping[str, Any]
OPEN_ANCESTOR = "open_ancestor"
"""The key of a record whose model began from one that was trained without privacy on other data."""
_NOTHING_SPENT = {"spent": [], "private": True, privacy_3.FULL_TAILS: True}


def _find_run_directory(source: str) -> Path:
    """Return the run directory that `source` is, or that holds it under `models/`."""
    path = Path(source).expanduser().resolve()
    for directory in (path, *path.parents[:2]):
        if (directory / "summary.json").is_file() and not source.startswith(HUB):
            return directory
    raise InputError("it is not inside the directory of the run that trained it")


def _read_data_fingerprint(source: str) -> str | None:
    return read_document(_find_run_directory(source) / "summary.json").get("data_fingerprint")


def _load_training_data(source: str, header: Mapping[str, Any]) -> Dataset:
    """Load the data that the model at `source` was trained on, and verify its fingerprint."""
    run_directory = _find_run_directory(source)
    config, *_ = expand(read_settings(run_directory / "config.toml")).values()
    if config.init_from and not _is_published(config.init_from):
        raise InputError(f"it began from another model, {config.init_from}")
    encoding, is_lenient = encoding_in(header), folders_3.is_legacy_run(run_directory)
    is_private = bool(encoding and encoding.private)
    with contextlib.suppress(InputError), suppress_warnings():
        dataset = building.load_dataset(config, encoding, is_private, lenient=is_lenient)
        if dataset.fingerprint() == _read_data_fingerprint(source):
            return dataset
    raise InputError(f"its training data, {config.dataset}, has been moved or changed")


def _is_published(source: str) -> bool:
    """Return whether `source` is a Hub model that no run of this package wrote."""
    return source.startswith(HUB) and not read_header(source)


def _require_disjoint_data(source: str, header: Mapping[str, Any], dataset: Dataset) -> None:
    """Raise an `InputError` unless the model at `source` was trained on other examples."""
    earlier = _load_training_data(source, header)
    is_same_type = (earlier.x.shape[1:], earlier.x.dtype) == (dataset.x.shape[1:], dataset.x.dtype)
    if not is_same_type or (dataset.x.dtype != np.uint8 and earlier.encoder != dataset.encoder):
        raise InputError("its training data has other features, so the two cannot be compared")
    if has_shared_examples(earlier, dataset):
        raise InputError("its training data shares examples with this run's data")


def _validate_record(source: str, record: Any) -> None:
    try:
        for spending in record["spent"]:
            Spending(**spending)
    except (KeyError, TypeError):
        raise InputError(
            f"{source} has a damaged record of its ε. Restore it from a copy."
        ) from None


def inherit_privacy(
    source: str | None, dataset: Dataset, is_declared_public: bool
) -> Record | None:
    """Determine what the first model of a private run has spent on `dataset`.

    Args:
      source: the run's `init_from`.
      dataset: that run's data, under the first model's encoding.
      is_declared_public: whether all that the model learnt without privacy is declared public.

    Returns:
      A `privacy` record for `after_spending`, or None if nothing is inherited.

    Raises:
      InputError: if the first model's record is damaged.
    """
    if not source or _is_published(source):
        return None
    header = read_header(source)
    record = header.get("privacy") or _NOTHING_SPENT | {OPEN_ANCESTOR: True}
    _validate_record(source, record)
    if not privacy_3.is_guarantee(record):
        warn(f"The ε of the first model, {source}, is no guarantee, so this run is not private.")
        return record
    if is_declared_public:
        return {**record, OPEN_ANCESTOR: False}
    try:
        if not header.get("privacy"):
            _require_disjoint_data(source, header, dataset)
        elif record.get(OPEN_ANCESTOR) and _read_data_fingerprint(source) != dataset.fingerprint():
            raise InputError("it began from such a model, and this run has other data than it had")
    except InputError as error:
        warn(
            f"This run is not private: the first model, {source}, may have learnt this data "
            f"without privacy, because {str(error).rstrip('.')}. Start from a private model, or "
            f"add --init-data public if all its training data is public."
        )
        return {**record, "private": False}
    return record


def revoke_guarantee(source: str | None) -> Record:
    """Return the record for a run that began with truncated noise from the model at `source`."""
    warn(privacy_3.WARNING)
    record = (read_header(source).get("privacy") if source else None) or _NOTHING_SPENT
    return {**record, "private": False}


class ResumedPrivacy(NamedTuple):
    """What a run directory stores about its inherited privacy."""

    records: dict[str, Record | None]  # by the point's name
    has_truncated_noise: bool  # whether a release that stored no records wrote its checkpoints


def _get_records_path(run_directory: Path) -> Path:
    return run_directory / "checkpoints" / "inherited-privacy.json"


def save_records(run_directory: Path, records: Mapping[str, Record | None]) -> None:
    """Store what each point inherited, so that a resumed run needs no earlier run's data."""
    write_text(_get_records_path(run_directory), json.dumps(records))


def load_records(run_directory: Path) -> ResumedPrivacy:
    """Read what `save_records` stored in `run_directory`.

    Raises:
      InputError: if the file is damaged.
    """
    path = _get_records_path(run_directory)
    if not path.exists():
        return ResumedPrivacy({}, any(path.parent.glob("*/[0-9]*")))
    try:
        return ResumedPrivacy(dict(json.loads(path.read_text())), False)
    except (TypeError, ValueError) as error:
        raise damaged(path, str(error)) from None
