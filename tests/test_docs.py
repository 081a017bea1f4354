"""The notebooks and the manual's examples run."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import jax
import nbformat
import pytest
from nbclient import NotebookClient

from fedfusion_jax.cli import main
from fedfusion_jax.results.reader import read_run
from fedfusion_jax.settings.grid import expand
from fedfusion_jax.settings.registry import PARTS, look_up
from fedfusion_jax.settings.toml import read_settings
from scripts.tables import filled

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_and_draws(path, tmp_path):
    notebook = NotebookClient(nbformat.read(path, 4), timeout=600).execute(cwd=str(tmp_path))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)


def test_the_readmes_python_runs():
    names = {}
    exec("\n".join(blocks("README.md", "python")), names)
    assert names["histories"].test_accuracy[:, -1].min() > 0.3  # chance is 0.1


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """scripts/try-install runs the demo, and checks its result with scripts/check_demo.py."""
    monkeypatch.chdir(tmp_path)
    lines = "".join(blocks("README.md", "sh")).replace("\\\n", "").splitlines()
    commands = [line.partition("fedfusion ")[2] for line in lines if "fedfusion " in line]
    demo, *others = (shlex.split(command, comments=True) for command in commands)
    assert demo == ["demo"] and [main(arguments) for arguments in others] == [0, 0]
    assert read_run("runs/mine").summary["warnings"] == []
    assert "Adjusted mean (%)" in Path("runs/mine/report.html").read_text("utf-8")


@pytest.mark.parametrize("page", ["docs/extending.md", "docs/models.md"])
def test_a_pages_example_trains(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    ff, algorithm = names["ff"], names["algorithm"]
    data = ff.federate(ff.load("digits"), "iid", 3, 100)
    _, history = ff.simulate(algorithm, ff.init(jax.random.key(0), algorithm, data), data, 3)
    assert history.train_loss[-1] < history.train_loss[0]


@pytest.mark.parametrize(
    "path",
    [p for p in sorted(ROOT.glob("src/**/*.py")) if ">>> " in p.read_text("utf-8")],
    ids=lambda p: p.stem,
)
def test_a_docstrings_example_runs(path):
    name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    module = importlib.import_module(name)
    failed, tried = doctest.testmod(module)
    assert tried and not failed
    for test in doctest.DocTestFinder().find(module):
        assert not test.examples or test.examples[-1].want, f"{test.name} shows no output"


def test_every_part_has_an_example():
    for stage, known in PARTS.items():
        for name in known:
            assert ">>> " in look_up(stage, name, known).__doc__, name


def test_the_manuals_tables_are_up_to_date():
    for page in PAGES:
        text = page.read_text("utf-8")
        assert filled(text) == text, f"run python -m scripts.tables for {page.name}"


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("experiments/configs/*.toml")), ids=lambda p: p.stem
)
def test_a_committed_configuration_is_valid(path):
    assert len(expand(read_settings(path))) == (3 if path.stem == "authors-cifar10" else 1)
