"""The command of harness/logit_identity.py."""

from collections.abc import Sequence
from pathlib import Path

import click

from ggml_flashrt.checks.identity.cases import CASES, DEFAULT_CASES, QUICK_CASES, SUITES, resize, select_cases
from ggml_flashrt.checks.identity.check import IdentityOptions, check_identity
from ggml_flashrt.checks.identity.verdict import format_results
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.model_options import DEPTH, cache_options, chosen_models, layers_option, preset_option
from ggml_flashrt.cli.options import NO_GPU, PATH, CheckOptions, check_options, expect_option, serial_option
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.text import read_text_file


@click.command(epilog=f"Cases: {', '.join(CASES)}.")
@click.option("-m", "--model", "paths", type=PATH, multiple=True, help="A GGUF. May be repeated.")
@preset_option
@layers_option
@click.option("-f", "--file", type=PATH, help="UTF-8 text to read instead of the built-in text; repeated if short.")
@click.option("--suite", "suites", type=click.Choice(SUITES), multiple=True, help="By default all but long.")
@click.option("--case", "names", type=click.Choice(list(CASES)), metavar="CASE", multiple=True, help="See below.")
@click.option("--quick", is_flag=True, help="Run four short cases.")
@click.option("--positions", type=click.IntRange(1, 2**24), metavar="N", help="Compare N positions in each case.")
@click.option("--depth", type=DEPTH, metavar="N", help="Prefill N tokens before each case.")
@click.option("--bisect", is_flag=True, help="After a mismatch, find the window that causes it.")
@cache_options
@serial_option
@expect_option
@check_options
def logit_identity(
    options: CheckOptions,
    paths: Sequence[Path],
    preset: str | None,
    layers: int | None,
    file: Path | None,
    suites: tuple[str, ...],
    names: tuple[str, ...],
    quick: bool,
    positions: int | None,
    depth: int | None,
    bisect: bool,
    cache: KvCache,
    serial: bool,
    expect: tuple[str, ...] | None,
) -> None:
    """Check that FlashRT's logits have stock's bits at every position, and that the windows fire."""
    if quick and (suites or names):
        raise UserError("--quick chooses its own cases; to shorten a suite or a case, give --positions instead.")
    chosen = select_cases(suites, names) or (QUICK_CASES if quick else DEFAULT_CASES)
    cases = [resize(case, positions, depth) for case in chosen]
    paths = chosen_models(paths, preset, layers)
    models = [check_sound_model(path) for path in paths]
    identity = IdentityOptions(read_text_file(file) if file else None, expect, bisect, serial, cache)
    rig = options.open_rig()
    if not rig.builds.devices:
        click.echo(NO_GPU)

    results = []
    for path, model in zip(paths, models, strict=True):
        model_results = check_identity(rig, model, cases, identity)
        click.echo(f"\n{path}\n\n{format_results(model_results)}")
        results += model_results
        write_progress(options.json, "logit-identity", rig, cache=cache, cases=results)
    passed = not any(result.problems for result in results)
    write_report(options.json, "logit-identity", rig, passed=passed, cache=cache, cases=results)
    conclude(passed)
