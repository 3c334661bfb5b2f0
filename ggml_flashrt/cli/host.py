"""The commands that build, locate and pack the host."""

from pathlib import Path

import click

from ggml_flashrt import layout
from ggml_flashrt.cli.options import PATH, build_options, output_file
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest, compile_overlay, ensure_builds
from ggml_flashrt.host.bundle import TOP_FOLDER, write_bundle


@click.command()
@click.option("--overlay-only", is_flag=True, help="Only check that the overlay and the patched CUDA file compile.")
@build_options
def build(request: BuildRequest, overlay_only: bool) -> None:
    """Build the stock and the patched llama.cpp."""
    if overlay_only:
        compile_overlay(request)
        click.echo("The overlay and the patched CUDA file compile.")
        return
    builds = ensure_builds(request)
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
    builds = ensure_builds(request)
    if not builds.has_cuda:
        notice("This bundle has CPU builds, in which no window can run. For a GPU machine, give --arch.")
    write_bundle(builds, out)
    click.echo(f"wrote {out}: {out.stat().st_size / 2**20:.1f} MiB")
    click.echo(f"To use it: tar xf {out.name} && cd {TOP_FOLDER} && ./ggml-flashrt compare")
