import subprocess
import sys

import pytest

from fedfusion_jax.cli import main


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: COMMAND"),
        ("run --round 3", "Did you mean --rounds?"),
        ("run --rounds three", "invalid int value"),
        ("run --rounds 0", "at least 1"),
        ("run --rounds 99999999999", "from 1 to 2,147,483,647"),
        pytest.param(
            f"run --seeds {' '.join(map(str, range(10_000)))}", "limit is 1,000", id="seeds"
        ),
        ("run --algorithm krum:byzantine=1000", "only 10 clients"),
        ("run --local-epochs 1000000000", "epochs"),
        ("run missing.toml", "Cannot read missing.toml"),
        ("run --resume", "needs --out"),
        ("run --out .", "is not a run folder"),
        ("run --coordinator 127.0.0.1:1", "together"),
        ("run --devices 99", "--devices is 99"),
        ("run --dataset broken.npz", "broken.npz"),
        ("run --partition dirichlett:1", "dirichlett"),
        ("run --clients 200 --examples-per-client 10", "200"),
        ("run --clients-per-round 11", "only 10 clients"),
        ("run --model resnet", "Did you mean resnet18?"),
        ("run --model lenet", "at least 16×16"),
        ("run --model bilstm", "needs text"),
        ("run --model none.py:Net", "does not exist"),
        ("run --norm none", "this model has none"),
        ("run --schedule cosine", "cosine:200"),
        ("run --algorithm fedfussion", "Did you mean fedfusion?"),
        ("run --algorithm fedprox:nu=1", "no option 'nu'"),
        ("run --algorithm fedprox:mu", "Write each option once"),
        ("run --algorithm fedprox:mu=high", "mu must be a number"),
        ("run --algorithm fedavg:norm_stats=pool", "average, pooled, frozen, auto, shared, local"),
        ("run --algorithm median:aggregator=krum", "its own aggregator"),
        ("run --algorithm median:client=fednova", "do not combine"),
        ("report nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_nothing(
    command, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.npz").write_bytes(b"PK\x03\x04")
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("fedfusion: error: ") and message in line
    assert [path.name for path in tmp_path.iterdir()] == ["broken.npz"]


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    return set(done.stdout.split())


def test_reading_the_arguments_imports_nothing_heavy():
    loaded = modules_after("from fedfusion_jax.cli import main; main(['run', '--wrong'])")
    assert not loaded & {"jax", "numpy", "matplotlib"}


def test_the_public_names_change_no_setting_and_load_no_extras():
    loaded = modules_after("""
import jax
before = dict(jax.config.values)
from fedfusion_jax import *
assert before.items() <= jax.config.values.items()
assert not jax._src.xla_bridge.backends_are_initialized()
import fedfusion_jax.fusion.vae
""")
    assert not loaded & {"tensorflow_datasets", "tensorflow", "matplotlib", "torch", "flwr"}
