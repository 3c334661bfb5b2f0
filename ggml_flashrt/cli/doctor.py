"""The `doctor` command."""

import os
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path

import click

from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.console import notice
from ggml_flashrt.doctor.coverage import describe_matching, match_model
from ggml_flashrt.doctor.machine import LEAST_ARCH, describe_gpu, describe_machine, require_toolchain
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.host.graph import H100, Gpu
from ggml_flashrt.models.inspect import check_model

SWITCH_PREFIXES = ("FRT_", "GGML_FLASHRT_NO_", "GGML_CUDA_")
NO_FUSION = "GGML_CUDA_DISABLE_FUSION"


@click.command()
@click.option("-m", "--model", type=PATH, metavar="MODEL", help="Also show which windows take this GGUF.")
@build_options
def doctor(request: BuildRequest, model: Path | None) -> None:
    """Show the toolchain, the GPU, and which windows take a model.

    With -m it builds what is missing; --cpu is the quicker build, and gives the same answer. The model is mapped
    into main memory and not run. With no GPU, the answer is for a made-up H100.
    """
    if model:
        check_model(model)
    gpus = installed_gpus()
    _show(describe_machine(gpus))
    _show(("switch", f"{name}={value}") for name, value in os.environ.items() if name.startswith(SWITCH_PREFIXES))
    if NO_FUSION in os.environ:
        _show([("warning", f"where {NO_FUSION} turns stock's fusions off, no window runs")])
    require_toolchain()
    if not model:
        return
    builds = ensure_builds(request)
    if builds.has_cuda and not builds.devices:  # raises if the builds cannot start
        notice("These CUDA builds find no GPU.")
    usable = [Gpu(int(gpu.arch), gpu.sm_count, gpu.shared_bytes) for gpu in gpus if int(gpu.arch) >= LEAST_ARCH]
    gpu, which = (usable[0], "this machine's GPU") if usable else (H100, "a made-up H100")
    notice(f"Reading {model}")
    matchings = match_model(builds, model, gpu)
    click.echo(f"\nWindows on {which} ({describe_gpu(*astuple(gpu))}),")
    click.echo("with every layer on the GPU, flash attention and an F16 cache for each sequence.")
    for batch, matching in matchings.items():
        click.echo(f"\n{batch}")
        _show(describe_matching(matching))
    click.echo("\nA window may also decline for where a GPU's buffers lie; run with GGML_FLASHRT_DEBUG=1 to see that.")


def _show(rows: Iterable[tuple[str, str]]) -> None:
    for label, text in rows:
        click.echo(f"{label:<15}{text}")
