"""The `doctor` command."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from functools import cache, partial
from pathlib import Path

import click

from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.console import notice
from ggml_flashrt.doctor.coverage import describe_matching
from ggml_flashrt.doctor.machine import LEAST_ARCH, describe_gpu, describe_machine, require_toolchain
from ggml_flashrt.doctor.selfcheck.attempt import CouldNotRun
from ggml_flashrt.doctor.selfcheck.blame import Search
from ggml_flashrt.doctor.selfcheck.check import run_self_check, users_rig
from ggml_flashrt.doctor.selfcheck.record import Record, describe_record, latest_record, make_key
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import driver
from ggml_flashrt.host.build import BuildRequest, ensure_builds
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.graph import H100, Gpu
from ggml_flashrt.host.matching import match_model
from ggml_flashrt.models.inspect import check_model

SWITCH_PREFIXES = ("FRT_", "GGML_FLASHRT_NO_", "GGML_CUDA_")
NO_FUSION = "GGML_CUDA_DISABLE_FUSION"


@click.command()
@click.option("-m", "--model", type=PATH, metavar="MODEL", help="Also show which windows take this GGUF.")
@click.option("--self-check", is_flag=True, help="Run serve's self-check again, and remember its result.")
@build_options
def doctor(request: BuildRequest, model: Path | None, self_check: bool) -> None:
    """Show the toolchain, the GPU, the latest self-check, and which windows take a model.

    With -m it builds what is missing; --cpu is the quicker build, and gives the same answer. The model is mapped
    into main memory and not run. With no GPU, the answer is for a made-up H100.
    """
    if model:
        check_model(model)
    gpus = driver.installed_gpus()
    _show(describe_machine(gpus))
    _show(("switch", f"{name}={value}") for name, value in os.environ.items() if name.startswith(SWITCH_PREFIXES))
    if NO_FUSION in os.environ:
        _show([("warning", f"where {NO_FUSION} turns stock's fusions off, no window runs")])
    require_toolchain()
    builds = cache(partial(ensure_builds, request))  # only if an option needs them
    record = _check_anew(builds()) if self_check else latest_record()
    _show(describe_record(record) if record else [("self-check", "none is remembered")])
    if model:
        _show_coverage(builds(), model, gpus)
    if self_check and record:
        conclude(not record.failed)


def _check_anew(builds: Builds) -> Record:
    builds.require_gpu("the self-check")
    rig = users_rig(builds)
    try:
        return run_self_check(rig, make_key(rig), Search(rig.windows))
    except CouldNotRun as error:
        raise UserError(f"the self-check could not run to its end: {error}; mend that and try again.") from error


def _show_coverage(builds: Builds, model: Path, gpus: Sequence[driver.Gpu]) -> None:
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
