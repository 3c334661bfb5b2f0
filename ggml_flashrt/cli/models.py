"""The commands that write models."""

from pathlib import Path

import click

from ggml_flashrt.cli.synth import synth
from ggml_flashrt.models.quantize import quantize_model
from ggml_flashrt.models.report import report_lines

__all__ = ["quantize", "synth"]


@click.command()
@click.argument("src", type=click.Path(path_type=Path))
@click.argument("out", type=click.Path(path_type=Path))
def quantize(src: Path, out: Path) -> None:
    """Quantize a model to NVFP4.

    SRC is an F32, F16 or BF16 GGUF file, a Hugging Face folder, or a Hugging Face name such as
    HuggingFaceTB/SmolLM2-135M-Instruct. The last two need the `hf` extra.
    """
    for line in report_lines(quantize_model(src, out)):
        click.echo(line)
    click.echo(f"Wrote {out}: {out.stat().st_size / 1e6:,.0f} MB")
