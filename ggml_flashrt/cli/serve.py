"""The command that becomes llama-server."""

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import click

from ggml_flashrt.cli.options import NO_GPU, PATH, Callback, build_options
from ggml_flashrt.console import notice
from ggml_flashrt.doctor.selfcheck.check import guard_switches
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.builds import SERVER, Builds, library_path
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.host.port import require_free_port
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.serving.defaults import default_flags
from ggml_flashrt.serving.devices import REQUIRE_GPU, no_gpu, recall_devices
from ggml_flashrt.serving.fp8 import Fp8
from ggml_flashrt.serving.model import downloaded_model, local_path, outline
from ggml_flashrt.serving.report import VERSION, describe_start
from ggml_flashrt.serving.self_check import model_switches
from ggml_flashrt.serving.settings import RECIPE, Settings, as_flags, is_inquiry, read_settings


def fp8_options(command: Callback) -> Callback:
    own = "Run dense prefill products in FP8, by the model's calibration for the server's ubatch."
    named = click.option("--fp8-calibration", type=PATH, metavar="FILE", help="The same, by this calibration.")
    return click.option("--fp8", is_flag=True, help=own)(named(command))


# No option has a short form, or click would find it inside llama-server's -md and -hf.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("flags", nargs=-1, type=click.UNPROCESSED, metavar="[llama-server flags]")
@click.option("--require-gpu", is_flag=True, help=f"Refuse to start without a working GPU, as {REQUIRE_GPU}=1 does.")
@click.option("--no-self-check", is_flag=True, help="Run no self-check, and use no result of an earlier one.")
@fp8_options
@click.option("--fp8-first-prompt", is_flag=True, help="As --fp8, and calibrate again on the first real prompt.")
@build_options
def serve(
    request: BuildRequest,
    flags: tuple[str, ...],
    no_self_check: bool,
    fp8: bool,
    fp8_calibration: Path | None,
    require_gpu: bool = False,
    fp8_first_prompt: bool = False,
) -> None:
    """Become the patched llama-server, after building what is missing.

    It takes llama-server's flags, such as -m MODEL.gguf, its LLAMA_ARG_* variables and its config.ini; -h lists them.
    On a GPU and build that it has not seen, it first checks the windows on tiny models, and turns off any that fail.
    For a new model it also checks and times a few of its layers, and turns off what is slower than stock.
    It listens on 127.0.0.1 unless --host says otherwise.
    """
    if is_inquiry(flags):
        _become(ensure_builds(request, SERVER), flags, os.environ)
    environment = os.environ | ({REQUIRE_GPU: "1"} if require_gpu else {})
    require_gpu = environment.get(REQUIRE_GPU, "") not in ("", "0")
    settings = read_settings(flags, environment)
    if RECIPE not in settings:
        require_free_port(as_flags(settings, "--host", "--port", "--reuse-port"), {})
    path = local_path(settings)
    model = outline(path) if path else None
    in_fp8 = Fp8(path, fp8_calibration, fp8_first_prompt) if fp8 or fp8_calibration or fp8_first_prompt else None
    if require_gpu and not installed_gpus():  # before a build for the CPU would begin
        raise no_gpu("NVIDIA's driver finds none")

    builds = ensure_builds(request, SERVER)
    recall_devices(builds)
    if require_gpu and not builds.devices:
        raise no_gpu(f"the builds in {builds.root} can use none")
    if builds.devices and not no_self_check:
        failed = guard_switches(builds)
        served = model or downloaded_model(settings)
        environment |= failed | (model_switches(builds, served, settings, failed) if served else {})
    if in_fp8:
        environment |= in_fp8.switches(request, builds, settings)
    if not builds.devices:
        notice(f"{VERSION}: {NO_GPU}")
        _become(builds, flags, environment)
    _become(builds, [*_report(builds, model, settings, environment), *flags], environment)


def _report(builds: Builds, local: Model | None, settings: Settings, environment: Mapping[str, str]) -> list[str]:
    """Returns the flags to add. A download gets none, or its first start would differ from its second."""
    model = local or downloaded_model(settings)
    for line in describe_start(builds, model, settings, environment):
        notice(line)
    defaults = default_flags(model, builds.on_hopper, list(settings), {}) if model else []
    if defaults and local:
        notice(f"Adding {' '.join(defaults)}, which is faster for this kind of model. Your own flags override it.")
    elif defaults:
        notice(f"This kind of model reads prompts faster with {' '.join(defaults)}.")
    return defaults if local else []


def _become(builds: Builds, flags: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Python's handlers only note a signal, so one that came just before the exec would be lost."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    program = builds.flashrt / "llama-server"
    os.execve(program, [str(program), *flags], {**environment, **library_path(builds.flashrt)})
