"""The commands that build, locate and pack the host."""

from dataclasses import replace
from pathlib import Path

import click

from ggml_flashrt import layout
from ggml_flashrt.cli.build_request import build_options
from ggml_flashrt.cli.options import PATH, output_file
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, compile_overlay, ensure_builds, update_builds
from ggml_flashrt.host.builds import EVERYTHING, SERVER, Targets
from ggml_flashrt.host.bundle import TOP_FOLDER, write_bundle
from ggml_flashrt.host.finished import read_finished


@click.command()
@click.option("--overlay-only", is_flag=True, help="Only check that the overlay and the patched CUDA file compile.")
@click.option("--server-only", is_flag=True, help="Build only what serve needs.")
@click.option(
    "--program",
    "programs",
    multiple=True,
    metavar="NAME",
    help="Also build this program of llama.cpp, such as llama-cli or llama-quantize. May be repeated.",
)
@build_options
def build(request: BuildRequest, overlay_only: bool, server_only: bool, programs: tuple[str, ...]) -> None:
    """Build the stock and the patched llama.cpp, with the compilers and libraries that the machine has now."""
    if overlay_only:
        if server_only or programs:
            raise UserError("--overlay-only builds no program; leave out --server-only and --program.")
        compile_overlay(request)
        click.echo("The overlay and the patched CUDA file compile.")
        return
    targets = SERVER | Targets((), programs) if server_only else EVERYTHING | Targets(programs, programs)
    builds = update_builds(request, targets)
    for program in programs:
        if not (builds.flashrt / program).exists():
            raise UserError(f"{builds.flashrt} has no {program}; name a program, and use builds that are not prebuilt.")
    click.echo(f"stock:   {builds.stock}\nFlashRT: {builds.flashrt}")
    if not builds.has_cuda:
        notice("These are CPU builds, in which no window can run. To build for a GPU elsewhere, give --arch.")


@click.command()
@click.option("--stock", is_flag=True, help="Print the folder of the unpatched build.")
@build_options
def path(request: BuildRequest, stock: bool) -> None:
    """Print the folder of binaries, after building what is missing."""
    builds = ensure_builds(request)
    click.echo(builds.stock if stock else builds.flashrt)


@click.command()
@click.argument("out", type=PATH, callback=output_file)
@build_options
def bundle(request: BuildRequest, out: Path) -> None:
    """Pack both builds and the harness in a .tar.xz, for a machine with no network."""
    if layout.INSTALLED:
        raise UserError("a bundle holds the harness and tests, which a wheel lacks; use ./run bundle in a checkout.")
    builds = ensure_builds(replace(request, portable=True))
    if (record := read_finished(builds.root)) and record.instructions:
        notice("These builds use this CPU's own instructions, so the bundle may not run on another.")
    if not builds.has_cuda:
        notice("This bundle has CPU builds, in which no window can run. For a GPU machine, give --arch.")
    write_bundle(builds, out)
    click.echo(f"wrote {out}: {out.stat().st_size / 2**20:.1f} MiB")
    click.echo(f"To use it: tar xf {out.name} && cd {TOP_FOLDER} && ./ggml-flashrt compare")
