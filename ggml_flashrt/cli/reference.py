"""The command of harness/host_reference.py."""

from pathlib import Path

import click

from ggml_flashrt.checks.host_reference import check_reference
from ggml_flashrt.checks.reference_lines import format_runs
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import PATH, CheckOptions, check_options
from ggml_flashrt.errors import UserError
from ggml_flashrt.text import mixed_text, read_text_file

LEAST_TOKENS = 4  # the overlay checks no smaller batch


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option("-f", "--file", type=PATH, help="UTF-8 text instead of the built-in one, repeated or cut to size.")
@click.option(
    "--ub",
    "ubatches",
    type=click.IntRange(LEAST_TOKENS),
    multiple=True,
    default=(8, 24, 64),
    metavar="N",
    help="Tokens in a batch. May be repeated.",
)
@click.option("-c", "--context", type=click.IntRange(256, 2**17), default=2048, metavar="N", help="Tokens in a run.")
@click.option(
    "--sequences",
    type=click.IntRange(LEAST_TOKENS, 128),
    multiple=True,
    default=(8, 64),
    metavar="N",
    help="Sequences in the check of attention. May be repeated.",
)
@click.option("--no-attention", is_flag=True, help="Expect no attention window, and skip its runs.")
@check_options
def host_reference(
    options: CheckOptions,
    path: Path,
    file: Path | None,
    ubatches: tuple[int, ...],
    context: int,
    sequences: tuple[int, ...],
    no_attention: bool,
) -> None:
    """Check the reordered windows, stage by stage, against a double-precision reference."""
    if max(ubatches) > context:
        raise UserError(
            f"a context of {context} cannot hold a batch of {max(ubatches)}; use -c {max(ubatches)} or more."
        )
    model = check_sound_model(path)
    text = read_text_file(file) if file else mixed_text()
    rig = options.open_rig()
    results = check_reference(rig, model, text, ubatches, context, () if no_attention else sequences)
    click.echo(format_runs(results))
    passed = not any(result.problems for result in results)
    write_report(options.json, "host-reference", rig, passed=passed, model=str(path), context=context, runs=results)
    conclude(passed)
