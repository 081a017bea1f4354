"""Memory and CPU limits, read from mock cgroup hierarchies."""

import os
from types import SimpleNamespace

import jax
import pytest

from fedfusion_jax import InputError, resources
from fedfusion_jax.data.checks import LIMIT_VARIABLE, check_size
from fedfusion_jax.engine.memory import free_bytes

GB = 10**9
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
SLURM_V2 = {
    "proc/self/cgroup": "0::/slurm/job_7/step_0/task_0",
    "proc/self/mountinfo": f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{V2_MOUNT}",
    "sys/fs/cgroup/slurm/memory.max": 60 * GB,
    "sys/fs/cgroup/slurm/job_7/memory.max": 6 * GB,
    "sys/fs/cgroup/slurm/job_7/memory.current": 5 * GB,
    "sys/fs/cgroup/slurm/job_7/memory.stat": f"active_file {GB}\ninactive_file {2 * GB}",
    "sys/fs/cgroup/slurm/job_7/cpu.max": "250000 100000",
    "sys/fs/cgroup/slurm/job_7/step_0/task_0/memory.max": "max",
    "sys/fs/cgroup/slurm/job_7/step_0/task_0/cpu.max": "max 100000",
    "sys/fs/cgroup/slurm/job_8/memory.max": GB,
}
SLURM_V1 = {
    "proc/self/cgroup": "5:memory:/slurm/job_7/step_0\n3:cpu,cpuacct:/slurm\n2:cpuset:/x\n0::/",
    "proc/self/mountinfo": "40 36 0:36 / /cgroup\\040v1/memory rw - cgroup cgroup rw,memory\n"
    "41 36 0:37 / /cgroup\\040v1/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n" + V2_MOUNT,
    "cgroup v1/memory/slurm/job_7/memory.limit_in_bytes": 6 * GB,
    "cgroup v1/memory/slurm/job_7/memory.usage_in_bytes": 5 * GB,
    "cgroup v1/memory/slurm/job_7/memory.stat": f"inactive_file 0\ntotal_inactive_file {3 * GB}",
    "cgroup v1/memory/slurm/job_7/step_0/memory.limit_in_bytes": 2**63 - 4096,
    "cgroup v1/cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cgroup v1/cpu,cpuacct/cpu.cfs_period_us": 100_000,
    "cgroup v1/cpu,cpuacct/slurm/cpu.cfs_quota_us": 150_000,
    "cgroup v1/cpu,cpuacct/slurm/cpu.cfs_period_us": 50_000,
}
CONTAINER = {  # only the container's own cgroup is mounted
    "proc/self/cgroup": "0::/docker/abc/worker",
    "proc/self/mountinfo": V2_MOUNT.replace(" / ", " /docker/abc "),
    "sys/fs/cgroup/cpu.max": "300000 100000",
    "sys/fs/cgroup/worker/memory.high": 6 * GB,
    "sys/fs/cgroup/worker/memory.current": 2 * GB,
}


@pytest.fixture
def write_hierarchy(tmp_path, monkeypatch):
    """Mock a machine with 16 cores and 100 GB of memory, of which 80 are available."""
    memory = SimpleNamespace(total=100 * GB, available=80 * GB)
    monkeypatch.setattr(resources, "ROOT", tmp_path)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    monkeypatch.delenv(LIMIT_VARIABLE, raising=False)

    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


@pytest.mark.parametrize("files", [SLURM_V2, SLURM_V1, CONTAINER], ids=["v2", "v1", "container"])
def test_the_tightest_limit_of_any_ancestor_applies(write_hierarchy, files):
    write_hierarchy(files)
    assert (resources.get_total_memory(), resources.get_cpu_count()) == (6 * GB, 3)
    assert free_bytes(jax.devices("cpu")[:2]) == 2 * GB  # 4 GB are free or reclaimable
    check_size("The data", 2 * GB)
    with pytest.raises(InputError, match="the limit is 2 GB"):
        check_size("The data", 2 * GB + 1)


def test_without_cgroups_the_machine_is_the_limit(write_hierarchy):
    memory = resources.get_total_memory(), resources.get_available_memory()
    assert memory == (100 * GB, 80 * GB) and resources.get_cpu_count() == 16
