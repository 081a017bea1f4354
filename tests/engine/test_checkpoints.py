import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fedfusion_jax as ff
from fedfusion_jax.engine import checkpoints
from fedfusion_jax.engine.states import load_state, save_state
from tests.support import BOWL, KEY, assert_close, constants

ARRAYS = {
    "floats": np.float32([[1, 2, 3], [4, 5, np.nan]]).T,
    "half": np.array([1.5], jnp.bfloat16),
    "flag": np.array(True),
    "empty": np.zeros((2, 0), np.int32),
}
FORMAT_1 = Path(__file__).parent.parent / "released/parts/checkpoints/8a0f30f2e953"


def assert_restores(folder):
    restored = checkpoints.restore(folder)
    assert {k: (x.dtype, x.shape, x.tobytes()) for k, x in restored.items()} == {
        k: (x.dtype, x.shape, x.tobytes()) for k, x in ARRAYS.items()
    }


@pytest.mark.parametrize("name", ["exp[1]", r"runs\a", "*?{a,b}", "100% é#x", "gs:", "~", "a\nb"])
def test_a_folder_of_any_name_keeps_just_the_latest_checkpoint(tmp_path, name):
    checkpoints.save(tmp_path / name, 9, {"a": np.arange(3)})
    checkpoints.save(tmp_path / name, 10, ARRAYS)
    assert_restores(tmp_path / name)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / name, tmp_path / name / "10.safetensors"]


def test_no_flipped_bit_anywhere_in_the_file_changes_the_arrays_unnoticed(tmp_path):
    checkpoints.save(tmp_path, 1, ARRAYS)
    path = tmp_path / "1.safetensors"
    content = path.read_bytes()
    for at, bit in enumerate(np.random.default_rng(0).integers(8, size=len(content)).tolist()):
        path.write_bytes(content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :])
        with pytest.raises(ff.InputError, match="is damaged"):
            checkpoints.restore(tmp_path)


def test_a_checkpoint_that_does_not_read_back_replaces_none(tmp_path, monkeypatch):
    checkpoints.save(tmp_path, 1, ARRAYS)
    save = safetensors.numpy.save
    monkeypatch.setattr(safetensors.numpy, "save", lambda *given: save(*given)[:-1] + b"\xff")
    with pytest.raises(ff.InputError, match=r"does not read back.*Earlier checkpoints are intact"):
        checkpoints.save(tmp_path, 2, {"a": np.arange(3)})
    assert_restores(tmp_path)


def test_a_full_disk_and_a_damaged_checkpoint_of_format_1_leave_no_traceback(tmp_path):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    for path in old.glob("**/d/*"):
        path.write_bytes(path.read_bytes()[:20])
    script = """
import resource, sys, numpy as np
from pathlib import Path
from fedfusion_jax import InputError
from fedfusion_jax.engine import checkpoints
folder = Path(sys.argv[1])
checkpoints.save(folder / "new", 1, {"a": np.arange(3)})
try:
    checkpoints.restore(folder / "old")
except InputError as error:
    print(error)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # writes fail, as on a full disk
try:
    checkpoints.save(folder / "new", 2, {"a": np.zeros(100_000)})
except InputError as error:
    print(error)
print(checkpoints.restore(folder / "new")["a"])
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "is damaged" in done.stdout and "checkpoints are intact" in done.stdout, done.stderr
    assert done.stdout.endswith("[0 1 2]\n") and "Traceback" not in done.stderr


def test_a_saved_state_goes_on_as_the_unsaved_one_does(tmp_path):
    data, path = constants([1, 3], [2, 2]), tmp_path / "state.safetensors"
    algorithm = ff.scaffold(BOWL, optax.sgd(0.1))
    one_round = jax.jit(ff.make_round(algorithm, clients_per_round=1))
    first = ff.init(KEY, algorithm, data)
    state = one_round(first.replace(key=jax.random.key(5)), data)[0]
    save_state(path, state)
    assert_close(one_round(load_state(path, first), data), one_round(state, data), 0)

    for request, message in [
        (lambda: load_state(path, ff.init(KEY, algorithm, constants([1], [2]))), r"\[1, 1\] now"),
        (lambda: load_state(tmp_path, first), "There is no file"),
        (lambda: save_state(path, (state, None)), "pass the first"),
        (lambda: save_state(path / "below", state), "Cannot write"),
    ]:
        with pytest.raises(ff.InputError, match=message):
            request()
