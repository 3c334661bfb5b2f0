"""The `env` command."""

import os
import shlex
from pathlib import Path

import click

from ggml_flashrt.cli.model_options import cache_options
from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.cli.serve import fp8_options
from ggml_flashrt.doctor.selfcheck.check import checked_switches
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.builds import SERVER
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.serving.defaults import UBATCH_VARIABLE, default_flags
from ggml_flashrt.serving.devices import recall_devices
from ggml_flashrt.serving.fp8 import Fp8
from ggml_flashrt.serving.model import outline
from ggml_flashrt.serving.self_check import model_switches
from ggml_flashrt.serving.settings import read_settings


@click.command()
@click.option("-m", "--model", type=PATH, metavar="MODEL", help="Also print what `serve` would add for this GGUF.")
@cache_options
@fp8_options
@build_options
def env(request: BuildRequest, model: Path | None, cache: KvCache, fp8: bool, fp8_calibration: Path | None) -> None:
    """Print the variables that `serve` would set, for a llama-server that you start yourself.

    Each line is NAME=VALUE, as a shell or systemd reads it. They are the switches of the remembered self-check, which
    runs first if there is none. If every window passed, there may be no line.
    """
    header, settings = outline(model) if model else None, read_settings(cache.flags, os.environ)
    in_fp8 = Fp8(model, fp8_calibration) if fp8 or fp8_calibration else None
    builds = ensure_builds(request, SERVER)
    recall_devices(builds)
    variables = checked_switches(builds)
    if header:
        variables |= model_switches(builds, header, settings, variables)
    if in_fp8:
        variables |= in_fp8.switches(request, builds, settings)
    if header and (defaults := default_flags(header, builds.on_hopper, list(settings), {})):
        _flag, variables[UBATCH_VARIABLE] = defaults
    for name, value in variables.items():
        click.echo(f"{name}={shlex.quote(value)}")
