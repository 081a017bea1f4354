"""Identify the plugin files and the checkpoint files that a run depends on by their content.

Each file has a role that does not contain its path, so an unchanged file may move.
"""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fedfusion_jax.errors import InputError
from fedfusion_jax.files import write_text
from fedfusion_jax.migrations import folders_3, pretrained_3
from fedfusion_jax.settings import plugins
from fedfusion_jax.settings.plugin_sources import hash_sources
from fedfusion_jax.settings.pretrained import is_pretrained

if TYPE_CHECKING:
    from fedfusion_jax.engine.jobs import Point

RECORD = "dependencies.json"
_MODEL, _ABSENT = "model", "absent"


class File(NamedTuple):
    """A file's current path, and the digest of its content."""

    path: Path
    digest: str


def _assign_roles(role: str, digests: Mapping[Path, str]) -> dict[str, File]:
    """Name a plugin's file, which comes first in `digests`, and the modules that it imports."""
    main = next(iter(digests))
    return {
        role if path == main else f"{role}/{path.relative_to(main.parent)}": File(path, digest)
        for path, digest in digests.items()
    }


def list_model_files(model: str) -> dict[str, File]:
    """Return by role the files that define the network of the setting `model`, but no weights."""
    if plugins.is_plugin(model):
        return _assign_roles(_MODEL, hash_sources(plugins.parse_reference(model)[0]))
    if not is_pretrained(model):
        return {}
    from fedfusion_jax.integrations.huggingface.transformers import find_settings_files

    return {
        f"{_MODEL}/{path.name}": File(
            path, hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else _ABSENT
        )
        for path in find_settings_files(model)
    }


def _list_files(point: "Point") -> dict[str, File]:
    """Return by role every file that building the point's model and algorithms reads."""
    from fedfusion_jax.settings import building  # imports JAX

    config = point.config
    with plugins.record_references() as references:
        model = building.build_model(config, point.dataset)
        for spec in config.algorithm:
            building.algorithm_for(config, spec, model)
    files = list_model_files(config.model)
    for reference, digests in references.items():
        role = _MODEL if reference == config.model else f"plugin {reference.rpartition(':')[2]}"
        while role != _MODEL and role in files:  # several files can define one name
            role += "'"
        files |= _assign_roles(role, digests)
    return files


def _list_changed_paths(expected: Mapping[str, str], actual: Mapping[str, File]) -> list[Path]:
    changed = [
        file.path for role, file in actual.items() if expected.get(role, file.digest) != file.digest
    ]
    return list(dict.fromkeys(changed))


def get_digests(files: Mapping[str, File]) -> dict[str, str]:
    """Return each role's digest, as it is stored."""
    return {role: file.digest for role, file in files.items()}


def check_model_files(model: str, expected: Mapping[str, str]) -> None:
    """Compare the files of the setting `model` with the digests in a saved model's header.

    Raises:
      InputError: naming each file that has been edited, added or removed.
    """
    if expected and (changed := _list_changed_paths(expected, list_model_files(model))):
        raise InputError(
            f"The content of {' and '.join(map(str, changed))} has changed since the model was "
            f"trained. Restore the original, or train the model again."
        )


def _read_record(directory: Path) -> dict[str, dict[str, str]]:
    """Return the digests of each point's files. Version 0.3 recorded none."""
    path = directory / RECORD
    if not path.exists():
        return {}
    try:
        points = json.loads(path.read_bytes())["points"]
        return {name: dict(digests) for name, digests in points.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(f"{path} is damaged. Restore it, or choose a new --out.") from None


def read_model_digests(directory: Path, point_name: str) -> dict[str, str]:
    """Return the digests that the record in `directory` has for one point's model files."""
    digests = _read_record(directory).get(point_name, {})
    return {role: digest for role, digest in digests.items() if role.split("/")[0] == _MODEL}


class Dependencies:
    """The current files of `points`, and the record of them in `directory`."""

    def __init__(self, directory: Path, points: Sequence["Point"]) -> None:
        self._directory, self._record = directory, _read_record(directory)
        self._files = {point.name: _list_files(point) for point in points}

    @property
    def is_recorded(self) -> bool:
        """Whether there are digests to compare with. A run of format 3 has none."""
        return bool(self._record)

    def describe_changes(self) -> Iterator[str]:
        """Yield a message for each file whose content is not the recorded one."""
        for name, files in self._files.items():
            for path in _list_changed_paths(self._record.get(name, {}), files):
                yield f"the content of {path} has changed since the run began"

    def write(self) -> None:
        """Replace the record with the current digests."""
        points = {name: get_digests(files) for name, files in self._files.items()}
        self._directory.mkdir(exist_ok=True)
        write_text(self._directory / RECORD, json.dumps({"points": points}))


def pin_files(directory: Path, points: Sequence["Point"]) -> None:
    """Record the files of `points` in `directory`.

    Raises:
      InputError: if an earlier record there has other digests.
    """
    dependencies = Dependencies(directory, points)
    if changes := list(dict.fromkeys(dependencies.describe_changes())):
        raise InputError(
            f"Cannot resume: {'; '.join(changes)}. Undo the change, or choose a new --out."
        )
    dependencies.write()


@contextlib.contextmanager
def open_dependencies(run_directory: Path) -> Iterator[None]:
    """Read plugins from their current source, and checkpoints as this run first read them."""
    plugins.unload_changed()
    with pretrained_3.set_active(folders_3.is_legacy_run(run_directory)):
        yield
