import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import HealthCheck, settings

from fedfusion_jax.engine import cache

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# The tests' programs are tiny, so nearly all their time is compilation.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# huggingface_hub's HTTP client overflows on a timeout of more than about 2e6 seconds.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    thorough = (Path(__file__).parent / "thorough.txt").read_text().splitlines()
    for item in items:
        if item.name in thorough:
            item.add_marker("thorough")


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python each walk all of JAX's caches several times, and free them


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Share programs between all the tests' processes, away from the user's cache.

    It has no size limit, as JAX would then list the whole folder for each new entry. Set
    JAX_COMPILATION_CACHE_DIR to keep the programs from one run of the tests to the next.
    """
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["XDG_CACHE_HOME"] = str(shared / "cache")
    for name, value in {
        "jax_compilation_cache_dir": os.environ.get(
            "JAX_COMPILATION_CACHE_DIR", str(shared / "compiled")
        ),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    cache.use_compilation_cache()


@pytest.fixture
def monkeypatch(monkeypatch):
    """A kept program would not see a patch, and a patched one must not be kept."""
    monkeypatch.setattr(cache, "keeps_traces", lambda: False)
    return monkeypatch
