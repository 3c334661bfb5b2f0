"""The commands that write models."""

from dataclasses import replace
from pathlib import Path

import click

from ggml_flashrt.models.presets import PRESETS
from ggml_flashrt.models.quantize import quantize_model
from ggml_flashrt.models.report import report_lines
from ggml_flashrt.models.synth import synthesize

_MAX_LAYERS = 512  # LLAMA_MAX_LAYERS


@click.command(epilog=f"Presets: {', '.join(PRESETS)}.")
@click.argument("preset", type=click.Choice(list(PRESETS)), metavar="PRESET")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--layers", type=click.IntRange(1, _MAX_LAYERS), metavar="N", help="Write N layers, not the preset's.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True, help="Seed of the weights.")
def synth(preset: str, out: Path, layers: int | None, seed: int) -> None:
    """Write a random-weight NVFP4 GGUF with a real model's shapes."""
    chosen = replace(PRESETS[preset], layers=layers or PRESETS[preset].layers, seed=seed)
    synthesize(chosen, out)
    click.echo(f"Wrote {out}: {chosen.family}, {chosen.layers} layers, {out.stat().st_size / 1e6:,.0f} MB")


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
