"""The command of qualification/update_docs.py."""

from pathlib import Path

import click

from ggml_flashrt import layout
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import PATH
from ggml_flashrt.console import notice
from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.patches import host_patches
from ggml_flashrt.host.provenance import overlay_sha256
from ggml_flashrt.results.docs import regenerate


@click.command()
@click.option("--check", is_flag=True, help="Write nothing, and fail if a file is out of date.")
@click.option("--project", type=PATH, default=layout.PROJECT, metavar="DIR", help="Work on another checkout's pages.")
def update_docs(check: bool, project: Path) -> None:
    """Rewrite the marked blocks of the README and the docs from qualification/results/*.json."""
    regenerated = regenerate(project)
    if not regenerated.overlays:
        click.echo("No page has a results block, so there is nothing to generate or check.")
        return
    overlay = overlay_sha256(host_patches())
    for name, measured_with in regenerated.overlays.items():
        if measured_with != overlay:
            notice(f"{name} was measured with other kernels or patches than the present ones.")
    for path, content in regenerated.stale.items():
        if not check:
            with atomic_output(path, revises=True) as temporary:
                temporary.write_bytes(content)
        click.echo(f"{'out of date' if check else 'wrote'}: {path.relative_to(project)}")
    if check:
        conclude(not regenerated.stale)
    elif not regenerated.stale:
        click.echo("Everything is up to date.")
