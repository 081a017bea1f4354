"""Which folders of a tree of images are classes, which are sites, and which hold the test set."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedfusion_jax.data.checks import listed
from fedfusion_jax.data.folders import TEST_NAMES, TRAIN_NAMES, entries, subfolders
from fedfusion_jax.errors import InputError, warn

_SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".ppm", ".pgm", ".pbm"),
}
_UNREADABLE_SUFFIXES = {".heic", ".heif", ".avif", ".jp2", ".jxl", ".dcm"}
_SITE = re.compile(r"(?i:client|site|silo|hospital|cent(er|re)|party)([-_ ]\w+|\d+|[A-Z])")


class Listed(NamedTuple):
    file: Path
    label: str
    site: str | None


def has_images(folder: Path) -> bool:
    """Whether a subfolder holds an image, at any depth."""
    return any(next(images_under(inner, []), None) for inner in subfolders(folder))


def list_images(folder: Path, strict: bool = True) -> tuple[list[Listed], list[Listed], list[str]]:
    """The training images, the test images, and notes on how the folders were understood.

    If `strict`, test images without labels and images in an unreadable format are errors.
    """
    skipped: list[Path] = []
    train_folder, test_folder = _splits(_unwrapped(folder), skipped)
    outer = subfolders(train_folder)
    train: list[Listed] = []
    test: list[Listed] = []
    if outer and all(_splits(site, [])[0] != site for site in outer):  # SITE/train/CLASS
        for site in outer:
            own_train, own_test = _splits(site, skipped)
            train += _by_class(own_train, skipped, site.name)
            test += _by_class(own_test, skipped, site.name) if own_test else []
    elif _are_sites(outer):
        train = _by_site(train_folder, skipped)
    else:
        train = _by_class(train_folder, skipped)
        _check_classes(outer, train)
    if not train:
        raise InputError(
            f"{folder} has no IDX files, no tables and no subfolders of images. Put each "
            "class's images in a folder named after it, or give the path of a single data file."
        )
    if test_folder:
        classes = {_key(image.label) for image in train}
        pooled = classes & {_key(inner.name) for inner in subfolders(test_folder)}
        test += (_by_class if pooled or not train[0].site else _by_site)(test_folder, skipped)
        if not test:
            raise InputError(
                f"{test_folder} has no subfolders of images. Lay it out as {train_folder} is, "
                "or move it away, and a test set will be held out."
            )
    if strict:
        _check_test_labels(train, test)
        _check_formats(folder, skipped, [*train, *test])

    notes = []
    if sites := list(dict.fromkeys(image.site for image in train if image.site)):
        notes.append(
            f"The folders {listed(sites, 5)} are read as sites, and those inside them as classes. "
            "If they are the classes, put their images directly in them."
        )
    if skipped:
        names = [path.relative_to(folder) for path in skipped]
        notes.append(f"These entries of {folder} are not used: {listed(names, 5)}.")
    images = _one_spelling([*train, *test], notes)
    return images[: len(train)], images[len(train) :], notes


def _check_test_labels(train: Sequence[Listed], test: Sequence[Listed]) -> None:
    """Reject a test set in which no directory is named after a training class."""
    if test and not {_key(image.label) for image in train} & {_key(image.label) for image in test}:
        file, label, _ = test[0]
        directory = next(parent for parent in file.parents if parent.name == label).parent
        raise InputError(
            f"{directory} has no labels: its subdirectories, such as {label!r}, are not classes "
            f"of the training set, such as {train[0].label!r}. Give it a subdirectory for each "
            "class, or move it away, and a test set will be held out."
        )


def _check_formats(directory: Path, skipped: Sequence[Path], images: Sequence[Listed]) -> None:
    """Reject images that would be skipped for their format, unless they have a converted copy."""
    converted = {image.file.with_suffix("") for image in images}
    unreadable = [
        path.relative_to(directory)
        for path in skipped
        if path.suffix.lower() in _UNREADABLE_SUFFIXES and path.with_suffix("") not in converted
    ]
    if unreadable:
        raise InputError(
            f"{listed(unreadable, 5)} in {directory} cannot be read. Convert such images to PNG "
            "or JPEG, or move them out of the directory."
        )


def _unwrapped(folder: Path) -> Path:
    """`folder`, or the only folder in it if that has further levels, as an archive leaves it."""
    inner = subfolders(folder)
    if len(inner) == 1 and any(map(subfolders, subfolders(inner[0]))):
        return _unwrapped(inner[0])
    return folder


def _splits(folder: Path, skipped: list[Path]) -> tuple[Path, Path | None]:
    """The folder of training images, which may be `folder` itself, and that of test images."""
    inner = {path.name.lower(): path for path in subfolders(folder)}
    train = next((inner[name] for name in TRAIN_NAMES if name in inner), None)
    if train is None or not subfolders(train):  # "train" may be a class
        return folder, None
    test = next((inner[name] for name in TEST_NAMES if name in inner), None)
    skipped += [path for path in inner.values() if path not in (train, test)]
    return train, test


def _are_sites(outer: Sequence[Path]) -> bool:
    """Whether the images lie a level further down, in folders whose names recur."""
    inner = [[_key(path.name) for path in subfolders(site)] for site in outer]
    counts = collections.Counter(name for names in inner for name in names)
    nested = sum(map(bool, inner))
    loose = sum(path.suffix.lower() in _SUFFIXES for site in outer for path in entries(site))
    if len(counts) < 2 or loose > nested or counts.keys() <= {*TRAIN_NAMES, *TEST_NAMES}:
        return False
    recurring = sum(count for count in counts.values() if count > 1)
    return len(outer) == 1 or 2 * recurring >= counts.total() or _named_as_sites(outer)


def _named_as_sites(outer: Sequence[Path]) -> bool:
    return bool(outer) and all(_SITE.fullmatch(path.name) for path in outer)


def _check_classes(outer: Sequence[Path], images: list[Listed]) -> None:
    """Warn if the folders that are read as classes may be sites."""
    inner = {(_key(image.file.parent.name), image.label) for image in images}
    counts = collections.Counter(name for name, label in inner if name != _key(label))
    shared = len(counts.keys() - {*TRAIN_NAMES, *TEST_NAMES}) > 1 and max(counts.values()) > 1
    if shared or _named_as_sites(outer):
        sign = (
            "some of the folders inside them share names" if shared else "they are named like sites"
        )
        warn(
            f"The folders {listed([path.name for path in outer], 5)} are read as classes, though "
            f"{sign}. If they are sites, give every site a folder for each class, even an empty "
            "one, as in SITE/CLASS/image."
        )


def _by_site(folder: Path, skipped: list[Path]) -> list[Listed]:
    skipped += [path for path in entries(folder) if not path.is_dir()]
    return [image for site in subfolders(folder) for image in _by_class(site, skipped, site.name)]


def _by_class(folder: Path, skipped: list[Path], site: str | None = None) -> list[Listed]:
    """What is not an image of a class is added to `skipped`."""
    found = []
    for entry in entries(folder):
        images = list(images_under(entry, skipped)) if entry.is_dir() else []
        found += [Listed(path, entry.name, site) for path in images]
        if not images:
            skipped.append(entry)
    return found


def images_under(folder: Path, skipped: list[Path]) -> Iterator[Path]:
    """The images in `folder` at any depth, or itself if it is one. Other files join `skipped`."""
    for path in entries(folder) if folder.is_dir() else [folder]:
        if path.is_dir() and not path.is_symlink():
            yield from images_under(path, skipped)
        elif path.suffix.lower() in _SUFFIXES:
            yield path
        else:
            skipped.append(path)


def _key(name: str) -> str:
    """What two spellings of a folder's name have in common. Single letters keep their case."""
    name = unicodedata.normalize("NFC", name.strip())
    return name.casefold() if len(name) > 1 else name


def _one_spelling(images: list[Listed], notes: list[str]) -> list[Listed]:
    """The images with each class and site under the first of its spellings."""
    first: dict[str, str] = {}
    names = dict.fromkeys(name for image in images for name in image[1:] if name)
    chosen = {name: first.setdefault(_key(name), name) for name in names}
    if merged := [f"{kept} / {name}" for name, kept in chosen.items() if name != kept]:
        notes.append(f"These spellings count as one folder each: {listed(merged)}.")
    return [Listed(file, chosen[label], site and chosen[site]) for file, label, site in images]
