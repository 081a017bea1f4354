"""The command that `fedfusion demo` prints."""

import shlex
from pathlib import Path

from fedfusion_jax.cli import commands
from fedfusion_jax.cli.parser import make_parser


def test_the_printed_command_repeats_the_demo_in_a_new_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    demo = make_parser().parse_args(commands.demo_arguments(Path("chosen")))
    demo.out.mkdir()
    printed = capsys.readouterr().out.partition("The same as: fedfusion ")[2]
    repetition = make_parser().parse_args(shlex.split(printed))
    assert commands.settings_of(repetition) == commands.settings_of(demo) == commands.DEMO
    assert demo.out == Path("chosen") and not commands.folder_of(repetition).exists()
