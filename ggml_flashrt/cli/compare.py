"""The `compare` command."""

from pathlib import Path

import click

from ggml_flashrt.bench.runner import measure, peak_bandwidth
from ggml_flashrt.bench.sweeps import depth_sweep, prefill_sweep
from ggml_flashrt.bench.tables import format_tables
from ggml_flashrt.checks.identity.cases import COMPARE_CASES, QUICK_CASES
from ggml_flashrt.checks.identity.check import IdentityOptions, check_identity
from ggml_flashrt.checks.identity.verdict import format_results
from ggml_flashrt.checks.preset_model import fitting_preset, preset_model
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import NO_GPU, PATH, CheckOptions, check_options, expect_option, serial_option
from ggml_flashrt.models.inspect import check_model

SWEEPS = (depth_sweep([0, 4096], repetitions=5),)
FULL_SWEEPS = (*SWEEPS, prefill_sweep([512], repetitions=5, prompt=2048))


@click.command()
@click.option("-m", "--model", "path", type=PATH, help="A GGUF. By default a random-weight preset that fits.")
@click.option("--quick", is_flag=True, help="Compare fewer positions, and do not time prefill.")
@serial_option
@expect_option
@check_options
def compare(
    options: CheckOptions, path: Path | None, quick: bool, serial: bool, expect: tuple[str, ...] | None
) -> None:
    """Prove that FlashRT gives stock's logits, then print the speed of both."""
    model = check_model(path) if path else None
    rig = options.open_rig()
    devices = rig.builds.devices
    preset = None
    if model is None:
        preset = fitting_preset(rig.builds.free_device_bytes)
        model = check_model(preset_model(preset))
    name = f"{preset} (random weights)" if preset else str(path)

    cases = COMPARE_CASES if devices and not quick else QUICK_CASES
    results = check_identity(rig, model, cases, IdentityOptions(expect=expect, serial=serial))
    click.echo(f"\n{name} on {devices[0].name if devices else 'the CPU'}\n\n{format_results(results)}\n")
    passed = not any(result.problems for result in results)
    windows_ran = any(result.fired for result in results)

    rows, bandwidth = [], peak_bandwidth()
    if not passed:
        click.echo("Speed was not measured, because the identity check failed.")
    elif not devices:
        click.echo(f"{NO_GPU} Only the fallback was checked, and there is no speedup to report.")
    elif not windows_ran:
        click.echo("No window took any part of this model, so there is no speedup to report. Windows need NVFP4.")
    else:
        rows = [row for sweep in (SWEEPS if quick else FULL_SWEEPS) for row in measure(rig, model, sweep, bandwidth)]
        click.echo(format_tables(rows, bandwidth))
        if not quick:
            click.echo("Batched windows, which prefill may use, sum in another order: the hashes do not cover them.")
    write_report(
        options.json,
        "compare",
        rig,
        passed=passed,
        windows_ran=windows_ran,
        model=str(model.files[0]),
        preset=preset,
        cases=results,
        bandwidth=bandwidth,
        rows=rows,
    )
    if windows_ran or not passed:
        conclude(passed)
