"""The `ggml-flashrt` command.

Its subcommands are the functions of this package that have `@click.command(...)` or `@click.group(...)` on them.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path

import click

from ggml_flashrt import __version__
from ggml_flashrt.cli.entry import run

NOT_SUBCOMMANDS = ("main", "update_docs")  # the latter works only in a checkout


@cache
def command_modules() -> dict[str, str]:
    """The module of each command. It is read from the source: importing them all takes longer than a quick one runs."""
    return {
        node.name.replace("_", "-"): path.stem
        for path in Path(__file__).parent.glob("[a-z]*.py")
        if path.stem not in NOT_SUBCOMMANDS
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(line).startswith(("click.command(", "click.group(")) for line in node.decorator_list)
    }


class LazyGroup(click.Group):
    """Imports only the command that runs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(command_modules())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if module := command_modules().get(cmd_name.replace("_", "-")):
            return getattr(import_module(f"{__package__}.{module}"), cmd_name.replace("-", "_"))
        # Click takes its suggestions for a misspelt name from here.
        self.commands = {name: click.Command(name) for name in command_modules()}
        return None


@click.group(cls=LazyGroup)
@click.version_option(__version__)
def cli() -> None:
    """Run quantized models faster in llama.cpp, and prove that their output is still right."""


def main() -> None:
    run(cli, "ggml-flashrt")
