"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import click

from ggml_flashrt.cli.build_request import build_options
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import require_writable
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.check_flags import note_files, require_check_flags, require_check_variables
from ggml_flashrt.host.rig import Rig, ignored_config, ignored_variables
from ggml_flashrt.overwrites import READER, note_input, note_output

Callback = Callable[..., None]
LARGEST_COUNT = 2**31 - 1  # the host's
POSITIVE = click.IntRange(1, LARGEST_COUNT)
WINDOW_SWITCH = "GGML_FLASHRT_NO_"
NO_GPU = "No GPU is in use, so no window can run."


class GuardedPath(click.Path):
    """A file that the output of no other option may replace."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = super().convert(value, param, ctx)
        note_input(Path(value), _label(param) if param else READER)
        return path


PATH = GuardedPath(path_type=Path)


def _label(parameter: click.Parameter) -> str:
    return parameter.opts[-1] if isinstance(parameter, click.Option) else parameter.human_readable_name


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


SETTING = Matching("NAME=VALUE", r"\w+=.*", "GGML_FLASHRT_NO_QKV=1")


def list_option(
    *names: str, default: str, least: int, help: str, most: int = LARGEST_COUNT
) -> Callable[[Callback], Callback]:
    def parse(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
        return sorted({click.IntRange(least, most)(item, parameter, context) for item in text.split(",")})

    return click.option(*names, default=default, show_default=True, metavar="N,...", callback=parse, help=help)


def output_file(_context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    """The callback of an option whose file is written, and is no model."""
    if path is not None:
        if path.suffix.lower() == ".gguf":
            raise UserError(f"{path} is named like a model; give another name for the output.")
        note_output(path, _label(parameter))
        require_writable(path)
        if path.exists():
            with path.open("rb") as file:
                if file.read(4) == b"GGUF":
                    raise UserError(f"{path} holds a model, which would be lost; give another name for the output.")
    return path


def _json_file(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if output_file(context, parameter, path):
        output_file(context, parameter, Path(f"{path}.partial"))  # a long check keeps its finished parts there
    return path


def _server_flags(_context: click.Context, _parameter: click.Parameter, flags: tuple[str, ...]) -> tuple[str, ...]:
    require_check_flags(flags)
    return flags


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
        if config := ignored_config(self.settings):
            notice(f"Ignoring {config}; give --set XDG_CONFIG_HOME={config.parents[1]} to use it in a check.")
        rig = Rig(ensure_builds(self.request), self.settings, self.verbose)
        require_known_switches(rig)
        if variables := rig.variables():
            click.echo("With " + " ".join(f"{name}={value}" for name, value in variables.items()))
        return rig


def require_known_switches(rig: Rig) -> None:
    if not any(name.startswith(WINDOW_SWITCH) for name in rig.settings):
        return
    known = [f"{WINDOW_SWITCH}BATCHED", *(window.switch for window in rig.windows)]
    for name in rig.settings:
        if name.startswith(WINDOW_SWITCH) and name not in known:
            raise UserError(f"--set {name} names no window; did you mean {get_close_matches(name, known, 1, 0)[0]}?")


json_option = click.option(
    "--json", type=PATH, callback=_json_file, metavar="FILE", help="Also write the results as JSON."
)
server_flags_argument = click.argument("flags", nargs=-1, callback=_server_flags, metavar="[-- llama-server flags]")


def check_options(command: Callback) -> Callback:
    """Add the options that every check has. The command gets them as `options`."""

    @json_option
    @click.option(
        "--set",
        "settings",
        multiple=True,
        type=SETTING,
        help="Set a variable for both builds. Switches in the environment are ignored. May be repeated.",
    )
    @click.option("-v", "--verbose", is_flag=True, help="Show the host's logs.")
    @build_options
    @functools.wraps(command)
    def wrapper(
        request: BuildRequest, settings: tuple[str, ...], verbose: bool, json: Path | None, **others: Any
    ) -> None:
        variables = dict(setting.split("=", 1) for setting in settings)
        require_check_variables(variables)
        for name, value in variables.items():
            note_files(value, f"--set {name}")
        command(options=CheckOptions(request, variables, verbose, json), **others)

    return wrapper


expect_option = click.option(
    "--expect",
    metavar="WINDOW,...",
    callback=lambda _context, _parameter, text: None if text is None else tuple(text.replace(",", " ").split()),
    help="The windows that must fire at one token. By default, those that the matchers promise.",
)
serial_option = click.option("--serial", is_flag=True, help="Never run the two builds side by side.")
