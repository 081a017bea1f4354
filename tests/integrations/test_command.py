import csv
import pickle
import shlex
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from fedfusion_jax.engine import tensors
from fedfusion_jax.errors import InputError
from fedfusion_jax.integrations import checkpoints, fuse
from tests.integrations.cohorts import SETTINGS, WIDTH, cohort, run_command, weighted_mean


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(models, suffix=".safetensors"):
    paths = [Path(f"client{at}{suffix}") for at in range(len(models))]
    for path, model in zip(paths, models, strict=True):
        if suffix == ".npz":
            np.savez(path, **model)
        else:
            save_file(model, path, {"format": "pt", "site": path.stem})
    return paths


@pytest.mark.parametrize("source", [".npz", ".safetensors"])
@pytest.mark.parametrize("target", [".npz", ".safetensors"])
def test_files_fuse_as_models_in_memory_do(source, target, capsys):
    models = cohort()
    for model in models:
        model["0.weight"] = model["0.weight"].astype(jnp.bfloat16)
        if source == ".npz":
            model["3.weight"] = np.asfortranarray(model["3.weight"])
    examples = [10, 20, 30, 40, 50]
    run_command(*save(models, source), "--out", f"out{target}", "--examples", *examples, "--seed=3")
    expected, diagnostics = fuse(models, examples, key=3, settings=SETTINGS)
    written = dict(np.load("out.npz")) if target == ".npz" else load_file("out.safetensors")
    if target == ".npz":
        written["0.weight"] = written["0.weight"].view(jnp.bfloat16)
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(written[name], tensor, strict=True)
    output = capsys.readouterr().out
    assert "Normalisation layers (1): 1\n" in output
    row = f"client4{source} 50 0.3333 {diagnostics.weights[4]:.4f} {diagnostics.main_components[4]}"
    assert row in " ".join(output.split())


def test_each_component_gets_the_mean_of_its_own_clients():
    models, examples = cohort(), [10, 20, 30, 40, 50]
    command = [*save(models), "--out", "out.npz", "--per-component", "parts", "--examples"]
    Path("parts").mkdir()
    for name in ("component-7.npz", "notes.txt"):
        Path("parts", name).touch()
    with pytest.raises(InputError, match="--overwrite"):
        run_command(*command, *examples)
    run_command(*command, *examples, "--overwrite")
    rows = list(csv.DictReader(Path("parts/allocations.csv").read_text().splitlines()))
    assert [row["client"] for row in rows] == [f"client{at}.safetensors" for at in range(5)]
    common, rare = rows[0]["model"], rows[4]["model"]
    assert [row["model"] for row in rows] == [common] * 4 + [rare]
    assert {p.name for p in Path("parts").iterdir()} == {
        common,
        rare,
        "allocations.csv",
        "notes.txt",
    }
    for name, members in ((common, [1, 1, 1, 1, 0]), (rare, [0, 0, 0, 0, 1])):
        shares = [float(row[Path(name).stem.replace("-", "_")]) for row in rows]
        np.testing.assert_allclose(shares, members, atol=0.02)
        expected = weighted_mean(models, np.multiply(shares, examples), "3.weight")
        np.testing.assert_allclose(np.load(Path("parts", name))["3.weight"], expected, atol=1e-4)


def test_pytorch_loads_the_result_and_only_shared_metadata_is_kept():
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    run_command(*save(cohort()), "--out", "out.safetensors")
    nn = torch.nn
    net = nn.Sequential(
        nn.Linear(64, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10)
    )
    net.load_state_dict(load_file("out.safetensors"), strict=True)
    assert net[1].num_batches_tracked == 14
    with safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_explicit_layers_and_a_plot_that_keeps_names_as_text(capsys):
    paths = [Path(f"$a_{at}^$.npz") for at in range(5)]
    for path, model in zip(paths, cohort(), strict=True):
        np.savez_compressed(path, *model.values())
    layer = "scale=arr_2,shift=arr_3,mean=arr_4,variance=arr_5"
    run_command(*paths, "--out", "out.npz", "--norm-layers", layer, "--plot", "plot.svg")
    assert f"{fuse(cohort(), settings=SETTINGS)[1].weights[4]:.4f}" in capsys.readouterr().out
    assert ">$a_4^$.npz<" in Path("plot.svg").read_text()


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("3.bias", None, "lacks"),
        ("extra", np.zeros(1), "extra"),
        ("3.bias", np.zeros(11, np.float32), r"shape \(11,\)"),
        ("3.bias", np.zeros(10), "dtype float64"),
        ("3.bias", np.full(10, np.inf, np.float32), "NaN or infinity"),
        ("1.running_mean", np.full(WIDTH, np.nan, np.float32), "NaN or infinity"),
        ("1.running_mean", np.full(WIDTH, 1e20, np.float32), "of size 1e.20"),
        ("1.running_var", np.full(WIDTH, -1, np.float32), "negative"),
    ],
)
def test_a_fault_names_its_file_and_tensor_and_keeps_the_old_output(suffix, name, value, message):
    models = cohort()
    models[2] = {n: t for n, t in {**models[2], name: value}.items() if t is not None}
    Path("out.npz").write_text("old")
    with pytest.raises(InputError, match=message) as error:
        run_command(*save(models, suffix), "--out", "out.npz", "--overwrite")
    assert str(error.value).startswith(f"client2{suffix}")
    assert repr(name) in str(error.value)
    assert Path("out.npz").read_text() == "old"


def test_a_truncated_safetensors_file_names_the_tensor():
    paths = save(cohort())
    paths[1].write_bytes(paths[1].read_bytes()[:-4])
    with pytest.raises(InputError, match=r"client1.safetensors is truncated.*'3.weight'"):
        run_command(*paths, "--out", "out.npz")


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_file_cut_anywhere_is_refused(suffix):
    (path,) = save(cohort()[:1], suffix)
    content = path.read_bytes()

    @given(st.integers(0, len(content) - 1))
    def check(length):
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"{path.name} is .*truncated"):
            checkpoints.open_checkpoint(path)

    check()


def test_pickles_are_refused_whatever_their_name():
    Path("plain.safetensors").write_bytes(pickle.dumps(cohort()[0]))
    np.savez("objects.npz", model=np.array(cohort()[0], object))
    for name in ("plain.safetensors", "objects.npz"):
        with pytest.raises(InputError, match=f"{name}.* is a pickle"):
            run_command(name, "--out", "out.npz")


def test_the_suggested_line_converts_a_pytorch_file(monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.BatchNorm1d(3).state_dict(), "site a.pt")
    with pytest.raises(InputError, match="is a pickle") as error:
        run_command("site a.pt", "--out", "out.npz")
    _, _, code, *arguments = shlex.split(str(error.value).splitlines()[-1])
    # Nothing is unpickled here either: the loader is replaced, and must be asked for safety.
    state = torch.nn.BatchNorm1d(3).state_dict()
    monkeypatch.setattr(torch, "load", lambda path, device, weights_only: weights_only and state)
    monkeypatch.setattr(sys, "argv", ["-c", *arguments])
    exec(code, {})
    assert arguments[0] == "site a.pt"
    assert checkpoints.open_checkpoint(Path("site a.safetensors")).specs.keys() == state.keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--out client0.npz --overwrite", "one of the inputs"),
        ("--out link.npz --overwrite", "one of the inputs"),
        ("--out old.npz", "--overwrite"),
        ("--out new.npz --plot old.png", "--overwrite"),
        ("--out new.pt", "must end in"),
        ("--out nowhere/new.npz", "missing"),
        ("link.npz --out new.npz", "twice"),
        ("absent.npz --out new.npz", "not a file"),
    ],
)
def test_bad_paths_change_nothing(arguments, message):
    paths = save(cohort(), ".npz")
    Path("link.npz").symlink_to(paths[0])
    Path("old.npz").write_text("old")
    Path("old.png").write_text("old")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match=message):
        run_command(*paths, *arguments.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_full_disk_keeps_the_old_output(monkeypatch):
    def fail(file, *_):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints, "write_checkpoint", fail)
    paths = save(cohort())
    Path("out.npz").write_text("old")
    with pytest.raises(InputError, match="No space"):
        run_command(*paths, "--out", "out.npz", "--overwrite")
    assert Path("out.npz").read_text() == "old"
    assert len(list(Path().iterdir())) == 6


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_fifteen_files_take_the_memory_of_about_two(suffix):
    bulk = {f"bulk{at}": np.ones(100_000, np.float32) for at in range(10)}
    paths = save([{**model, **bulk} for model in cohort() * 3], suffix)
    run_command(*paths, "--out", f"compiled{suffix}")
    tracemalloc.start()
    try:
        run_command(*paths, "--out", f"out{suffix}")
        assert tracemalloc.get_traced_memory()[1] < 2.5 * paths[0].stat().st_size
    finally:
        tracemalloc.stop()


def test_the_arguments_load_nothing_heavy():
    code = (
        "import sys, fedfusion_jax.cli.fuse; "
        "print({'jax', 'numpy', 'matplotlib', 'torch', 'flwr'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_equal_models_are_equal_files():
    model, contents = cohort()[0], set()
    for _ in range(12):
        tensors.write(Path("model.safetensors"), model, {"name": "é"})
        contents.add(Path("model.safetensors").read_bytes())
    assert len(contents) == 1
    np.testing.assert_equal(tensors.read(Path("model.safetensors")), (model, {"name": "é"}))
