"""Write `format_3/` with release 08d4820. This records how the fixtures were made: never rerun it.

In a checkout of that commit, with the checkout's own environment:

    PYTHONPATH=. python PATH/generate_format_3.py /tmp/format_3

The output directory's path remains in the LoRA models' headers, so it must be a neutral one. Tests
then find the base checkpoint through config.toml, as they would for a run that has been moved.
"""

import contextlib
import csv
import importlib
import inspect
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # as in tests/conftest.py

import numpy as np

import fedfusion_jax as ff
from fedfusion_jax.cli import main
from fedfusion_jax.cli.parser import make_parser
from fedfusion_jax.runs.results import read_run
from tests.algorithms import test_contract
from tests.models import tiny_checkpoints
from tests.released.test_names import written as format_parameter

CHECKOUT = Path.cwd()
PAGES = {
    path.name: path.read_text("utf-8")
    for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
}
ARRAYS = "--dataset rows.npz --clients 6 --examples-per-client 14 --batch-size 6 --lr 0.05"
PATIENTS = "--dataset patients.csv --client-column site --batch-size 8"
RUNS = {  # the command, and the file to predict on
    "plain": (
        f"run {ARRAYS} --partition dirichlet:0.5 --clients-per-round 4 "
        "--algorithm fedavg fedfusion-auto fedavg:target=population",
        "new_rows.npz",
    ),
    "private": (
        f"run {ARRAYS} --model linear --algorithm dp-fedavg:clip=0.5,noise=1",
        "new_rows.npz",
    ),
    "asynchronous": (
        f"run {ARRAYS} --model linear --profiles lognormal:sigma=1 --clients-per-round 2 "
        "--algorithm fedbuff:concurrency=4",
        "new_rows.npz",
    ),
    "tuned": ("tune study.toml", "new_rows.npz"),
    "table": (
        f"run {PATIENTS} --label-column outcome --model linear --algorithm fedavg",
        "new_patients.csv",
    ),
    "regression": (
        f"run {PATIENTS} --task regression --label-column pulse --ignore-columns outcome "
        "--model plugin.py:Net --loss plugin.py:compute_absolute_error --algorithm fedbn",
        "new_patients.csv",
    ),
    "lora": (
        "run --dataset sentences.csv --text-column prompt --label-column response --model llama "
        "--lora 2 --clients 2 --batch-size 8 --lr 0.03 --algorithm fedavg",
        "new_sentences.csv",
    ),
}
STUDY = """\
dataset = "rows.npz"
model = "linear"
clients = 4
examples_per_client = 12
algorithm = ["fedprox"]

[tune]
trials = 4
metric = "loss"
validation = 30
stops = []
"""
PLUGIN = """\
from flax import linen as nn


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(4)(x))
        return nn.Dense(1)(nn.relu(x))


def compute_absolute_error(outputs, targets):
    return abs(outputs - targets)
"""
MODULES = ["", ".aggregators", ".attacks", ".augment", ".clients", ".data", ".data.partition"]
MODULES += [".fusion", ".integrations", ".models", ".runs.plots", ".runs.report", ".runs.results"]
MODULES += [".runs.tables", ".samplers", ".servers", ".timing", ".uplinks"]
RESULT_TYPES = {"Algorithm", "Cohort", "Dataset", "FederatedData", "History", "Info", "State"}
RESULT_TYPES |= {"Record", "Run"}  # users read these, and never call their constructors
HISTORY_FIELDS = ["clients", "weights", "train_loss", "test_loss", "client_accuracy_mean"]


def write_json(path, entries):
    """Write a dictionary with one entry on each line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def round_values(array):
    return [float(f"{value:.6g}") for value in np.ravel(array)]


def write_patients(path, row_count, rng):
    with Path(path).open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["site", "age", "sex", "saturation", "admitted", "pulse", "outcome"])
        for index in range(row_count):
            age = int(rng.integers(30, 90))
            writer.writerow(
                [
                    ["graz", "lund", "pisa"][index % 3],
                    "" if index % 11 == 4 else age,
                    rng.choice(["female", "male"]),
                    f"{rng.uniform(85, 100):.1f}%",
                    f"2020-{rng.integers(1, 13):02}-{rng.integers(1, 29):02}",
                    round(50 + age / 2 + rng.normal(0, 3), 1),
                    "ill" if age + rng.normal(0, 8) > 60 else "well",
                ]
            )


def write_inputs():
    rng, y = np.random.default_rng(0), np.arange(166) % 4
    x = (rng.normal(size=(166, 4)) + 2 * np.eye(4)[y]).astype(np.float32)
    np.savez("rows.npz", x=x[:120], y=y[:120], x_test=x[120:160], y_test=y[120:160])
    np.savez("new_rows.npz", x=x[160:])
    write_patients("patients.csv", 75, rng)
    write_patients("new_patients.csv", 6, rng)
    tiny_checkpoints.write_llama(Path("llama"))
    tiny_checkpoints.write_table(Path("sentences.csv"), 40)
    Path("new_sentences.csv").write_text("\n".join(["prompt", *tiny_checkpoints.TEXTS, ""]))
    Path("study.toml").write_text(STUDY)
    Path("plugin.py").write_text(PLUGIN)


def run_command(command):
    assert main(shlex.split(command)) == 0, command


def write_run(name, command, input_file):
    """Write a run of 2 rounds, its predictions, and its metrics when resumed to round 4."""
    run_command(f"{command} --rounds 2 --devices 1 --out {name}")
    client = "lund" if name == "regression" else None
    logits = {}
    for record in read_run(name).records:
        model = ff.load_model(name, record.algorithm, client=client)
        logits[record.algorithm] = round_values(model.logits(input_file))
    flags = f"--algorithm {next(iter(logits))}" + (f" --client {client}" if client else "")
    run_command(f"predict {name} {input_file} {flags} --out expected/{name}-predictions.csv")
    entries = {"input_file": input_file, "client": client, "flags": flags, "logits": logits}
    write_json(f"expected/{name}.json", entries)
    with tempfile.TemporaryDirectory() as directory:
        resumed = shutil.copytree(name, Path(directory) / name)
        run_command(f"run --resume --rounds 4 --devices 1 --out {resumed}")
        shutil.copy(resumed / "metrics.csv", f"expected/{name}-resumed.csv")
        if name in ("private", "asynchronous"):  # for epsilon and the simulated time
            shutil.copy(resumed / "rounds.csv", f"expected/{name}-rounds.csv")


def clean_runs(output_directory):
    """Delete the rendered files and the locks, and make the settings' paths relative."""
    for path in list(output_directory.rglob("*")):
        if path.name.endswith((".png", ".pdf", ".html", ".tex", ".lock", ".pyc")):
            path.unlink()
        elif path.name == "config.toml":
            path.write_text(path.read_text().replace(f"{output_directory}/", "../"))
        elif path.suffix in (".json", ".md"):
            path.write_text(path.read_text().replace(f"{output_directory}/", ""))


def collect_numbers():
    """Return the outputs of three rounds of each algorithm, for the contract test's first key."""
    numbers = {}
    for spec in test_contract.SPECS:
        test_contract.RELEASED[spec] = HISTORY_FIELDS  # selects the fields that are returned
        states, history = test_contract.three_rounds(spec)(test_contract.LANES)
        variables = test_contract.flat(test_contract.lane_of(states[-1].variables, 0))
        numbers[spec] = {"variables": round_values(variables)}
        numbers[spec] |= {name: round_values(history[name][0]) for name in HISTORY_FIELDS}
    return numbers


def collect_names():
    """Return the signature of each public name in the docs, and each command's flags."""
    words, names = set(re.findall(r"\w+", "\n".join(PAGES.values()))), {}
    for suffix in MODULES:
        module = importlib.import_module(f"fedfusion_jax{suffix}")
        exported = getattr(module, "__all__", None) or [
            name
            for name, value in vars(module).items()
            if getattr(value, "__module__", "").startswith("fedfusion_jax.")
            and (name.startswith("plot_") or suffix.rpartition(".")[2] in value.__module__)
        ]
        for name in sorted(words.intersection(exported)):
            value = getattr(module, name)
            is_called = callable(value) and name not in RESULT_TYPES and "Input" not in name
            parameters = inspect.signature(value).parameters.values() if is_called else []
            names[f"{module.__name__} {name}"] = [
                re.sub(r"=[A-Z]\w+\(.*", "=...", format_parameter(parameter))  # a named tuple
                for parameter in parameters
            ]
    for command, parser in make_parser()._subparsers._group_actions[0].choices.items():
        flags = [flag for flag in parser._option_string_actions if flag.startswith("--")]
        names[f"flags {command}"] = sorted(flags)
    return names


def collect_examples():
    """Return each page's code blocks as `[language, text]`, and the files in examples/."""
    pattern = re.compile(r"^```(\w+)\n((?s:.*?))^```|(?<=\n\n)((?:    .*\n)+)", re.MULTILINE)
    examples = {}
    for page, text in PAGES.items():
        for language, fenced, indented in pattern.findall(text):
            block = fenced or textwrap.dedent(indented)
            if not language and block.startswith("fedfusion "):
                language = "sh"
            elif not language and "ff." in block:
                language = "python"
            if language:
                examples.setdefault(page, []).append([language, block])
    for path in sorted(CHECKOUT.glob("examples/*.py")):
        examples[f"examples/{path.name}"] = [["python", path.read_text("utf-8")]]
    return examples


def write_fixtures(output_directory):
    (output_directory / "expected").mkdir(parents=True)
    with contextlib.chdir(output_directory):
        write_inputs()
        for name, (command, input_file) in RUNS.items():
            write_run(name, command, input_file)
        run_command("export lora --out adapter")
        clean_runs(output_directory)
        write_json("expected/names.json", collect_names())
        write_json("expected/examples.json", collect_examples())
        write_json("expected/numbers.json", collect_numbers())


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]).resolve())
