"""Gathering the arrays that parts give by name: reports, messages and extras."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fedfusion_jax.errors import InputError
from fedfusion_jax.round.traffic import DOWN, UP


def by_name(entries: Any, what: str) -> dict[str, Any]:
    """`entries` as a dictionary of arrays, or an error that says `what` they are."""
    if not isinstance(entries, Mapping):
        raise InputError(f"{what} must be a dictionary of arrays by name, not {entries!r:.80}.")
    return jax.tree.map(jnp.asarray, dict(entries))


def merged(*reports: Mapping[str, Any]) -> dict[str, Any]:
    """All the entries as arrays, or an error if two have the same name. Bytes are added up."""
    names = [name for report in reports for name in report if name not in (UP, DOWN)]
    for name in names:
        if names.count(name) > 1:
            raise InputError(
                f"Two parts both report or send {name!r}. Rename one, or leave one out."
            )
    entries = {name: x for report in reports for name, x in report.items()}
    # In a fixed order: a set's would give each process another program, and miss the cache.
    for name in filter(entries.__contains__, (UP, DOWN)):
        entries[name] = sum(jnp.asarray(report.get(name, 0), jnp.float32) for report in reports)
    return jax.tree.map(jnp.asarray, entries)
