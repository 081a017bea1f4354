"""The code blocks, commands and example files of the docs at commit 08d4820 keep working."""

import ast
import functools
import inspect
import json
import runpy
import shlex
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.cli.commands import settings_of
from fedfusion_jax.cli.parser import make_parser
from fedfusion_jax.settings.algorithms import build_algorithm
from fedfusion_jax.settings.grid import expand
from tests.support import BOWL, KEY, Tiny, blobs

pytestmark = pytest.mark.filterwarnings("ignore::fedfusion_jax.InputWarning")
EXAMPLES = json.loads((Path(__file__).parent / "format_3/expected/examples.json").read_text())
PLUGIN_FILES = {"extending.md": "rules.py", "tuning.md": "mine.py"}
OFFLINE_BLOCKS = {  # the indices of the blocks that need no download and no file of the user's
    "README.md": [0, 1, 2],
    "algorithms.md": [0],
    "attacks.md": [0],
    "clock.md": [0],
    "compression.md": [0],
    "convergence.md": [0],
    "data.md": [0, 1, 2],
    "extending.md": [0, 1],
    "models.md": [0],
    "partitions.md": [0],
    "personalisation.md": [0],
    "pretrained.md": [0, 1],
    "results.md": [0, 1],
    "tasks.md": [0, 1, 3],
    "tuning.md": [0, 2],
}
EXAMPLE_STAGES = {  # a file's factory, and the argument of `fedavg` that takes its result
    "ditto": ("client", "client"),
    "fedntd": ("client", "client"),
    "fedsam": ("client", "client"),
    "logit_adjustment": ("rule", "client"),
    "power_of_choice": ("sampler", "sampler"),
    "top_k": ("uplink", "uplink"),
}


def get_blocks(page, language):
    return [text for block_language, text in EXAMPLES[page] if block_language == language]


def list_pages(language):
    return [page for page in EXAMPLES if get_blocks(page, language)]


def parse_commands(block):
    """Return the arguments of each `fedfusion` command in a shell block."""
    lines = block.replace("\\\n", "").splitlines()
    commands = [shlex.split(line.removeprefix("scripts/env "), comments=True) for line in lines]
    return [words[1:] for words in commands if words[:1] == ["fedfusion"]]


def write_page_files(page):
    """Write the files that `page` tells its reader to save."""
    if page in PLUGIN_FILES:
        Path(PLUGIN_FILES[page]).write_text(get_blocks(page, "python")[0])
    for text in get_blocks(page, "toml"):
        Path("study.toml").write_text(text)


def resolve_name(node, namespace):
    """Return the object that a dotted name rooted in `namespace` refers to, or else None."""
    root, *attributes = ast.unparse(node).split(".")
    if root not in namespace or not all(map(str.isidentifier, attributes)):
        return None
    return functools.reduce(getattr, attributes, namespace[root])


@pytest.mark.parametrize("page", list_pages("python"))
def test_the_names_resolve_and_take_the_documented_arguments(page):
    nodes, namespace = [*ast.walk(ast.parse("\n".join(get_blocks(page, "python"))))], {"ff": ff}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("fedfusion_jax"):
            if "flower" in node.module:
                pytest.importorskip("flwr")
            exec(ast.unparse(node), namespace)
    resolved_count = 0
    for node in nodes:
        if isinstance(node, ast.Attribute):
            resolve_name(node, namespace)
        elif isinstance(node, ast.Call) and (function := resolve_name(node.func, namespace)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(function).bind(*node.args, **keywords)
            resolved_count += 1
    assert resolved_count


@pytest.mark.parametrize("page", list_pages("sh"))
def test_the_commands_have_valid_flags_and_algorithms(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_page_files(page)
    for block in get_blocks(page, "sh"):
        for words in parse_commands(block):
            arguments = make_parser().parse_args(words)
            if arguments.command == "run":
                config = expand(settings_of(arguments))[""]
                for spec in config.algorithm:
                    build_algorithm(spec, BOWL, optax.sgd(0.1), {}, rounds=config.rounds)


@pytest.mark.thorough
@pytest.mark.parametrize("page", OFFLINE_BLOCKS)
def test_the_offline_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_page_files(page)
    namespace = {"__name__": "__main__"}
    for language, text in (EXAMPLES[page][index] for index in OFFLINE_BLOCKS[page]):
        if language == "python":
            exec(text, namespace)
        else:
            assert {main(words) for words in parse_commands(text)} == {0}, text


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*EXAMPLE_STAGES, "fedproto"])
def test_an_example_file_trains(name, tmp_path):
    (path := tmp_path / "example.py").write_text(get_blocks(f"examples/{name}.py", "python")[0])
    namespace, data = runpy.run_path(path), blobs([9, 14, 7])
    if name == "fedproto":
        algorithm = namespace[name](Tiny(0.0), optax.sgd(0.1))
    else:
        factory, stage = EXAMPLE_STAGES[name]
        algorithm = ff.fedavg(Tiny(0.0), optax.sgd(0.1), **{stage: namespace[factory]()})
    _, history = ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 5)
    assert np.isfinite(history.train_loss).all() and history.test_loss[-1] < history.test_loss[0]


def test_hooks_and_results_have_the_documented_attributes():
    arguments, data = {}, blobs([4, 4])

    def compute_loss(outputs, params, local):
        arguments["local"] = local
        return local.loss(outputs)

    def compute_weights(cohort):
        arguments["cohort"] = cohort
        return cohort.sizes

    client = ff.ClientRule(loss=compute_loss)
    algorithm = ff.fedavg(Tiny(), optax.sgd(0.1), client=client, aggregator=compute_weights)
    state, history = jax.eval_shape(
        lambda: ff.simulate(algorithm, ff.init(KEY, algorithm, data), data, 1)
    )
    documented = [
        (arguments["local"], "id key label_counts variables extras memory train fold features"),
        (arguments["local"], "batch loss objective batch_features"),
        (arguments["cohort"], "ids sizes losses messages models start remembered staleness"),
        (state, "variables server clients round key"),
        (history, "round clients weights train_loss dropped diverged outsized report evaluated"),
        (history, "bytes_up bytes_down test_accuracy test_loss class_accuracy to_frame"),
        (history, "client_accuracy_weighted client_accuracy_mean client_accuracy_worst"),
    ]
    for value, names in documented:
        assert [name for name in names.split() if not hasattr(value, name)] == []
