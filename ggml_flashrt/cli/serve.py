"""The command that becomes llama-server."""

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

import click

from ggml_flashrt.calibration.serving import fp8_switches, require_calibration
from ggml_flashrt.cli.options import NO_GPU, PATH, build_options
from ggml_flashrt.console import notice
from ggml_flashrt.doctor.selfcheck.check import guard_switches
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.builds import library_path
from ggml_flashrt.host.port import require_free_port
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.serving.defaults import default_flags


# -m is not a click option, or click would read llama-server's -md and -mg as -m with a value.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED, metavar="-m MODEL [llama-server flags]")
@click.option("--no-self-check", is_flag=True, help="Run no self-check, and turn off no window that failed one.")
@click.option("--fp8", is_flag=True, help="Run dense prefill products in FP8, by the model's latest calibration.")
@click.option("--fp8-calibration", type=PATH, metavar="FILE", help="The same, by this calibration.")
@build_options
def serve(
    request: BuildRequest, flags: tuple[str, ...], no_self_check: bool, fp8: bool, fp8_calibration: Path | None
) -> None:
    """Become the patched llama-server, after building what is missing.

    On a GPU and build that it has not seen, it first checks the windows on tiny models, and turns off any that fail.
    It listens on 127.0.0.1 unless --host says otherwise.
    """
    models = [value for flag, value in pairwise(flags) if flag in ("-m", "--model")]
    if not models:
        raise UserError("no model was given; add -m MODEL.gguf.")
    model = check_model(Path(models[-1]))
    if fp8_calibration:
        require_calibration(fp8_calibration, model)
    require_free_port(flags, os.environ)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # nohup's choice stands
        signal.signal(signal.SIGHUP, lambda number, _frame: sys.exit(128 + number))
    builds = ensure_builds(request)
    if not builds.devices:
        notice(NO_GPU)
    switches = guard_switches(builds) if builds.devices and not no_self_check else {}
    if fp8 or fp8_calibration:
        switches |= fp8_switches(request, builds, model, fp8_calibration)
    if defaults := default_flags(model, builds.on_hopper, flags, os.environ):
        notice(f"Adding {' '.join(defaults)}, which is faster for this kind of model. Your own flags override it.")
    _become(builds.flashrt / "llama-server", [*defaults, *flags], os.environ | library_path(builds.flashrt) | switches)


def _become(program: Path, flags: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Python's handlers only note a signal, so one that came just before the exec would be lost."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    os.execve(program, [str(program), *flags], environment)
