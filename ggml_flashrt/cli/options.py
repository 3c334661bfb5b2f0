"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import require_writable
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.rig import Rig, ignored_variables

Callback = Callable[..., None]
PATH = click.Path(path_type=Path)
POSITIVE = click.IntRange(min=1)
NO_GPU = "No GPU is in use, so no window can run."


class Matching(click.ParamType):
    """Text that must match a pattern."""

    def __init__(self, name: str, pattern: str, example: str) -> None:
        self.name = name
        self._pattern = pattern
        self._example = example

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not re.fullmatch(self._pattern, value):
            self.fail(f"{value!r} should look like {self._example}.", param, ctx)
        return value


def list_option(*names: str, default: str, least: int, help: str) -> Callable[[Callback], Callback]:
    def parse(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
        return sorted({click.IntRange(min=least)(item, parameter, context) for item in text.split(",")})

    return click.option(*names, default=default, show_default=True, metavar="N,...", callback=parse, help=help)


def output_file(_context: click.Context, _parameter: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix == ".gguf":
            raise UserError(f"{path} is named like a model; give another name for the output.")
        require_writable(path)
    return path


def build_options(command: Callback) -> Callback:
    """Add the options that choose a build. The command gets them as `request`."""

    @click.option("--cpu", is_flag=True, help="Use a CPU build, even where there is a GPU.")
    @click.option(
        "--arch",
        multiple=True,
        type=Matching("N", r"[1-9]\d{1,2}[af]?", "90, for sm_90"),
        help="Build for sm_N instead of this machine's GPU. May be repeated.",
    )
    @click.option("--source", type=PATH, metavar="DIR", help="Build a copy of this llama.cpp, not the pinned one.")
    @functools.wraps(command)
    def wrapper(cpu: bool, arch: tuple[str, ...], source: Path | None, **others: Any) -> None:
        command(request=BuildRequest(cpu, arch, source), **others)

    return wrapper


@dataclass(frozen=True)
class CheckOptions:
    request: BuildRequest
    settings: dict[str, str]
    verbose: bool
    json: Path | None

    def open_rig(self) -> Rig:
        """Build what is missing. Call it once the input is known to be good."""
        if ignored := ignored_variables():
            notice(f"Ignoring {', '.join(ignored)} from the environment; give --set NAME=VALUE to use one in a check.")
        rig = Rig(ensure_builds(self.request), self.settings, self.verbose)
        if variables := rig.variables():
            click.echo("With " + " ".join(f"{name}={value}" for name, value in variables.items()))
        return rig


json_option = click.option(
    "--json", type=PATH, callback=output_file, metavar="FILE", help="Also write the results as JSON."
)


def check_options(command: Callback) -> Callback:
    """Add the options that every check has. The command gets them as `options`."""

    @json_option
    @click.option(
        "--set",
        "settings",
        multiple=True,
        type=Matching("NAME=VALUE", r"\w+=.*", "GGML_FLASHRT_NO_QKV=1"),
        help="Set a variable for both builds. Switches in the environment are ignored. May be repeated.",
    )
    @click.option("-v", "--verbose", is_flag=True, help="Show the host's logs.")
    @build_options
    @functools.wraps(command)
    def wrapper(
        request: BuildRequest, settings: tuple[str, ...], verbose: bool, json: Path | None, **others: Any
    ) -> None:
        variables = dict(setting.split("=", 1) for setting in settings)
        command(options=CheckOptions(request, variables, verbose, json), **others)

    return wrapper


expect_option = click.option(
    "--expect",
    metavar="WINDOW,...",
    callback=lambda _context, _parameter, text: None if text is None else tuple(text.replace(",", " ").split()),
    help="The windows that must fire at one token. By default the model's tensors decide.",
)
serial_option = click.option("--serial", is_flag=True, help="Never run the two builds side by side.")
