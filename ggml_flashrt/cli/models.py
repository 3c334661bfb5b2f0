"""The commands that write models."""

from pathlib import Path
from typing import Any

import click

from ggml_flashrt.cli.options import PATH, POSITIVE
from ggml_flashrt.cli.synth import synth
from ggml_flashrt.models.quantize import DEFAULT_CHUNKS, Options, quantize_model
from ggml_flashrt.models.report import report_lines
from ggml_flashrt.models.selection import parse_override

__all__ = ["quantize", "synth"]


@click.command()
@click.argument("src", type=PATH)
@click.argument("out", type=PATH)
@click.option("-f", "--file", "text", type=PATH, metavar="TEXT", help="Run the model on this text, and round to suit.")
@click.option(
    "--chunks",
    type=POSITIVE,
    default=DEFAULT_CHUNKS,
    show_default=True,
    metavar="N",
    help="Read at most N times 512 tokens of the text.",
)
@click.option("--save-imatrix", type=PATH, metavar="FILE", help="Keep the importance matrix that -f makes.")
@click.option(
    "--imatrix", type=PATH, metavar="FILE", help="Use an importance matrix of llama-imatrix's, or a kept one."
)
@click.option("--mixed", is_flag=True, help="Keep the most sensitive matrices in Q8_0.")
@click.option(
    "--tensor-type",
    "overrides",
    multiple=True,
    metavar="PATTERN=TYPE",
    callback=lambda _context, _parameter, texts: tuple(map(parse_override, texts)),
    help="Give a type to the tensors that a regular expression finds, as in attn_v=q8_0. May be repeated.",
)
def quantize(src: Path, out: Path, **options: Any) -> None:
    """Quantize a model to NVFP4.

    SRC is an F32, F16, BF16 or Q8_0 GGUF file, a Hugging Face folder, or a Hugging Face name such as
    HuggingFaceTB/SmolLM2-135M-Instruct. The last two need the `hf` extra, and may be NVFP4 already.
    """
    for line in report_lines(quantize_model(src, out, Options(**options))):
        click.echo(line)
    click.echo(f"Wrote {out}: {out.stat().st_size / 1e6:,.0f} MB")
