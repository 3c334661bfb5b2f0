"""Every command is found, and only the one that runs is imported."""

import subprocess
import sys

import click
import pytest

from ggml_flashrt import layout
from ggml_flashrt.cli.main import cli, command_modules

RELEASED = ("build", "bundle", "calibrate", "compare", "doctor", "path", "qualify", "quantize", "serve", "synth")
SCRIPTS = [path.stem for path in (layout.PROJECT / "harness").glob("[a-z]*.py")]


@pytest.mark.parametrize("name", [*RELEASED, *SCRIPTS])
def test_released_commands_and_harness_scripts_are_subcommands(name):
    listed, context = name.replace("_", "-"), click.Context(cli)
    assert listed in cli.list_commands(context)
    assert cli.get_command(context, name).name == listed


def test_a_command_imports_no_other():
    code = "import sys; from ggml_flashrt.cli.main import cli; cli.get_command(None, 'path'); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], cwd=layout.PROJECT, capture_output=True, text=True, check=True)
    modules = {f"ggml_flashrt.cli.{module}" for module in command_modules().values()}
    assert modules & set(done.stdout.split()) == {f"ggml_flashrt.cli.{command_modules()['path']}"}
