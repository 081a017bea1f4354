"""Input past a limit is rejected before it is allocated."""

import struct
import tracemalloc

import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.data.checks import LIMIT_VARIABLE


def assert_rejected(words, message, capsys):
    assert main(words) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and len(line) < 600


@pytest.mark.parametrize("command", ["run", "tune", "report"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("rounds = " + "[" * 50_000 + "]" * 50_000, "16 levels", id="arrays"),
        pytest.param("rounds = " + "[" * 100 + "]" * 100, "16 levels", id="fewer arrays"),
        pytest.param("a = " + "{a = " * 5000 + "1" + "}" * 5000, "16 levels", id="inline tables"),
        pytest.param("a." * 400_000 + "b = 1", "16 levels", id="dotted key"),
        pytest.param("[" + "'a' . " * 900 + "b]", "16 levels", id="header"),
        pytest.param("rounds = " + "9" * 5000, "64 bits", id="5000 digits"),
        pytest.param("lr = " + "9" * 400, "64 bits, under 'lr'", id="400 digits"),
        pytest.param("[tune]\nseeds = [0x" + "f" * 9000 + "]", "'tune.seeds'", id="hexadecimal"),
    ],
)
def test_toml_past_a_limit_gets_one_message(command, text, message, tmp_path, capsys):
    (tmp_path / "config.toml").write_text(text)
    source = tmp_path if command == "report" else tmp_path / "config.toml"
    assert_rejected([command, str(source), "--out", str(tmp_path / "out")], message, capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--devices 100000", "--devices is 100000, and the limit is"),
        (f"--devices {10**30}", "--devices must be"),
        ("--algorithm ifca:clusters=2000000000", "clusters must be"),
        (f"--chunk {10**30}", "--chunk must be"),
        pytest.param(f"--algorithm fedavg:lr={'9' * 400}", "lr is too large", id="lr"),
    ],
)
def test_a_number_past_a_limit_gets_one_message(flags, message, tmp_path, capsys):
    assert main(["run", *flags.split(), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def make_arrays(row_count, x_shape, x_dtype, y_shape):
    rng = np.random.default_rng(0)
    x = rng.integers(1, 100, (row_count, *x_shape)).astype(x_dtype)
    if y_shape is None:
        return {"x": x}
    return {"x": x, "y": rng.integers(0, 2, (row_count, *y_shape), np.uint8)}


@pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
@pytest.mark.parametrize(
    ("task", "shapes"),
    [
        ("classification", (50_000, (1,), "uint8", ())),
        ("classification", (1000, (1000,), "bool", ())),
        ("classification", (1000, (32, 32), "uint16", ())),
        ("classification", (5000, (), "S2", ())),
        ("multilabel", (1000, (2,), "float32", (500,))),
        ("next-token", (100, (1000,), "uint8", None)),
    ],
)
def test_an_npz_within_the_limit_peaks_below_three_times_it(task, shapes, tmp_path, monkeypatch):
    path = tmp_path / "data.npz"
    np.savez(path, **make_arrays(*shapes))
    ff.load(path, task=task)  # imports the readers
    tracemalloc.start()
    ff.load(path, task=task)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.setenv(LIMIT_VARIABLE, str(peak_bytes / 3e9))
    with pytest.raises(ff.InputError, match="its arrays would take"):
        ff.load(path, task=task)
    monkeypatch.setenv(LIMIT_VARIABLE, str(2 * peak_bytes / 1e9))
    assert ff.load(path, task=task).task == task


@pytest.mark.parametrize("line_ending", ["\n", "\r"])
def test_short_lines_count_by_their_number(line_ending, tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text(line_ending.join(["a,label", *["0,1", "1,0"] * 10_000]))
    monkeypatch.setenv(LIMIT_VARIABLE, "0.001")  # 12 times the file's size
    with pytest.raises(ff.InputError, match="The 20,000 lines of"):
        ff.load(tmp_path / "a.csv")


def test_narrow_idx_and_parquet_rows_count_by_their_number(tmp_path, monkeypatch):
    labels = np.arange(20_000, dtype=np.uint8) % 2
    pd.DataFrame({"a": labels, "label": labels}).to_parquet(tmp_path / "a.parquet")
    for name, shape in {"images-idx3": (20_000, 1, 1), "labels-idx1": (20_000,)}.items():
        header = struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)
        (tmp_path / f"train-{name}-ubyte").write_bytes(header + labels.tobytes())
    monkeypatch.setenv(LIMIT_VARIABLE, "0.001")
    for source in (tmp_path, tmp_path / "a.parquet"):
        with pytest.raises(ff.InputError, match=LIMIT_VARIABLE):
            ff.load(source)
