"""What a folder holds: its files, and the site and the split that each belongs to."""

import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from fedfusion_jax.data.checks import listed
from fedfusion_jax.errors import InputError

TABLE_SUFFIXES = (".parquet", ".data", ".csv", ".tsv", ".tab", ".txt")
TRAIN_NAMES = ("train", "training")
TEST_NAMES = ("test", "testing", "validation", "valid", "val")  # the first that exists is used
_LITTER = {"thumbs.db", "desktop.ini", "__macosx"}
_UNREADABLE_SUFFIXES = {
    *(".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"),
    *(".sav", ".dta", ".sas7bdat", ".xpt", ".rds", ".rdata", ".mat", ".arff"),
    *(".feather", ".arrow", ".orc", ".avro", ".jsonl", ".ndjson"),
    *(".zip", ".bz2", ".xz", ".zst", ".7z", ".rar"),
}
_ABOUT = re.compile(r"(readme|licen[cs]e|codebook|data[-_ ]dictionary)\b|~\$", re.IGNORECASE)
_SPLIT = re.compile(rf"(?:^|[-_ ])({'|'.join(TRAIN_NAMES + TEST_NAMES)})(?=$|[-_ ])", re.IGNORECASE)
_SHARD = re.compile(r"-?\d+-of-\d+.*|^part-\d+.*|^\w+=")  # also Hive's site=lyon
_KEY = re.compile(r"(\w[\w .-]*)=(.*)")


def entries(folder: Path) -> list[Path]:
    return [
        path
        for path in sorted(folder.iterdir(), key=lambda path: path.name)
        if not path.name.startswith(".") and path.name.lower() not in _LITTER
    ]


def subfolders(folder: Path) -> list[Path]:
    return [path for path in entries(folder) if path.is_dir()]


class DataFile(NamedTuple):
    path: Path
    site: str | None = None
    test: bool = False


def data_files(folder: Path, *kinds: Collection[str]) -> tuple[list[DataFile], list[str]]:
    """The folder's files of one kind, each with the site and the split that its path names.

    `lyon.csv`, `lyon/data.csv`, `train/lyon.csv` and `lyon_train.csv` all belong to lyon. Each of
    `kinds` is a list of suffixes, and the kind with the most bytes is the data.
    """
    everything = list(_files(folder, depth=2))
    usable = [path for path in everything if not _ABOUT.match(path.name)]
    groups = [[path for path in usable if suffix_of(path) in kind] for kind in kinds]
    paths = max(groups, key=lambda group: sum(1 + path.stat().st_size for path in group))
    if not paths:
        return [], []
    stems: dict[Path, Path] = {}
    for path in paths:
        if (other := stems.setdefault(path.parent / stem_of(path), path)) != path:
            raise InputError(f"{other} and {path.name} hold the same part of the data. Keep one.")

    files = named_files(folder, paths)
    used = {file.path for file in files}
    unused = [path.relative_to(folder) for path in everything if path not in used]
    return files, [f"These files of {folder} are not used: {listed(unused, 5)}."] * bool(unused)


def find_other_files(directory: Path, files: Collection[DataFile]) -> list[Path]:
    """Return the files in `directory` that are neither documentation nor a copy of `files`.

    A copy has the same name in another format, as `lyon.xlsx` and `lyon.csv.zip` do.
    """
    used = {file.path.parent / name for file in files for name in _get_base_names(file.path)}
    return [
        path
        for path in _files(directory, depth=2)
        if not _ABOUT.match(path.name) and path.parent / stem_of(path) not in used
    ]


def _get_base_names(path: Path) -> tuple[str, str]:
    return stem_of(path), path.name


def check_unreadable_files(
    directory: Path, files: Collection[DataFile], splits_only: bool = False
) -> None:
    """Reject a directory in which a site's or a split's data would be skipped for its format.

    Args:
        directory: the data set's directory.
        files: the files in it that are read.
        splits_only: check only the files named `train` or `test`.

    Raises:
        InputError: with the names of the unreadable files.
    """
    unreadable = [
        path.relative_to(directory)
        for path in find_other_files(directory, files)
        if suffix_of(path) in _UNREADABLE_SUFFIXES
        and (not splits_only or path.name.lower().partition(".")[0] in ("train", "test"))
    ]
    if unreadable:
        raise InputError(
            f"{listed(unreadable, 5)} in {directory} cannot be read. If a file holds examples, "
            "unpack it or save it as CSV. Otherwise, move it out of the directory."
        )


def named_files(folder: Path, paths: Collection[Path]) -> list[DataFile]:
    """Those of `paths` that are for training or testing, each with its site."""
    named = {path: _parse(path.relative_to(folder)) for path in paths}
    training = {name.rest for name in named.values() if name.split not in TEST_NAMES}
    for path, name in named.items():  # val_de_marne.csv is a site, and lyon_val.csv is lyon's
        if name.split in TEST_NAMES and not name.alone and name.rest not in training:
            named[path] = _parse(path.relative_to(folder), splits=False)
    splits = {name.split for name in named.values()}
    tested = next((split for split in TEST_NAMES if split in splits), "none")
    apart = any(path.name.lower() in TRAIN_NAMES for path in subfolders(folder))
    trained = TRAIN_NAMES if apart else (*TRAIN_NAMES, None)
    rests = [name.rest for name in named.values() if name.split in trained]
    if not rests:
        raise InputError(f"{folder} holds test files only. Add the training files.")
    common = set(rests[0]).intersection(*rests)
    files = [
        DataFile(path, _site(name, common), name.split == tested)
        for path, name in named.items()
        if name.split in (*trained, tested)
    ]
    if not all(file.site for file in files if not file.test):
        files = [file._replace(site=None) for file in files]
    return files


def train_and_test(folder: Path) -> list[DataFile]:
    """A folder's train.csv, followed by its test.csv if it has one."""
    if (folder / "train").is_dir():  # images, and the table only lists them
        return []
    paths = [path for path in sorted(folder.iterdir()) if suffix_of(path) in TABLE_SUFFIXES]
    paths.sort(key=lambda path: suffix_of(path) not in (".parquet", ".data"))  # the last wins
    tables = {path.name.lower().split(".")[0]: path for path in paths}
    stems = {stem_of(path).lower() for path in paths}
    if "train" not in stems and sum(stem.startswith("train.") for stem in stems) > 1:
        return []  # train.lyon.csv and train.oslo.csv are sites
    names = ("train", "test") if "train" in tables else ()
    return [DataFile(tables[name], None, name == "test") for name in names if name in tables]


def partition_keys(folder: Path, path: Path) -> dict[str, str]:
    """The columns that only the folders above a file hold, as in Hive's `site=lyon/ward=day`."""
    above = path.relative_to(folder).parent.parts if path != folder else ()
    keys = {key[1]: unquote(key[2]) for name in above if (key := _KEY.fullmatch(name))}
    return {
        name: "" if value == "__HIVE_DEFAULT_PARTITION__" else value
        for name, value in keys.items()
        if value.lower() not in TRAIN_NAMES + TEST_NAMES
    }


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


class _Name(NamedTuple):
    rest: tuple[str, ...]  # folders, each ending in a slash, and the parts of the file's name
    split: str | None
    alone: bool  # whether the split is the whole name of a folder or a file


def _parse(path: Path, splits: bool = True) -> _Name:
    rest, split, alone = [], None, False
    folders = path.parent.parts
    for at, part in enumerate([*folders, *stem_of(path).split(".")]):
        part = _SHARD.sub("", part)
        if splits and (match := _SPLIT.search(part)):
            split, part = match[1].lower(), _SPLIT.sub("", part, count=1).strip("-_ ")
            alone = not part
        if part:
            rest.append(part + "/" * (at < len(folders)))
    return _Name(tuple(rest), split, alone)


def _site(name: _Name, common: set[str]) -> str | None:
    own = ".".join(part for part in name.rest if part not in common)
    return unicodedata.normalize("NFC", own.partition("/")[0]) or None


def stem_of(path: Path) -> str:
    return Path(re.sub(r"(?i)\.gz$", "", path.name)).stem


def _files(folder: Path, depth: int) -> Iterator[Path]:
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif _KEY.fullmatch(path.name) and not path.is_symlink():
            yield from _files(path, depth)
        elif depth:
            yield from _files(path, depth - 1)
