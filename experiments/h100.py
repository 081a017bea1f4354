"""Compile the main cases for an H100 that need not be there, and read the programs.

It needs the packages jax-cuda13-pjrt and jax-cuda13-plugin, at JAX's version, and shows what would
run, never how fast.
"""

import argparse
import re
import sys
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import fedfusion_jax as ff
from fedfusion_jax.engine import memory
from fedfusion_jax.engine.jobs import Job, load_points, plan_jobs
from fedfusion_jax.engine.program import Program
from fedfusion_jax.settings import building
from fedfusion_jax.settings.grid import expand

_MEMORY = 80 * 10**9
_H100 = {  # the SXM5 card's figures, as XLA's own description of it has them
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{major: 9}",
}
_STANDARD = {"clients": 50, "examples_per_client": 300, "algorithm": "fedavg"}
CASES: dict[str, dict[str, Any]] = {
    "mlp": _STANDARD,
    "cnn": _STANDARD | {"model": "cnn"},
    "fedfusion": _STANDARD | {"model": "cnn", "algorithm": "fedfusion"},
    "auto": _STANDARD | {"model": "cnn", "algorithm": "fedfusion-auto", "clients_per_round": 10},
    "resnet18": _STANDARD | {"model": "resnet18", "clients_per_round": 10, "batch_size": 32},
}
_TO_HOST = r'\b(?:infeed|outfeed|send|recv)\(|custom_call_target="[^"]*callback|S\(5\)'


def absent_h100() -> Any:
    figures = " ".join(f"{name}: {value}" for name, value in _H100.items())
    about = f'gpu_device_info {{{figures}}} platform_name: "CUDA" dnn_version_info {{major: 9}}'
    return topologies.get_topology_desc("", "cuda", target_config=about, topology="1x1x1").devices


def job_of(settings: dict[str, Any]) -> Job:
    """On blank images of Fashion-MNIST's shape and number."""
    x, y = np.zeros((70_000, 28, 28, 1), np.uint8), np.arange(70_000) % 10
    x.reshape(len(x), -1)[:, :4] = np.arange(len(x), dtype=np.uint32)[:, None].view(np.uint8)
    dataset = ff.from_arrays(x[:60_000], y[:60_000], x[60_000:], y[60_000:])
    with mock.patch.object(building, "load_dataset", lambda *_: dataset):
        (job,) = plan_jobs(load_points(expand(settings)))
    return job


def read(job: Job, devices: Any) -> tuple[str, list[str]]:
    """What the compiled program shows, and what is wrong with it."""
    with mock.patch.object(memory, "free_bytes", lambda devices: _MEMORY):
        compiled = Program(job, devices).lowered.compile({"xla_gpu_autotune_level": 0})
    text, used = compiled.as_text(), compiled.memory_analysis()
    calls = [line for line in text.splitlines() if 'custom_call_target="__cudnn$conv' in line]
    kinds = [re.findall(r"__cudnn\$conv(\w+)", line)[0] for line in calls]
    cohort = job.config.clients_per_round or job.config.clients
    needs = memory.estimate(
        job.algorithm(), job.shapes, [job.lanes[0].data], cohort, job.batch_size
    )
    ours = sum(needs.parts(1, 1, cohort))
    xlas = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    xlas += used.temp_size_in_bytes
    loops = [line for line in text.splitlines() if " while(" in line]
    faults = {
        "a grouped convolution": any("feature_group_count" in line for line in calls),
        "no backward kernels": job.config.model != "mlp"
        and not {"BackwardInput", "BackwardFilter"} <= set(kinds),
        "a transfer to the host": bool(re.search(_TO_HOST, text)),
        "a shuffle loop": any("shuffle" in line for line in loops),
        "a memory estimate that is off by over 25%": abs(ours / xlas - 1) > 0.25,
    }
    counts = ", ".join(f"{kinds.count(kind)} {kind}" for kind in sorted(set(kinds))) or "no"
    summary = f"{counts} convolutions; {ours / 1e6:,.0f} MB estimated, {xlas / 1e6:,.0f} by XLA"
    return summary, [fault for fault, found in faults.items() if found]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.h100", description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)} (default: all)")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # which registers the plugin
    try:
        devices, failed = absent_h100(), False
    except (RuntimeError, NotImplementedError) as error:
        parser.error(f"{error}. Install jax-cuda13-pjrt and jax-cuda13-plugin=={jax.__version__}.")
    with mock.patch.object(jax, "default_backend", lambda: "gpu"):
        for name in names:
            summary, faults = read(job_of(CASES[name]), devices)
            print(f"{name}: {summary}. {'FAILED: ' + '; '.join(faults) if faults else 'Passed'}.")
            failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
