"""Programs that are kept as they were traced: when they serve again, and when they must not."""

import os

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from fedfusion_jax import InputWarning
from fedfusion_jax.cli import commands
from fedfusion_jax.cli.parser import make_parser
from fedfusion_jax.engine import cache, program
from fedfusion_jax.engine.jobs import load_points, plan_jobs
from fedfusion_jax.engine.packing import Packed, unpack
from fedfusion_jax.errors import warn
from fedfusion_jax.settings.grid import expand
from tests.support import assert_close

SMALL = {"algorithm": "fedavg", "model": "linear", "clients": 4, "examples_per_client": 8}
BLANK = Packed({}, jax.tree.structure(()), ())


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """An empty folder of traced programs, which is in use whatever a test patches."""
    monkeypatch.setattr(cache, "folder", tmp_path / "traced")
    monkeypatch.setattr(cache, "keeps_traces", lambda: cache.folder is not None)
    cache.folder.mkdir()
    return cache.folder


def program_for(**changes):
    (job,) = plan_jobs(load_points(expand(SMALL | changes)))
    return program.Program(job, jax.devices()[:2])


def played(**changes):
    own = program_for(**changes)
    return own.compile()(own.place(own.first_states()), 0, 3)


def test_a_kept_program_serves_other_seeds_rates_and_rounds_without_tracing(kept):
    changes = {"seeds": [7], "lr": 0.3, "rounds": 2, "partition": "shards:2"}
    played()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program, "play_round", None)
        patch.setattr(program, "init", None)
        again = played(**changes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache, "folder", None)
        assert_close(again, played(**changes), 0, equal_nan=True)
    assert again[1].round.tolist() == [[1, 2]]


@pytest.mark.filterwarnings("ignore:With noise_seed")
def test_whatever_changes_the_program_changes_its_name(kept, tmp_path):
    table = tmp_path / "table.csv"
    regression = {"dataset": str(table), "task": "regression"}
    private = {"algorithm": "dp-fedavg:epsilon=8,noise_seed=0"}

    def write(scale):
        rows = [f"{n % 7},{scale * n}" for n in range(60)]
        table.write_text("\n".join(["x,label", *rows]))
        return regression

    variants = [
        lambda: {},
        lambda: {"local_epochs": 3},
        lambda: {"algorithm": "fedprox:mu=0.1"},
        lambda: {"algorithm": "fedprox:mu=0.2"},
        lambda: write(1),
        lambda: write(2),  # the same shapes, but the target's scale is in the program
        lambda: private | {"rounds": 2},
        lambda: private | {"rounds": 3},  # over which ε is spread
    ]
    names = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(program.Program, "_advance", lambda _, states, *rest: (states, (), BLANK))
        patch.setattr(cache, "_keep", lambda path, exported: names.append(path))
        for changes in variants:
            _ = program_for(**changes()).lowered
        with jax.default_matmul_precision("highest"):
            _ = program_for().lowered
        patch.setattr(cache, "_code", lambda: "another release")
        _ = program_for().lowered
    assert len(set(names)) == len(variants) + 2


def test_an_edit_of_the_source_counts_and_one_made_meanwhile_keeps_nothing(kept, monkeypatch):
    source = kept.parent / "package" / "round" / "play.py"
    source.parent.mkdir(parents=True)
    source.write_text("rate = 1")
    monkeypatch.setattr(cache, "_PACKAGE", source.parents[1])
    before = cache._code.__wrapped__()
    source.write_text("rate = 2")
    assert cache._code.__wrapped__() != before
    monkeypatch.setattr(cache, "_code", cache._code.__wrapped__)
    cache.traced(jax.jit(lambda x: 2 * x), [np.ones(2, "f")])
    assert not list(kept.iterdir())


def test_a_users_file_is_traced_every_time(kept, tmp_path):
    (tmp_path / "own.py").write_text("def loss(outputs, y):\n    return outputs.sum(1)\n")
    _ = program_for(loss=f"{tmp_path}/own.py:loss").lowered
    assert not list(kept.iterdir())


def test_a_function_that_warns_does_so_every_time(kept):
    def doubled(x):
        warn("Mind this.")
        return 2 * x

    for _ in range(2):
        with pytest.warns(InputWarning, match="Mind this"):
            cache.traced(jax.jit(lambda x: doubled(x)), [np.ones(2, "f")])


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:40] + b"?" + x[41:]]
)
def test_a_damaged_program_is_traced_and_kept_anew(kept, damage):
    function, x = jax.jit(lambda x: 2 * x), np.ones(2, "f")
    cache.traced(function, [x])
    (path,) = kept.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.traced(function, [x])(x).tolist() == [2, 2]
    assert cache.traced(None, [x])(x).tolist() == [2, 2]


def test_the_programs_used_longest_ago_make_room(kept, monkeypatch):
    function, x = jax.jit(lambda x: 2 * x), np.ones(2, "f")
    cache.traced(function, [x], "first")
    (first,) = kept.iterdir()
    monkeypatch.setattr(cache, "_TRACED_BYTES", 2.5 * first.stat().st_size)
    cache.traced(function, [x], "second")
    (second,) = set(kept.iterdir()) - {first}
    os.utime(first, (1, 1))
    os.utime(second, (2, 2))
    cache.traced(function, [x], "first")
    cache.traced(function, [x], "third")
    assert first.exists() and not second.exists() and len(list(kept.iterdir())) == 2


def test_packed_arrays_come_back_with_the_axes_that_they_gained():
    rows = {
        "counts": np.arange(24, dtype=np.int32).reshape(4, 2, 3) + 2**30,
        "flags": np.array([True, False, False, True]),
        "nested": {"empty": np.zeros((4, 0), "f"), "losses": np.array([1, np.nan, -3, 4], "f")},
        "round": np.arange(4, dtype=np.int32),
    }
    np.testing.assert_equal(unpack(*jax.vmap(Packed.of)(rows).plain()), rows)


@pytest.fixture
def compiled_directory(tmp_path):
    """An empty cache of compiled programs, which JAX has been given through its own setting."""
    previous_directory = jax.config.values["jax_compilation_cache_dir"]
    compilation_cache.set_cache_dir(str(tmp_path / "compiled"))
    compilation_cache.reset_cache()
    yield tmp_path / "compiled"
    jax.config.update("jax_enable_compilation_cache", True)
    compilation_cache.set_cache_dir(previous_directory)
    compilation_cache.reset_cache()


def compile_and_double():
    return jax.jit(lambda x: 2 * x)(np.ones(2, "f")).tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[: len(x) // 2], lambda x: x[:-99] + bytes([x[-99] ^ 1]) + x[-98:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_compiled_program_is_replaced(compiled_directory, damage):
    compile_and_double()
    (path,) = compiled_directory.glob("*-cache")
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert compile_and_double() == [2, 2] and path.read_bytes() != damaged
    os.utime(path, (1, 1))
    assert compile_and_double() == [2, 2] and path.stat().st_mtime == 1  # read, and not rewritten


def test_no_cache_turns_off_both_caches(compiled_directory, tmp_path):
    commands.start(make_parser().parse_args(["run", "--no-cache"]), tmp_path)
    assert compile_and_double() == [2, 2]
    assert not compiled_directory.exists() and not cache.keeps_traces()
