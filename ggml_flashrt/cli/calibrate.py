"""The command that finds static FP8 scales."""

from pathlib import Path

import click

from ggml_flashrt.calibration.calibrator import PERCENTILE, SEQUENCE_LENGTH, Calibrator
from ggml_flashrt.calibration.samples import read_documents, stratified_samples
from ggml_flashrt.calibration.spec import format_spec
from ggml_flashrt.calibration.store import DEFAULT_FOLDER, FOLDER_VARIABLE
from ggml_flashrt.cli.options import PATH, build_options
from ggml_flashrt.host.build import BuildRequest

COUNT = click.IntRange(min=1)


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
@click.option("-n", "--samples", type=COUNT, default=8, metavar="N", help="How many pieces of the files to run.")
@click.option("--percentile", type=float, default=PERCENTILE, help="Of the samples' maxima; 100 is the largest.")
@click.option("--sequence-length", type=COUNT, default=SEQUENCE_LENGTH, metavar="N", help="Most tokens in a sample.")
@click.option(
    "--folder", type=PATH, metavar="DIR", help=f"Keep the scales here, not in ${FOLDER_VARIABLE} or {DEFAULT_FOLDER}."
)
@click.option("--recalibrate", is_flag=True, help="Measure even if the scales are in the cache.")
@click.option("--table", is_flag=True, help="Print each tensor's scale.")
@click.option("-v", "--verbose", is_flag=True, help="Measure anew, and show the spread of the samples at each input.")
@build_options
def calibrate(
    request: BuildRequest,
    model: Path,
    files: tuple[Path, ...],
    samples: int,
    percentile: float,
    sequence_length: int,
    folder: Path | None,
    recalibrate: bool,
    table: bool,
    verbose: bool,
) -> None:
    """Find static FP8 scales, which no kernel reads yet.

    Runs pieces of text through the model, and saves an E4M3 scale for each weight matrix and for its input. The
    scales change neither the speed nor the output of any other command.
    """
    calibrator = Calibrator(model, sequence_length, folder, request)
    documents = [document for file in files for document in read_documents(file)]
    pieces = stratified_samples(documents, samples, sequence_length) if files else None
    calibration = calibrator.calibrate(pieces, percentile, samples, verbose, recalibrate)
    if table:
        click.echo(format_spec(calibrator.precision_spec) + "\n")
    count = calibration.key.samples
    data = f"{count} sample{'s' * (count > 1)}" if files else "the built-in prompt"
    verb = "Reused" if calibrator.from_cache else "Wrote"
    click.echo(f"{verb} {calibrator.path}: scales for {len(calibration.weight_scales)} products, from {data}")
