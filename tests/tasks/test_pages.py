"""The pages on tasks run as written."""

import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.cli.parser import make_parser
from fedfusion_jax.settings import building
from fedfusion_jax.settings.config import FIELDS
from fedfusion_jax.settings.grid import expand

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_the_python_on_tasks_runs():
    names = {}
    exec("\n".join(blocks("tasks.md", "python")), names)
    assert names["history"].test_rmse[-1] == pytest.approx(0.3, abs=0.05)
    assert names["histories"].test_accuracy[:, -1].min() > 0.3  # chance is 0.1


@pytest.mark.parametrize("page", ["tasks.md", "hospitals.md", "personalisation.md"])
def test_a_pages_command_finds_its_data_model_and_algorithms(page, tmp_path, monkeypatch):
    """Up to the training, which other tests cover."""
    monkeypatch.chdir(tmp_path)
    Path("shakespeare.txt").write_text(
        "".join(f"{name}:\n{'What say you to this? ' * 9}\n\n" for name in "ABCDEFGHIJ" * 2)
    )
    Path("heart").mkdir()
    rows = np.random.default_rng(0).integers(0, 5, (2, 30, 14))
    for site, table in zip(["cleveland", "va"], rows, strict=True):
        np.savetxt(f"heart/processed.{site}.data", table, "%.1f", ",")
    words = shlex.split(blocks(page, "sh")[0].replace("\\\n", ""))[1:]
    flags = vars(make_parser().parse_args(words))
    (config,) = expand({name: flags[name] for name in FIELDS if flags[name] is not None}).values()
    dataset = building.load_dataset(config)
    config = building.resolve(config, dataset)
    data = ff.federate(dataset, config.partition, config.clients)
    model = building.build_model(config, dataset)
    algorithm = building.algorithm_for(config, config.algorithm[-1], model)
    jax.eval_shape(lambda: ff.init(jax.random.key(0), algorithm, data))
    assert data.clients == (2 if page == "hospitals.md" else 10)


def test_the_hospitals_page_predicts_for_its_new_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    new, shown = blocks("hospitals.md", "csv")
    Path("new.csv").write_text(new)
    Path("heart").mkdir()
    first = np.array([*new.splitlines()[1].split(","), 0], float)
    for seed, site in enumerate(["cleveland", "va"]):
        rows = first + np.random.default_rng(seed).normal(size=(30, 14)) * (1 + first / 3)
        np.savetxt(f"heart/processed.{site}.data", rows, "%.1f", ",")
    run, predict = (shlex.split(b.replace("\\\n", ""))[1:] for b in blocks("hospitals.md", "sh"))
    quick = "--algorithm fedavg --seeds 0 --rounds 1 --devices 1"
    assert main([*run, *quick.split()]) == main(predict) == 0
    written = Path("predictions.csv").read_text()
    assert [line.split(",")[::4] for line in written.splitlines()] == [
        line.split(",")[::4] for line in shown.splitlines()
    ]
