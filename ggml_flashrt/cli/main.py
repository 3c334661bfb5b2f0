"""The `ggml-flashrt` command."""

import click

from ggml_flashrt import __version__
from ggml_flashrt.cli.calibrate import calibrate
from ggml_flashrt.cli.compare import compare
from ggml_flashrt.cli.doctor import doctor
from ggml_flashrt.cli.entry import run
from ggml_flashrt.cli.host import build, bundle, path, serve
from ggml_flashrt.cli.models import quantize, synth
from ggml_flashrt.cli.qualify import qualify


@click.group(commands=[compare, serve, build, path, bundle, synth, quantize, calibrate, doctor, qualify])
@click.version_option(__version__)
def cli() -> None:
    """Run NVFP4 models faster in llama.cpp, and prove that their output is still right."""


def main() -> None:
    run(cli, "ggml-flashrt")
