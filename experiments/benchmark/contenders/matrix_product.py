"""The machine's float32 matrix-product rate, in FLOP/s: the better of XLA's and NumPy's."""

import functools
import timeit

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from experiments.benchmark.work import Job, Serve
from fedfusion_jax.engine.devices import configure
from fedfusion_jax.round.placement import AXIS, Placement


def main(job: Job, serve: Serve) -> None:
    configure()
    devices = jax.devices()
    side = 1024 if jax.default_backend() == "cpu" else 8192
    matrices = np.random.default_rng(0).random((len(devices), side, side), np.float32)
    spread = jax.device_put(matrices, NamedSharding(Placement(devices).mesh, PartitionSpec(AXIS)))
    multiply = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    ways = [lambda: multiply(spread, spread).block_until_ready()]
    if jax.default_backend() == "cpu":
        ways.append(lambda: matrices @ matrices)

    def repeat() -> float:
        seconds = min(min(timeit.repeat(way, number=1, repeat=8)) for way in ways)
        return len(devices) * 2 * side**3 / seconds

    device = f"{len(devices)} × {devices[0].device_kind}"
    serve(repeat, version=f"JAX {jax.__version__}", device=device)
