"""The command that finds static FP8 scales."""

import sys
from pathlib import Path

import click

from ggml_flashrt.calibration.calibrator import (
    HELD_OUT_SAMPLES,
    MAX_SAMPLES,
    PERCENTILE,
    SEQUENCE_LENGTH,
    Calibrator,
    built_in_samples,
)
from ggml_flashrt.calibration.first_prompt import calibrate_on_prompt
from ggml_flashrt.calibration.report import report_lines, warn_of_shortfalls
from ggml_flashrt.calibration.samples import read_documents, stratified_samples
from ggml_flashrt.calibration.spec import format_spec
from ggml_flashrt.calibration.store import DEFAULT_FOLDER, FOLDER_VARIABLE
from ggml_flashrt.cli.options import PATH, POSITIVE, Callback, build_options
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build import BuildRequest
from ggml_flashrt.text import mixed_text


def scale_options(command: Callback) -> Callback:
    """Those that `policy calibrate` has too."""
    options = (
        click.option(
            "--percentile", type=float, default=PERCENTILE, help="Of the samples' maxima; 100 is the largest."
        ),
        click.option("--keep", type=float, metavar="SHARE", help="Keep the worst 0 to 1 of the work in 16 bits."),
        click.option(
            "--folder",
            type=PATH,
            metavar="DIR",
            help=f"Keep the scales here, not in ${FOLDER_VARIABLE} or {DEFAULT_FOLDER}.",
        ),
        click.option("--recalibrate", is_flag=True, help="Measure even if the scales are in the cache."),
        click.option("--table", is_flag=True, help="Print each tensor's scale."),
        click.option(
            "-v", "--verbose", is_flag=True, help="Measure anew, and show the spread of the samples at each input."
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", type=PATH, required=True, metavar="MODEL", help="The GGUF file.")
@click.option(
    "-f",
    "--file",
    "files",
    type=PATH,
    multiple=True,
    metavar="TEXT",
    help="A text file, or JSON Lines (.jsonl). May be repeated. Without it, a built-in prompt is used.",
)
@click.option("-n", "--samples", type=POSITIVE, default=8, metavar="N", help="How many pieces of the files to run.")
@click.option("--sequence-length", type=POSITIVE, default=SEQUENCE_LENGTH, metavar="N", help="Most tokens in a sample.")
@click.option(
    "--held-out",
    "held_out_files",
    type=PATH,
    multiple=True,
    metavar="TEXT",
    help="Compare the logits on this file, not on what the samples leave of -f. May be repeated.",
)
@click.option(
    "--held-out-samples",
    type=click.IntRange(1, MAX_SAMPLES),
    default=HELD_OUT_SAMPLES,
    metavar="N",
    help="How many pieces to compare the logits on.",
)
@click.option("--reference", type=PATH, metavar="MODEL", help="Also compare with this 16-bit original of the model.")
@scale_options
@build_options
def calibrate(
    request: BuildRequest,
    model: Path,
    files: tuple[Path, ...],
    samples: int,
    percentile: float,
    keep: float | None,
    sequence_length: int,
    held_out_files: tuple[Path, ...],
    held_out_samples: int,
    reference: Path | None,
    folder: Path | None,
    recalibrate: bool,
    table: bool,
    verbose: bool,
) -> None:
    """Find static FP8 scales, and measure what they do to the logits.

    Runs pieces of text through the model, saves an E4M3 scale for each weight matrix and for its input, and lists the
    products that must stay in 16 bits. `serve --fp8` uses the result. Without a Hopper GPU, FP8 is emulated on
    the CPU, which is slow.
    """
    calibrator = Calibrator(model, sequence_length, folder, request, reference=reference)
    documents = _documents(files)
    pieces = stratified_samples(documents, samples, sequence_length) if files else built_in_samples(sequence_length)
    source = ", ".join(map(str, held_out_files or files))
    unseen = stratified_samples(_documents(held_out_files) or documents, held_out_samples, sequence_length, pieces)
    if not unseen:
        if held_out_files:
            raise UserError(f"all of {source} is among the samples; give --held-out other text.")
        source = "the built-in text"
        unseen = stratified_samples([mixed_text()], held_out_samples, sequence_length, pieces)
    calibration = calibrator.calibrate(pieces, percentile, samples, verbose, recalibrate, unseen, keep)
    if table:
        click.echo(format_spec(calibrator.precision_spec) + "\n")
    count = calibration.key.samples
    data = f"{count} sample{'s' * (count > 1)}" if files else "the built-in prompt"
    verb = "Reused" if calibrator.from_cache else "Wrote"
    click.echo(f"{verb} {calibrator.path}: scales for {len(calibration.weight_scales)} products, from {data}")
    for line in report_lines(calibration, source):
        click.echo(line)
    if calibrator.is_quantized and reference is None:
        click.echo("This model is quantized already. For the whole loss, give its 16-bit original as --reference.")
    warn_of_shortfalls(calibration)


@click.command(hidden=True)
@click.argument("model", type=PATH)
@click.argument("ubatch", type=POSITIVE)
def calibrate_first_prompt(model: Path, ubatch: int) -> None:
    """What the server of `serve --fp8-first-prompt` runs, with the prompt's token ids as input, one a line."""
    calibrate_on_prompt(model, ubatch, [int(line) for line in sys.stdin])


def _documents(files: tuple[Path, ...]) -> list[str]:
    return [document for file in files for document in read_documents(file)]
