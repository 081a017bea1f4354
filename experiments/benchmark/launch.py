"""How each contender is started, and why one cannot be."""

import functools
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# A new network namespace holds nothing but a loopback interface, which starts switched off.
LOOPBACK_ONLY = (
    *("unshare", "--map-root-user", "--net"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
)
_SHARE_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_TUNED = {
    "OMP_NUM_THREADS": "1",
    # glibc otherwise hands freed activations back to the kernel, and faults them in every step.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_TOP_PAD_": str(2**26),
}
_NO_TENSORFLOW = {"PYTHONPATH": str(Path(__file__).resolve().parent / "without_tensorflow")}
_FLOWER = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use the loopback address
    "RAY_worker_niceness": "0",
}


class Contender(NamedTuple):
    name: str
    module: str  # in `contenders`
    needs: tuple[str, ...]
    environment: Mapping[str, str]
    prefix: tuple[str, ...] = ()
    polls: bool = False  # it uses the CPU while idle, so it is suspended between its repeats


OURS = Contender("fedfusion-jax", "ours", ("fedfusion_jax",), _SHARE_GPU)
ORDINARY = Contender("PyTorch, ordinary loop", "pytorch_ordinary", ("torch",), {})
TUNED = Contender("PyTorch, tuned", "pytorch_tuned", ("torch",), _TUNED)
_PEFT = ("torch", "transformers", "peft")
PEFT = ORDINARY._replace(name="PEFT, ordinary loop", needs=_PEFT)
PEFT_TUNED = TUNED._replace(name="PEFT, tuned", needs=_PEFT)
VMAP = Contender("PyTorch, torch.func.vmap", "pytorch_vmap", ("torch",), {})
FEDJAX = Contender("FedJAX", "fedjax_loop", ("fedjax", "flax"), _SHARE_GPU | _NO_TENSORFLOW)
FLOWER = Contender(
    "Flower",
    "flower",
    ("flwr", "ray", "torch"),
    _TUNED | _NO_TENSORFLOW | _FLOWER,
    LOOPBACK_ONLY,
    polls=True,
)
MATRIX_PRODUCT = Contender("matrix product", "matrix_product", ("fedfusion_jax",), _SHARE_GPU)


@functools.cache
def _missing(python: str, modules: tuple[str, ...]) -> str:
    check = (
        "import sys, importlib.util as u; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"
    )
    found = subprocess.run([python, "-c", check, *modules], capture_output=True, check=True)
    return ", ".join(found.stdout.decode().split())


def why_absent(contender: Contender, python: str) -> str | None:
    """Why `contender` cannot run under `python`; `None` if it can."""
    if missing := _missing(python, contender.needs):
        return f"not installed: {missing}"
    if contender.prefix and (
        not shutil.which(contender.prefix[0])
        or subprocess.run([*contender.prefix, "true"], capture_output=True).returncode
    ):
        return (
            "it runs only in a loopback-only network namespace, which unshare and ip did not make"
        )
    return None
