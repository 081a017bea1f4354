"""Fetching a data set's published files. TFDS's own downloader waits minutes without a network."""

import os
import shutil
import sys
from pathlib import Path
from urllib.request import url2pathname

import pooch

from fedfusion_jax.data.tfds.cache import MIRROR_VARIABLE
from fedfusion_jax.errors import InputError

ANSWER_SECONDS = 8.0
STALL_SECONDS = 60.0


def mirror_url(dataset: str, filename: str) -> str | None:
    """Where the user's mirror, a URL or a folder, has this file; None without a mirror."""
    if not (mirror := os.environ.get(MIRROR_VARIABLE)):
        return None
    base = mirror if "://" in mirror else Path(mirror).expanduser().resolve().as_uri()
    return f"{base.rstrip('/')}/{dataset}/{filename}"


def download(url: str, target: Path, sha256: str | None) -> None:
    check_reachable(url)
    fetch = pooch.HTTPDownloader(sys.stderr.isatty(), 2**16, timeout=STALL_SECONDS)
    try:
        if url.startswith("file://"):
            shutil.copyfile(url2pathname(url.removeprefix("file://")), target)
        else:
            pooch.retrieve(url, sha256, target.name, target.parent, downloader=fetch)
    except OSError as error:
        raise _offline(url, error) from None
    except ValueError:
        raise _offline(url, "its checksum is not the published one") from None


def check_reachable(url: str) -> None:
    """Refuse an HTTP server that gives no answer. Any answer shows that there is a network."""
    try:
        if url.startswith("http"):
            pooch.HTTPDownloader(timeout=ANSWER_SECONDS)(url, None, None, check_only=True)
    except OSError as error:
        raise _offline(url, f"no answer within {ANSWER_SECONDS:g} seconds ({error})") from None


def _offline(url: str, cause: object) -> InputError:
    return InputError(
        f"Cannot download {url}: {cause}. Without a network, use `digits`; the path of an IDX "
        "folder, an .npz or CSV file or an image folder; a TFDS folder prepared elsewhere "
        f"(--data-dir); or a local copy of the files ({MIRROR_VARIABLE})."
    )
