"""The memory and CPU cores that this process may use, within the limits of its cgroups.

A container or a Slurm job is limited by any cgroup between its own and the root of the hierarchy.
"""

import contextlib
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

ROOT = Path("/")
"""The directory that holds `proc` and the cgroup mounts."""
# Each pair is a limit's file and the file of the usage that counts against it: v2, then v1.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.high", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)


def _read_text(path: Path) -> str:
    """Return the file's content, or an empty string where the system does not provide it."""
    with contextlib.suppress(OSError):
        return os.fsdecode(path.read_bytes()).strip()
    return ""


def _unescape_path(text: str) -> PurePosixPath:
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), text))


@functools.cache
def _list_cgroups(root: Path, controller: str) -> tuple[Path, ...]:
    """Return the directories of this process's cgroups and their visible ancestors."""
    cgroup_paths = {}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path_text = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            cgroup_paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path_text)
    directories = []
    for line in _read_text(root / "proc/self/mountinfo").splitlines():
        fields = line.split(" ")
        filesystem, options = fields[-3], fields[-1].split(",")
        if filesystem in cgroup_paths and (filesystem == "cgroup2" or controller in options):
            mount_root, mount_point = map(_unescape_path, fields[3:5])
            if cgroup_paths[filesystem].is_relative_to(mount_root):
                path = cgroup_paths[filesystem].relative_to(mount_root)
                directories += [
                    root / mount_point.relative_to("/") / p for p in (path, *path.parents)
                ]
    return tuple(directories)


def _read_memory_limits() -> Iterator[tuple[int, Path]]:
    """Yield each memory limit in bytes, with the path of the usage that counts against it."""
    for directory in _list_cgroups(ROOT, "memory"):
        for limit_name, usage_name in _MEMORY_FILES:
            if (limit := _read_text(directory / limit_name)).isdecimal():  # else absent, or "max"
                yield int(limit), directory / usage_name


def _read_unreclaimable_bytes(usage_path: Path) -> int:
    """Return a cgroup's usage without its page cache, which the kernel frees on demand."""
    statistics = dict(map(str.split, _read_text(usage_path.with_name("memory.stat")).splitlines()))
    cache_bytes = sum(
        int(statistics.get(f"total_{name}", statistics.get(name, 0)))  # v1 has both
        for name in ("active_file", "inactive_file")
    )
    return max(int(_read_text(usage_path) or 0) - cache_bytes, 0)


def get_total_memory() -> int:
    """Return the smaller of the physical memory and every cgroup's limit, in bytes."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_limits())])


def get_available_memory() -> int:
    """Return the bytes that can still be allocated without swapping or exceeding a limit."""
    remainders = (limit - _read_unreclaimable_bytes(path) for limit, path in _read_memory_limits())
    return max(min([psutil.virtual_memory().available, *remainders]), 0)


def get_cpu_count() -> int:
    """Return the cores in the affinity mask, limited by every CPU quota, rounded up."""
    has_affinity = hasattr(os, "sched_getaffinity")
    counts = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for directory in _list_cgroups(ROOT, "cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # v2 has both numbers in one
        match " ".join(_read_text(directory / name) for name in names).split():
            case [quota, period] if quota.isdecimal():  # no quota is "max" or -1
                counts.append(math.ceil(int(quota) / int(period)))
    return min(counts)
