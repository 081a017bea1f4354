"""Checksums for JAX's cache of compiled programs.

JAX writes an entry non-atomically, stores no checksum with it and never overwrites it. A truncated
entry would fail on every later read, and a changed byte could be run as machine code.
"""

import hashlib

from jax._src import compilation_cache, lru_cache

_DIGEST_BYTES = hashlib.sha256().digest_size
_KEY_SUFFIX = "-sha256"  # keeps these entries apart from other programs' in a shared directory


class ChecksummedCache(lru_cache.LRUCache):
    """JAX's cache, in which a damaged entry is deleted and counts as a miss."""

    def get(self, key: str) -> bytes | None:
        if (entry := super().get(key + _KEY_SUFFIX)) is None:
            return None
        digest, value = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest == hashlib.sha256(value).digest():
            return value
        (self.path / f"{key}{_KEY_SUFFIX}-cache").unlink(missing_ok=True)
        return None

    def put(self, key: str, value: bytes) -> None:
        super().put(key + _KEY_SUFFIX, hashlib.sha256(value).digest() + value)


def enable_checksums() -> None:
    """Make JAX open its cache as a `ChecksummedCache`. JAX has no public option for that."""
    compilation_cache.LRUCache = ChecksummedCache  # type: ignore[misc]
