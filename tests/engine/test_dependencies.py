"""Plugin and checkpoint files are identified by their content, on resume and on load."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.engine import client_models, dependencies
from fedfusion_jax.engine.jobs import load_points
from fedfusion_jax.settings import plugins
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.tuning import tuner
from tests.models.tiny_checkpoints import write_format_3_inputs, write_llama, write_table

FORMAT_3 = Path(__file__).parents[1] / "integrations" / "pretrained_format_3"
SOURCES = {
    "net.py": """from flax import linen as nn
from net_parts.scaling import FACTOR
class Net(nn.Module):
    classes: int
    @nn.compact
    def __call__(self, x):
        return FACTOR * nn.Dense(self.classes)(x)
""",
    "net_parts/scaling.py": "FACTOR = 1\n",
    "loss.py": "from optax import softmax_cross_entropy_with_integer_labels as compute\n",
    "metric.py": "def compute(outputs, y):\n    return outputs[:, 0]\n",
    "weights.py": "def compute(cohort):\n    return cohort.ids + 1.0\n",
}
FLAGS = "--dataset data.npz --clients 2 --rounds 1 --model net.py:Net --loss loss.py:compute"
FLAGS += " --metric metric.py:compute --algorithm ditto:aggregator=weights.py:compute"


def resume(flags=""):
    return main(f"run --resume --out run --devices 1 {flags}".split())


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    with contextlib.chdir(directory := tmp_path_factory.mktemp("plugins")):
        Path("net_parts").mkdir()
        for name, source in SOURCES.items():
            Path(name).write_text(source)
        x = np.random.default_rng(0).normal(size=(40, 2))
        np.savez("data.npz", x=x, y=x.argmax(1))
        assert resume(FLAGS) == 0
    yield directory
    sys.path[:] = [entry for entry in sys.path if entry != str(directory)]


@pytest.fixture
def finished(finished_directory, monkeypatch):
    monkeypatch.chdir(finished_directory)
    yield
    for name, source in SOURCES.items():
        Path(name).write_text(source)


@pytest.mark.parametrize("name", SOURCES)
def test_an_edited_plugin_file_is_named(name, finished, capsys):
    Path(name).write_text(SOURCES[name] + "EDITED = True\n")
    assert resume("--rounds 2") == 2
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "has changed" in line]
    assert str(Path(name).resolve()) in line
    if name.startswith("net"):
        with pytest.raises(ff.InputError, match=f"{name} has changed"):
            ff.load_model("run", client=0)
    else:  # the file does not affect predictions
        assert ff.load_model("run", client=0).predict(np.eye(2)).shape == (2,)


def test_an_unchanged_plugin_file_may_move(finished, tmp_path, capsys):
    shutil.copytree("run", tmp_path / "run")
    command = f"run --resume --out {tmp_path}/run --devices 1 --loss".split()
    (tmp_path / "other.py").write_text(SOURCES["loss.py"] + "EDITED = True\n")
    assert main([*command, f"{tmp_path}/other.py:compute"]) == 2
    assert "other.py has changed" in capsys.readouterr().err
    assert main([*command, shutil.copy("loss.py", f"{tmp_path}/moved.py") + ":compute"]) == 0


def test_a_study_is_not_resumed_with_an_edited_plugin(finished, tmp_path, monkeypatch, capsys):
    settings = 'dataset = "data.npz"\nalgorithm = "fedavg"\nclients = 2\nloss = "loss.py:compute"'
    Path("study.toml").write_text(f"{settings}\n[tune]\ntrials = 2\n")
    command = f"tune study.toml --resume --devices 1 --out {tmp_path}/study".split()
    monkeypatch.setattr(tuner._Tuner, "search", lambda self: sys.exit("before the first trial"))
    with pytest.raises(SystemExit, match="first trial"):
        main(command)
    Path("loss.py").write_text(SOURCES["loss.py"] + "EDITED = True\n")
    assert main(command) == 2
    assert "loss.py has changed" in capsys.readouterr().err


def test_an_unscored_global_model_needs_allow_unscored(finished):
    with pytest.raises(ff.InputError, match=r"client=.*allow_unscored=True"):
        ff.load_model("run")
    stored = ff.load_model("run", allow_unscored=True).variables["params"]["Dense_0"]["kernel"]
    (path,) = Path("run/models").glob("*-seed0.safetensors")
    expected = client_models.read_model_file(path, "")[0]["params/Dense_0/kernel"]
    np.testing.assert_array_equal(stored, expected)


def test_an_edit_takes_effect_between_runs_and_not_during_one(tmp_path):
    (path := tmp_path / "constants.py").write_text("VALUE = 1\n")
    assert plugins.load_plugin(f"{path}:VALUE") == 1
    path.write_text("VALUE = 2\n")
    assert plugins.load_plugin(f"{path}:VALUE") == 1
    with dependencies.open_dependencies(tmp_path / "run"):
        assert plugins.load_plugin(f"{path}:VALUE") == 2


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "tokenizer_config.json", "added_tokens.json"]
)
def test_a_changed_checkpoint_file_is_named(name, tmp_path):
    settings = {"dataset": str(write_table(tmp_path / "table.csv")), "task": "next-token"}
    settings["algorithm"] = "fedavg"

    def pin_files(model):
        points = load_points(expand(settings | {"model": str(model)}))
        dependencies.pin_files(tmp_path / "record", points)

    pin_files(write_llama(tmp_path / "base"))
    pin_files(moved := (tmp_path / "base").rename(tmp_path / "moved"))
    content = json.loads((moved / name).read_text()) if (moved / name).exists() else {}
    (moved / name).write_text(json.dumps(content, indent=3))
    with pytest.raises(ff.InputError, match=f"moved/{name} has changed"):
        pin_files(moved)


def test_a_fine_tuning_of_format_3_predicts_and_resumes_as_it_did(tmp_path, monkeypatch, capsys):
    """Release 08d4820 wrote the run directory, and its predictions after rounds 1 and 2."""
    monkeypatch.chdir(tmp_path)
    write_format_3_inputs(tmp_path)
    shutil.copytree(FORMAT_3 / "run", "run")
    for round_count in (1, 2):
        assert round_count == 1 or resume("--rounds 2") == 0
        assert main(["predict", "run", "table.csv", "--out", "out.csv", "--overwrite"]) == 0
        expected = pd.read_csv(FORMAT_3 / f"round_{round_count}.csv")
        pd.testing.assert_frame_equal(pd.read_csv("out.csv"), expected, atol=1e-4)
    Path("base").rename("moved")
    assert resume("--model moved") == 0
    assert main(["export", "run", "--out", "adapter"]) == 2  # PEFT would honour is_causal
    assert "is_causal" in capsys.readouterr().err


def test_client_models_are_sharded_and_equal_ones_stored_once(tmp_path, monkeypatch):
    monkeypatch.setattr(client_models, "MAX_SHARD_BYTES", 32)
    path = tmp_path / "local-seed0-clients.safetensors"
    for values, file_count in [([0, 1, 2, 1, 3, 4, 0], 3), ([5, 6, 7], 2)]:
        client_models.write_client_models(path, ({"w": np.full(4, x, "f")} for x in values))
        assert len(list(tmp_path.iterdir())) == file_count
        models = client_models.ClientModels(path)
        assert [models.read_arrays(index)["w"][0] for index in range(len(values))] == values
    next(tmp_path.glob("*-clients-*")).unlink()
    with pytest.raises(ff.InputError, match="is missing"):
        client_models.ClientModels(path).read_arrays(2)
