"""Settings in a TOML file, such as a run folder's config.toml."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from fedfusion_jax.errors import InputError
from fedfusion_jax.migrations import settings_1, settings_2
from fedfusion_jax.results.layout import FORMAT_VERSION
from fedfusion_jax.settings.config import FIELDS, ROUNDS_BY_THE_CLOCK
from fedfusion_jax.settings.pretrained import DEPENDENT, is_pretrained
from fedfusion_jax.settings.registry import MODELS, plain
from fedfusion_jax.textfiles import decode
from fedfusion_jax.toml_limits import TomlLimitError, parse_toml

MAX_CONFIG_BYTES = 2**20
_PATHS = ("dataset", "data_dir", "init_from", "public_data", "profiles")
_PLUGINS = ("model", "loss", "metric", "attack")


def anchored(settings: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """`settings` with the paths of files that exist in `folder` made absolute."""

    def anchor(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(name, item) for item in value]
        if name not in (*_PATHS, *_PLUGINS) or not isinstance(value, str):
            return value
        file, mark, attribute = value.partition(".py:")
        is_name = name in _PLUGINS and (name != "model" or plain(value) in MODELS)
        if not mark and (is_name or value in ("", "digits", "equal", "lognormal")):
            return value
        try:
            path = (folder / (file + mark[:-1])).resolve(strict=True)
        except (OSError, ValueError):
            return value
        return f"{path}:{attribute}" if mark else str(path)

    return {name: anchor(name, value) for name, value in settings.items()}


def read_settings(path: Path) -> dict[str, Any]:
    """The settings in a TOML file. Paths in it are taken from its own folder."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_CONFIG_BYTES + 1)
        if len(raw) > MAX_CONFIG_BYTES:
            raise InputError(f"{path} is over the limit of 1 MiB for a file of settings.")
        text, _ = decode(path, raw)
        text = re.sub(r"\r\n?", "\n", text)
        document = parse_toml(text)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(at[1]) - 1 if at else -1]
        raise InputError(
            f"{path} is not a TOML file of settings: {error}. The line is {line[:200]!r}. Write "
            "name = value, with text in quotes, and a path with backslashes in single quotes."
        ) from None
    except TomlLimitError as error:
        raise InputError(f"{path} is not a file of settings: {error}.") from None
    if not document:
        raise InputError(f"{path} holds no settings. For the defaults, leave the file out.")
    settings = {key.lower().replace("-", "_"): value for key, value in document.items()}
    if len(settings) < len(document):
        raise InputError(f"{path} gives a setting twice, in two spellings. Keep one.")
    version = settings.pop("format_version", FORMAT_VERSION)
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade fedfusion-jax."
        )
    settings = settings_2.upgraded(settings) if version == 2 else settings
    return anchored(settings_1.upgraded(settings) if version == 1 else settings, path.parent)


def to_toml(settings: Mapping[str, Any]) -> str:
    """`settings` over the defaults. One that has no value is left out, as TOML has no null."""
    values = {name: settings.get(name, field.default) for name, field in FIELDS.items()}
    if values["seconds"] and settings.get("rounds") in (None, ROUNDS_BY_THE_CLOCK):
        del values["rounds"]
    models = values["model"] if isinstance(values["model"], list | tuple) else [values["model"]]
    if any(map(is_pretrained, models)):  # each point of a sweep has defaults of its own
        values |= {name: settings.get(name) for name in DEPENDENT}
    kept = {name: value for name, value in values.items() if value not in (None, ())}
    options = {"options": settings["options"]} if settings.get("options") else {}
    return tomli_w.dumps({"format_version": FORMAT_VERSION, **kept, **options})
