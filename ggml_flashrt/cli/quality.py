"""The commands of harness/quality.py."""

from pathlib import Path

import click

from ggml_flashrt.checks.quality.arrays import judge_arrays
from ggml_flashrt.checks.quality.logits import format_result, judge_logits
from ggml_flashrt.checks.quality.verdict import FEWEST_SAMPLES, format_judgement
from ggml_flashrt.checks.quality.worker import Job
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.checks.text import mixed_text, read_text_file
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import NO_GPU, PATH, CheckOptions, check_options, json_option
from ggml_flashrt.cli.throughput import list_option
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model

UNQUANTIZED = {"F32", "F16", "BF16"}


@click.group(context_settings={"show_default": True})
def quality() -> None:
    """Judge whether a change of numerics moves the output further from a 16-bit reference."""


@quality.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="The GGUF that stock and FlashRT run.")
@click.option("--reference", type=PATH, required=True, help="The same model in BF16, F16 or F32.")
@click.option("-f", "--file", type=PATH, help="UTF-8 text to read instead of the built-in text.")
@list_option("--contexts", default="2048,32768", least=FEWEST_SAMPLES, help="Tokens of text to read.")
@click.option("--positions", type=click.IntRange(min=FEWEST_SAMPLES), default=1024, help="The last ones are judged.")
@click.option("-ub", "ubatch", type=click.IntRange(2, 8192), default=512, help="Tokens a batch on the prefill path.")
@check_options
def logits(
    options: CheckOptions,
    path: Path,
    reference: Path,
    file: Path | None,
    contexts: list[int],
    positions: int,
    ubatch: int,
) -> None:
    """Judge FlashRT's logits, with the switches of --set. The baseline is stock."""
    if positions > contexts[0]:
        raise UserError(f"a context of {contexts[0]} does not have {positions} positions; give fewer --positions.")
    check_model(path)
    if quantized := {tensor.type for tensor in check_model(reference).tensors} - UNQUANTIZED:
        raise UserError(f"{reference} has {min(quantized)} tensors; give a reference in BF16, F16 or F32.")
    text = read_text_file(file) if file else mixed_text()
    rig = options.open_rig()
    if not rig.builds.devices:
        click.echo(NO_GPU)

    results = []
    for context in contexts:
        for result in judge_logits(rig, Job(rig.builds.stock, path, text, context, positions, ubatch), reference):
            click.echo(f"\n{format_result(result)}")
            results.append(result)
    passed = all(result.judgement.passed for result in results)
    write_report(options.json, "quality", rig, passed=passed, model=str(path), reference=str(reference), paths=results)
    conclude(passed)


@quality.command()
@click.argument("reference", type=PATH)
@click.argument("baseline", type=PATH)
@click.argument("candidate", type=PATH)
@click.option("--yardstick", type=PATH, metavar="FILE", help="The baseline again, by another path that you accept.")
@json_option
def arrays(reference: Path, baseline: Path, candidate: Path, yardstick: Path | None, json: Path | None) -> None:
    """Judge saved .npy arrays of shape (samples, ..., dimensions)."""
    judgement = judge_arrays(reference, baseline, candidate, yardstick)
    click.echo(format_judgement(judgement, "mean squared error"))
    write_report(json, "quality-arrays", None, passed=judgement.passed, judgement=judgement)
    conclude(judgement.passed)
