"""The `compare` command."""

from dataclasses import replace
from pathlib import Path

import click

from ggml_flashrt.bench.plot import can_plot
from ggml_flashrt.bench.runner import measure, peak_bandwidth
from ggml_flashrt.bench.sweeps import Sweep, batched_sweep, depth_sweep, prefill_sweep, summary_sweep
from ggml_flashrt.bench.tables import describe_floor, describe_model, format_tables, printable
from ggml_flashrt.checks.identity.cases import COMPARE_CASES, QUICK_CASES, Case, resize
from ggml_flashrt.checks.identity.check import IdentityOptions, check_identity
from ggml_flashrt.checks.identity.verdict import format_results
from ggml_flashrt.checks.preset_model import fitting_preset, preset_model
from ggml_flashrt.checks.privacy import Privacy
from ggml_flashrt.checks.report import make_report, write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.model_options import (
    DEPTH,
    PRESETS_EPILOG,
    cache_options,
    chosen_models,
    layers_option,
    preset_option,
)
from ggml_flashrt.cli.options import (
    NO_GPU,
    PATH,
    CheckOptions,
    check_options,
    expect_option,
    output_file,
    serial_option,
)
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.outline import layer_count, main_types
from ggml_flashrt.models.synth import has_random_weights
from ggml_flashrt.results.comparison import Comparison
from ggml_flashrt.results.page import write_page


def html_file(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report is a web page; end the name {path} in .html.")
    return output_file(context, parameter, path)


@click.command(epilog=PRESETS_EPILOG)
@click.option("-m", "--model", "path", type=PATH, help="A GGUF. By default a random-weight preset that fits.")
@preset_option
@layers_option
@click.option("--against", "other", type=PATH, metavar="OTHER", help="Time stock on this GGUF, which you serve today.")
@cache_options
@click.option("--depth", type=DEPTH, metavar="N", help="Compare and time one token behind N cached ones.")
@click.option("--quick", is_flag=True, help="Compare fewer positions, time fewer runs, and skip the prefill sweep.")
@click.option("--summary", is_flag=True, help="Time only one short sweep: one token, 8 sequences and prefill.")
@click.option(
    "--report",
    type=PATH,
    callback=html_file,
    metavar="FILE.html",
    help="Also time more depths and batch sizes, and write one page to send, with verdicts, tables and plots.",
)
@serial_option
@expect_option
@check_options
def compare(
    options: CheckOptions,
    path: Path | None,
    preset: str | None,
    layers: int | None,
    other: Path | None,
    cache: KvCache,
    depth: int | None,
    quick: bool,
    summary: bool,
    report: Path | None,
    serial: bool,
    expect: tuple[str, ...] | None,
) -> None:
    """Prove that FlashRT gives stock's logits, then print the speed of both."""
    if report and options.json and report.resolve() == options.json.resolve():
        raise UserError(f"--report and --json both name {report}; give each a file of its own.")
    if summary and depth is not None:
        raise UserError("--summary has a fixed depth; give --depth with --quick instead.")
    if other and not (path or preset):
        raise UserError("--against needs the model that would replace it; give -m MODEL.")
    against = check_model(other) if other else None
    model = check_sound_model(*chosen_models([path] if path else [], preset, layers)) if path or preset else None
    if model and against and model.architecture != against.architecture:
        notice(f"{other} is a {against.architecture} model, and the other a {model.architecture} one.")
    if report and not can_plot():
        notice("matplotlib is not installed, so the report will have tables and no plots.")
    rig = options.open_rig()
    devices = rig.builds.devices
    if model is None:
        preset = fitting_preset(rig.builds.free_device_bytes)
        model = check_model(preset_model(preset, layers))
    name = preset or model.files[0].name
    title = printable(describe_model(f"{name} with {layers} layers" if layers else name, has_random_weights(model)))
    title += f", {cache} cache" * (cache != F16_CACHE) + (f", depth {depth:,}" if depth else "")

    cases = choose_cases(quick or not devices, depth)
    results = check_identity(rig, model, cases, IdentityOptions(expect=expect, serial=serial, cache=cache))
    click.echo(f"\n{title} on {devices[0].name if devices else 'the CPU'}\n\n{format_results(results)}\n")

    comparison = Comparison(title, results, peak_bandwidth(), against=printable(other.name) if other else None)
    comparison.note = _why_no_speed(comparison, bool(devices))
    known = _describe(model, comparison) | {"preset": preset, "cache": cache}
    sweeps = [summary_sweep()] if summary else choose_sweeps(quick, bool(report), depth)
    failure = None
    try:
        for sweep in [] if comparison.note else sweeps:
            write_progress(options.json, "compare", rig, **known)
            _measure(rig, model, against, sweep.with_cache(cache), comparison)
    except click.ClickException as error:
        # Raised again below, once what is known has been saved.
        failure, comparison.error = error, error.message
    _show_verdict(comparison)
    passed = comparison.identical and not failure
    write_report(options.json, "compare", rig, passed=passed, **known, error=comparison.error)
    if report:
        _write_page(report, comparison, rig, Privacy([*model.files, *(against.files if against else ())]))
        notice(f"Wrote {report}")
    if failure:
        raise failure
    if comparison.windows_ran or not comparison.identical:
        conclude(comparison.identical)


def choose_cases(quick: bool, depth: int | None) -> list[Case]:
    return [resize(case, None, depth) if case.step == 1 else case for case in (QUICK_CASES if quick else COMPARE_CASES)]


def choose_sweeps(quick: bool, plots: bool, depth: int | None = None) -> list[Sweep]:
    """With no `depth`, each caches about 8,192 tokens at most, which fit in the headroom that a preset leaves."""
    depths = [depth] if depth is not None else [0, 2048, 4096, 6144, 8192] if plots else [0, 4096]
    sweeps = [depth_sweep(depths, repetitions=2 if quick else 5)]
    if plots:
        sweeps.append(batched_sweep([1, 2, 4, 8, 16, 32], prompt=128, generated=128, context=8192))
    if not quick:
        sweeps.append(prefill_sweep([512], repetitions=5, prompt=2048))
    return sweeps


def _why_no_speed(comparison: Comparison, has_gpu: bool) -> str | None:
    if not comparison.identical:
        return "Speed was not measured, because the identity check failed."
    if not has_gpu:
        return f"{NO_GPU} Only the fallback was checked, and there is no speedup to report."
    return None


def _describe(model: Model, comparison: Comparison) -> dict[str, object]:
    """The fields of the result file. Its commands and rows grow as they are measured."""
    return {
        "windows_ran": comparison.windows_ran,
        "weight_share": comparison.weight_share,
        "model": model.files[0].name,
        "architecture": model.architecture,
        "layers": layer_count(model),
        "weight_types": main_types(model),
        "random_weights": has_random_weights(model),
        "against": comparison.against,
        "cases": comparison.cases,
        "commands": comparison.commands,
        "bandwidth": comparison.bandwidth,
        "rows": comparison.rows,
    }


def _write_page(path: Path, comparison: Comparison, rig: Rig, privacy: Privacy) -> None:
    """The page is made to be sent. The terminal keeps the whole messages."""
    shared = replace(
        comparison,
        model=privacy.text(comparison.model),
        cases=[replace(case, problems=list(map(privacy.text, case.problems))) for case in comparison.cases],
        error=comparison.error and privacy.text(comparison.error),
        against=comparison.against and privacy.text(comparison.against),
    )
    write_page(path, shared, make_report("compare", rig) | {"variables": privacy.variables(rig.variables())})


def _show_verdict(comparison: Comparison) -> None:
    if comparison.rows and comparison.bandwidth:
        click.echo(describe_floor(comparison.bandwidth))
    if comparison.note:
        click.echo(comparison.note)
    click.echo("\nVerdict")
    for label, text in comparison.verdict():
        click.echo(f"  {label:<14}{text}")


def _measure(rig: Rig, model: Model, against: Model | None, sweep: Sweep, comparison: Comparison) -> None:
    rows = measure(rig, model, sweep, comparison.bandwidth, against)
    click.echo(f"{format_tables(rows, None)}\n")
    comparison.commands.append(sweep.command)
    comparison.rows.extend(rows)
    if any(row.point.tokens > 1 for row in rows):
        comparison.note = "Windows for two tokens and more sum in another order: the hashes do not cover them."
