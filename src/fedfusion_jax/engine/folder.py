"""Claiming a run folder: one writer, no overwriting, and no resuming with other settings."""

import contextlib
import dataclasses
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from fedfusion_jax.engine.dependencies import Dependencies
from fedfusion_jax.errors import InputError
from fedfusion_jax.files import remove_unfinished, write_text
from fedfusion_jax.migrations import folders_2, folders_3
from fedfusion_jax.settings.config import FIELDS, Config
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.plugins import is_plugin
from fedfusion_jax.settings.pretrained import is_pretrained
from fedfusion_jax.settings.toml import read_settings, to_toml

if TYPE_CHECKING:
    from fedfusion_jax.engine.jobs import Point

_LOCK = ".lock"
TUNING = "tuning"
"""The subfolder in which a study keeps its trials."""
PATHS = ("dataset", "data_dir", "init_from", "public_data", "profiles")
MAY_CHANGE = ("rounds", "seconds", *PATHS)
"""The settings that a resume may change. In place of paths, fingerprints are compared."""


def check_target(out: Path, resume: bool) -> None:
    """Refuse a folder that holds anything, unless it is a run to resume."""
    if not os.path.lexists(out):
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file. Choose another --out.")
    if (out / "config.toml").exists():
        if not resume:
            raise InputError(f"{out} already holds a run. Add --resume, or choose another --out.")
    elif (out / TUNING).is_dir():
        if not (resume and (out / "tuning.json").exists()):  # else its winners are about to run
            raise InputError(
                f"{out} holds an unfinished study. Continue it with `fedfusion tune --resume`, or "
                f"choose another --out."
            )
    elif any(path.name != _LOCK and not path.match(".config.toml.*") for path in out.iterdir()):
        raise InputError(f"{out} is not empty, and is not a run folder. Choose another --out.")


def check_study_target(out: Path, resume: bool) -> None:
    """Refuse a folder that holds anything, unless it is a study to resume."""
    if (out / TUNING).is_dir():
        if not resume:
            raise InputError(f"{out} already holds a study. Add --resume, or choose another --out.")
    elif (out / "config.toml").exists():
        raise InputError(f"{out} already holds a run. Choose another --out.")
    else:
        check_target(out, resume)


def _strip_paths(name: str, value: Any) -> Any:
    """Return a setting's value without the paths of files that are identified by digests."""
    if name not in ("model", "loss", "metric", "attack") or not value:
        return value
    if not isinstance(value, str):
        return [_strip_paths(name, item) for item in value]
    if is_plugin(value):
        return "FILE.py:" + value.partition(".py:")[2]
    return "CHECKPOINT" if name == "model" and is_pretrained(value) else value


def _differences(
    out: Path, points: list["Point"], fingerprints: dict[str, str], dependencies: Dependencies
) -> Iterator[str]:
    from fedfusion_jax.engine.budget import raises  # imports JAX

    names = list(expand(read_settings(out / "config.toml")))
    if names != list(fingerprints):
        yield f"the sweep's points were {names}, and are now {list(fingerprints)}"
        return
    yield from dependencies.describe_changes()
    record = out / "checkpoints" / "data.json"
    try:
        before = json.loads(record.read_text()) if record.exists() else fingerprints
    except ValueError:
        raise InputError(f"{record} is damaged. If the data is unchanged, delete it.") from None
    for point in points:
        if (path := out / point.name / "config.toml").exists():
            saved, now = expand(read_settings(path))[""], point.config
            pairs = {name: (getattr(saved, name), getattr(now, name)) for name in FIELDS}
            both = itertools.zip_longest(now.algorithm, saved.algorithm, fillvalue="")
            if all(new == old or raises(new, old) for new, old in both):
                del pairs["algorithm"]
            for spec in saved.options.keys() & now.options.keys():
                for name, old in saved.options[spec].items():
                    pairs[f"{name} of {spec}"] = old, now.options[spec].get(name)
            for name, (old, new) in pairs.items():
                is_same = _strip_paths(name, old) == _strip_paths(name, new)
                has_moved = is_same and dependencies.is_recorded
                if old != new and name not in MAY_CHANGE and not has_moved:
                    yield f"{name} was {json.dumps(old)}, and is now {json.dumps(new)}"
            if (saved.seconds is None) != (now.seconds is None):
                yield "seconds cannot be added or left out"
            elif now.rounds < saved.rounds:
                yield f"rounds was {saved.rounds}, and is now {now.rounds}; it can only grow"
            if now.seconds and now.seconds < (saved.seconds or 0):
                yield f"seconds was {saved.seconds:g}, and is now {now.seconds:g}; it can only grow"
        was, now_is = ([*f.get(point.name, "").split("+"), "", ""] for f in (before, fingerprints))
        if was[0] != now_is[0]:
            yield f"the examples in {point.config.dataset} are not those that the run began with"
        if was[2] != now_is[2]:
            yield "the clients' devices, from profiles, are not those that the run began with"
        if was[1] != now_is[1]:
            config = point.config
            sources = filter(None, [config.init_from, is_pretrained(config.model) and config.model])
            source = " and ".join(map(str, sources)) or "no init_from"
            yield f"the first model, from {source}, is not the one that the run began with"


def fingerprints_of(points: list["Point"]) -> dict[str, str]:
    """For each point, digests of its data, its first model and its profiles, joined by +."""
    from fedfusion_jax.integrations.pretrained import fingerprint  # imports JAX

    by_dataset = {dataset: dataset.fingerprint() for dataset in {p.dataset for p in points}}

    def of(point: "Point") -> str:
        dealt = point.federations.items()
        profiles = {str(seed): vars(data.profiles) for seed, data in dealt if data.profiles}
        arrays = point.start, profiles
        marks = [fingerprint(tree) if tree else "" for tree in arrays]
        return "+".join([by_dataset[point.dataset], *marks]).rstrip("+")

    return {point.name: of(point) for point in points}


def _rename_models(folder: Path, now: Config) -> None:
    """Give the models of an algorithm whose epsilon was raised its new name."""
    from fedfusion_jax.engine.final_models import paths  # imports JAX

    saved = expand(read_settings(folder / "config.toml"))[""]
    for names, seed in itertools.product(
        zip(saved.algorithm, now.algorithm, strict=True), now.seeds
    ):
        for old, new in zip(*(paths(folder, name, seed) for name in names), strict=True):
            if old != new and old.exists():
                old.unlink() if new.exists() else old.replace(new)  # the resume writes it anew


def _shared_options(points: list["Point"]) -> dict[str, dict[str, Any]]:
    """Those on which all points agree. `planned_rounds` differs in a sweep over rounds."""
    first, *others = (point.config.options for point in points)
    return {
        spec: {k: v for k, v in own.items() if all(other[spec].get(k) == v for other in others)}
        for spec, own in first.items()
    }


@contextlib.contextmanager
def claim(
    out: Path, settings: Mapping[str, Any], points: list["Point"], resume: bool
) -> Iterator[None]:
    """Lock `out`, check that the run may go on there, and write its settings."""
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(out / _LOCK).acquire(blocking=False)  # freed if a process dies
    except filelock.Timeout:
        raise InputError(
            f"Another process is writing to {out}. Wait for it, or choose another --out."
        ) from None
    with lock:
        check_target(out, resume)
        fingerprints = fingerprints_of(points)
        dependencies = Dependencies(out / "checkpoints", points)
        if (out / "config.toml").exists():
            differences = _differences(out, points, fingerprints, dependencies)
            if changes := list(dict.fromkeys(differences)):
                lines = "".join(f"\n  {change}" for change in changes)
                raise InputError(
                    f"Cannot resume {out}:{lines}\nUndo the change, or choose a new --out."
                )
            if (out / "index.json").exists() and not (out / "checkpoints").is_dir():
                raise InputError(f"{out} has results but no checkpoints. Choose a new --out.")
        remove_unfinished(out)
        if points[0].older:
            folders_2.remember(out)
        if len(points) > 1:
            write_text(
                out / "config.toml", to_toml({**settings, "options": _shared_options(points)})
            )
        for point in points:
            (out / point.name).mkdir(exist_ok=True)
            if (out / point.name / "config.toml").exists():
                _rename_models(out / point.name, point.config)
            write_text(out / point.name / "config.toml", to_toml(dataclasses.asdict(point.config)))
        if not folders_3.is_legacy_run(out):
            folders_3.write_marker(out / "checkpoints")
        dependencies.write()
        write_text(out / "checkpoints" / "data.json", json.dumps(fingerprints))
        yield
