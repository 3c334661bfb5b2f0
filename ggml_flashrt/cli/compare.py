"""The `compare` command."""

from pathlib import Path

import click

from ggml_flashrt.bench.plot import can_plot
from ggml_flashrt.bench.runner import measure, peak_bandwidth
from ggml_flashrt.bench.sweeps import Sweep, batched_sweep, depth_sweep, prefill_sweep
from ggml_flashrt.bench.tables import describe_floor, describe_model, format_tables, printable
from ggml_flashrt.checks.identity.cases import COMPARE_CASES, QUICK_CASES
from ggml_flashrt.checks.identity.check import IdentityOptions, check_identity
from ggml_flashrt.checks.identity.verdict import format_results
from ggml_flashrt.checks.preset_model import fitting_preset, preset_model
from ggml_flashrt.checks.report import make_report, write_progress, write_report
from ggml_flashrt.cli.entry import conclude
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
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.synth import has_random_weights
from ggml_flashrt.results.page import Comparison, write_page


def html_file(context: click.Context, parameter: click.Parameter, path: Path | None) -> Path | None:
    if path is not None and path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"the report is a web page; end the name {path} in .html.")
    return output_file(context, parameter, path)


@click.command()
@click.option("-m", "--model", "path", type=PATH, help="A GGUF. By default a random-weight preset that fits.")
@click.option("--quick", is_flag=True, help="Compare fewer positions, and skip the prefill sweep.")
@click.option(
    "--report",
    type=PATH,
    callback=html_file,
    metavar="FILE.html",
    help="Also time more depths and batch sizes, and write one page with verdicts, tables and plots.",
)
@serial_option
@expect_option
@check_options
def compare(
    options: CheckOptions,
    path: Path | None,
    quick: bool,
    report: Path | None,
    serial: bool,
    expect: tuple[str, ...] | None,
) -> None:
    """Prove that FlashRT gives stock's logits, then print the speed of both."""
    if report and options.json and report.resolve() == options.json.resolve():
        raise UserError(f"--report and --json both name {report}; give each a file of its own.")
    model = check_model(path) if path else None
    if report and not can_plot():
        notice("matplotlib is not installed, so the report will have tables and no plots.")
    rig = options.open_rig()
    devices = rig.builds.devices
    preset = None
    if model is None:
        preset = fitting_preset(rig.builds.free_device_bytes)
        model = check_model(preset_model(preset))
    random_weights = has_random_weights(model)
    name = printable(describe_model(preset or model.files[0].name, random_weights))

    cases = COMPARE_CASES if devices and not quick else QUICK_CASES
    results = check_identity(rig, model, cases, IdentityOptions(expect=expect, serial=serial))
    click.echo(f"\n{name} on {devices[0].name if devices else 'the CPU'}\n\n{format_results(results)}\n")

    comparison = Comparison(name, results, peak_bandwidth())
    comparison.note = _why_no_speed(comparison, bool(devices))
    known = {
        "windows_ran": comparison.windows_ran,
        "model": model.files[0].name,
        "preset": preset,
        "random_weights": random_weights,
        "cases": results,
        "commands": comparison.commands,
        "bandwidth": comparison.bandwidth,
        "rows": comparison.rows,
    }
    failure = None
    try:
        for sweep in [] if comparison.note else choose_sweeps(quick, bool(report)):
            write_progress(options.json, "compare", rig, **known)
            _measure(rig, model, sweep, comparison)
    except click.ClickException as error:
        # Raised again below, once what is known has been saved.
        failure, comparison.error = error, error.message
    if comparison.rows and comparison.bandwidth:
        click.echo(describe_floor(comparison.bandwidth))
    if comparison.note:
        click.echo(comparison.note)
    passed = comparison.identical and not failure
    write_report(options.json, "compare", rig, passed=passed, **known, error=comparison.error)
    if report:
        write_page(report, comparison, make_report("compare", rig))
        notice(f"Wrote {report}")
    if failure:
        raise failure
    if comparison.windows_ran or not comparison.identical:
        conclude(comparison.identical)


def choose_sweeps(quick: bool, plots: bool) -> list[Sweep]:
    """Each caches about 8,192 tokens at most, which fit in the headroom that a preset leaves."""
    sweeps = [depth_sweep([0, 2048, 4096, 6144, 8192] if plots else [0, 4096], repetitions=5)]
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
    if not comparison.windows_ran:
        return "No window took any part of this model, so there is no speedup to report. Windows need NVFP4."
    return None


def _measure(rig: Rig, model: Model, sweep: Sweep, comparison: Comparison) -> None:
    rows = measure(rig, model, sweep, comparison.bandwidth)
    click.echo(f"{format_tables(rows, None)}\n")
    comparison.commands.append(sweep.command)
    comparison.rows.extend(rows)
    if any(row.point.tokens > 1 for row in rows):
        comparison.note = "Windows for two tokens and more sum in another order: the hashes do not cover them."
