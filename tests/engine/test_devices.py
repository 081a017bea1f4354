import os

import pytest

from fedfusion_jax import InputError
from fedfusion_jax.engine import devices


def slurm(visible, on_node, tasks, node=0, task=0):
    return {
        "CUDA_VISIBLE_DEVICES": visible,
        "SLURM_GPUS_ON_NODE": str(on_node),
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(task),
    }


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (slurm("0,1,2,3", 4, "1(x2)", node=1), [0, 1, 2, 3]),
        (slurm("0,1,2,3", 4, "4(x2)", task=2), [2]),
        (slurm("4,5,6,7", 4, "4(x10),2", node=10, task=1), [1, 3]),
        (slurm("2,3", 4, "2", task=1), [0, 1]),  # as under --gpus-per-task=2
        (slurm("0", 1, "4", task=3), [0]),
        (slurm("", 0, "2"), None),
        (slurm("0,1", 2, "1") | {"JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None),
    ],
)
def test_the_tasks_of_a_slurm_node_share_all_its_gpus(environment, gpus):
    assert devices.slurm_gpus(environment) == gpus


def test_more_tasks_than_gpus_are_refused():
    with pytest.raises(InputError, match="3 tasks and 2 GPUs"):
        devices.slurm_gpus(slurm("0,1", 2, "3"))


def test_determinism_adds_its_flags_and_keeps_the_users(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=2")
    devices.configure()
    assert "nondeterministic" not in os.environ["XLA_FLAGS"]
    devices.configure(deterministic=True)
    assert [flag for flag in os.environ["XLA_FLAGS"].split() if "gpu" in flag] == [
        "--xla_gpu_autotune_level=2",
        "--xla_gpu_exclude_nondeterministic_ops=true",
    ]
