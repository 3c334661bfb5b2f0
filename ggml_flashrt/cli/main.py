"""The `ggml-flashrt` command."""

from importlib import import_module

import click

from ggml_flashrt import __version__
from ggml_flashrt.cli.entry import run

# The module in this package that has each command.
MODULES = {
    "build": "host",
    "bundle": "host",
    "calibrate": "calibrate",
    "compare": "compare",
    "doctor": "doctor",
    "path": "host",
    "qualify": "qualify",
    "quantize": "models",
    "serve": "serve",
    "synth": "models",
}


class LazyGroup(click.Group):
    """Imports only the command that runs, because importing all of them takes longer than a quick one does."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in MODULES:
            return getattr(import_module(f"{__package__}.{MODULES[cmd_name]}"), cmd_name)
        # Click takes its suggestions for a misspelt name from here.
        self.commands = {name: click.Command(name) for name in MODULES}
        return None


@click.group(cls=LazyGroup)
@click.version_option(__version__)
def cli() -> None:
    """Run NVFP4 models faster in llama.cpp, and prove that their output is still right."""


def main() -> None:
    run(cli, "ggml-flashrt")
