"""Files from the Hugging Face Hub, by addresses such as `hf://OWNER/NAME[@REVISION][/FILE]`."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedfusion_jax.defaults import HUB
from fedfusion_jax.errors import InputError

_ADDRESS = re.compile(rf"{HUB}([^/@]+(?:/[^/@]+)?)(?:@(refs/pr/\d+|[^/@]+))?(?:/([^@]*))?")


class Address(NamedTuple):
    repository: str
    revision: str | None = None
    file: str | None = None

    @classmethod
    def of(cls, text: str) -> "Address":
        if not (match := _ADDRESS.fullmatch(text)):
            raise InputError(
                f"Cannot read {text}. Write {HUB}OWNER/NAME or {HUB}OWNER/NAME@REVISION."
            )
        return cls(*match.groups())

    def __str__(self) -> str:
        return HUB + self.repository + (f"@{self.revision}" if self.revision else "")


@contextlib.contextmanager
def _downloading(what: str, address: Address) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its HTTP client's errors have no class in common with its own
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        raise InputError(
            f"Cannot download {what} from {address}: {cause}\nCheck the name and the network, and "
            f"try again. A gated model needs `hf auth login`. What you have downloaded can be "
            f"given by its path."
        ) from None


@functools.cache
def download_file(address: Address, name: str) -> Path:
    """One file, from the Hub's cache if it is there. Its folder is named after the commit."""
    import huggingface_hub

    with _downloading(name, address):
        return Path(
            huggingface_hub.hf_hub_download(address.repository, name, revision=address.revision)
        )


@functools.cache
def download_folder(address: Address, *patterns: str) -> Path:
    """The folder of those of a repository's files that match."""
    import huggingface_hub

    with _downloading("the model's files", address):
        return Path(
            huggingface_hub.snapshot_download(
                address.repository, revision=address.revision, allow_patterns=list(patterns)
            )
        )
