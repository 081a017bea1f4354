"""Setting JAX up for a command-line run: CPU devices, memory and other hosts."""

import contextlib
import ctypes
import io
import os
import platform
import re
import sys
from collections.abc import Callable, Mapping

import jax
import numpy as np
from jax.experimental import multihost_utils

from fedfusion_jax.errors import InputError
from fedfusion_jax.resources import get_cpu_count

Arrays = dict[str, np.ndarray]

_MOST_CPU_DEVICES = 32
_MAX_REQUESTED_DEVICES = 64  # unless there are more cores; each CPU device starts its own threads
# By default XLA aborts when one CPU device waits 40 s for another, as it may for a large client.
_PATIENCE: dict[str, object] = {
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds": 86_400,
    "--xla_cpu_collective_call_terminate_timeout_seconds": 86_400,
    "--xla_cpu_collective_timeout_seconds": 86_400,
}
# Unrolled loops take an eighth of the time to compile, and run no faster.
_BREVITY = {"--xla_backend_extra_options": "xla_cpu_disable_loop_unrolling"}
# No kernels that add in any order, and no choice of kernels by timing.
_DETERMINISM = {"--xla_gpu_exclude_nondeterministic_ops": "true", "--xla_gpu_autotune_level": 0}
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. By default it hands the scratch space of
# XLA's matrix products back to the kernel, and faults it in again in every step.
_MALLOC = {-1: 2**28, -2: 2**26, -3: 2**25}


def configure(cpu_devices: int | None = None, deterministic: bool = False) -> None:
    """Make one CPU device for each core, or `cpu_devices`. Call it before JAX's first operation.

    A number that was already set, through JAX's option or `XLA_FLAGS`, stays.

    Raises:
      InputError: if `cpu_devices` exceeds both 64 and the number of usable cores.
    """
    core_count = get_cpu_count()
    if cpu_devices and cpu_devices > (max_count := max(core_count, _MAX_REQUESTED_DEVICES)):
        raise InputError(
            f"--devices is {cpu_devices}, and the limit is {max_count} with {core_count} usable "
            f"cores. Leave it out to use every core or accelerator."
        )
    if platform.libc_ver()[0] == "glibc":
        for option, size in _MALLOC.items():
            ctypes.CDLL(None).mallopt(option, size)
    # Every device calls LAPACK at once, and its threads would spin on the cores that they need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    flags = os.environ.get("XLA_FLAGS", "")
    wanted = _PATIENCE | _BREVITY | (_DETERMINISM if deterministic else {})
    added = [f"{flag}={value}" for flag, value in wanted.items() if flag not in flags]
    os.environ["XLA_FLAGS"] = " ".join([flags, *added]).strip()
    chosen = jax.config.values["jax_num_cpu_devices"] > 0 or "host_platform_device_count" in flags
    if not chosen:
        count = cpu_devices or min(core_count, _MOST_CPU_DEVICES)
        with contextlib.suppress(RuntimeError):  # JAX has started, with the devices that it has
            jax.config.update("jax_num_cpu_devices", count)


def return_free_memory() -> None:
    """Give the system back what the compiler has freed, which may be half of the process."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def slurm_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """This task's share of the GPUs that it can see. Left to itself, JAX gives each task one."""
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    counts = environment.get("SLURM_STEP_TASKS_PER_NODE")  # as in 2(x3),1
    if not visible or not counts or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpus = list(range(len(visible.split(","))))
    if len(gpus) < int(environment.get("SLURM_GPUS_ON_NODE", 0)) or len(gpus) == 1:
        return gpus  # Slurm has bound them to this task
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks = by_node[int(environment["SLURM_NODEID"])]
    if tasks > len(gpus):
        raise InputError(f"This node has {tasks} tasks and {len(gpus)} GPUs. Start fewer tasks.")
    return gpus[int(environment["SLURM_LOCALID"]) :: tasks]


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Join the other processes. Without arguments, JAX asks Slurm, Open MPI or the TPU runtime."""
    # JAX caches the first process's programs alone, and on a CPU a program from the cache waits
    # for ever on the others' freshly compiled ones.
    jax.config.update("jax_enable_compilation_cache", False)
    if coordinator is None:
        try:
            jax.distributed.initialize(local_device_ids=slurm_gpus(os.environ))
        except ValueError:
            raise InputError(
                "--distributed found no Slurm job, Open MPI job or TPU slice. Give --coordinator, "
                "--processes and --process-id instead."
            ) from None
        return
    loopback = coordinator.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator if loopback else None,
    )


def explain_failure(error: Exception) -> None:
    """Turn a lack of memory, or the loss of another process, into a message; else return."""
    text = str(error)
    if "RESOURCE_EXHAUSTED" in text:
        raise InputError(
            "A device ran out of memory. Add --resume with a lower --chunk, or start again with a "
            "lower --clients-per-round or --batch-size."
        ) from None
    if jax.process_count() > 1 and re.search("gloo|nccl|unavailable", text, re.IGNORECASE):
        print(
            f"fedfusion: error: Lost another process ({text.splitlines()[0][:200]}). The last "
            f"checkpoint is intact: start them all again with --resume.",
            file=sys.stderr,
            flush=True,
        )
        os._exit(2)  # an ordinary exit would wait minutes for the others to say goodbye


def is_writer() -> bool:
    """Whether this is the one process that touches the run folder."""
    return jax.process_index() == 0


def from_each_process(values: list[float]) -> np.ndarray:
    """`(processes, values)`, so that all can take the same decision."""
    own = np.asarray(values, np.float32)
    return own[None] if jax.process_count() == 1 else multihost_utils.process_allgather(own)


def from_writer(function: Callable[[], Arrays | None]) -> Arrays:
    """Call `function` in the writer alone; every process gets its arrays, or its `InputError`."""
    if jax.process_count() == 1:
        return function() or {}
    buffer = io.BytesIO()
    if is_writer():
        try:
            arrays = function() or {}
        except InputError as error:
            arrays = {"error": np.array(str(error))}
        np.savez(buffer, allow_pickle=False, **arrays)
    sent = np.frombuffer(buffer.getvalue(), np.uint8)
    high, low = multihost_utils.broadcast_one_to_all(np.array(divmod(len(sent), 2**30)))
    sent = sent if is_writer() else np.zeros(int(high) * 2**30 + int(low), np.uint8)
    received = multihost_utils.broadcast_one_to_all(sent).astype(np.uint8)
    arrays = dict(np.load(io.BytesIO(received.tobytes())))
    if "error" in arrays:
        raise InputError(str(arrays["error"]))
    return arrays
