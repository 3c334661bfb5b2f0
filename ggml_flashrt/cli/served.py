"""The command of harness/served_bench.py."""

from pathlib import Path

import click

from ggml_flashrt.bench.served.legs import choose_legs, run_legs
from ggml_flashrt.bench.served.loads import client_sweep, length_sweep, require_fit
from ggml_flashrt.bench.served.report import SweepReport, format_sweep, report_sweep
from ggml_flashrt.bench.served.verdict import is_exact
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import (
    NO_GPU,
    PATH,
    POSITIVE,
    CheckOptions,
    check_options,
    list_option,
    server_flags_argument,
)
from ggml_flashrt.models.synth import has_random_weights

SWEEPS = ("lengths", "clients")
MOST_REQUESTS = 10_000  # every prompt is made before the first is sent
REQUESTS = click.IntRange(1, MOST_REQUESTS)


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option("--sweep", "names", type=click.Choice(SWEEPS), multiple=True, default=SWEEPS, help="May be repeated.")
@list_option("--lengths", default="1000,8000,32000,100000", least=1, help="lengths: prompt tokens of one client.")
@click.option("--requests", type=REQUESTS, default=20, help="lengths: timed requests; fewer for long prompts.")
@click.option("--warmups", type=click.IntRange(0, MOST_REQUESTS), default=15, help="lengths: requests before those.")
@list_option("--clients", default="1,8,32", least=1, most=256, help="clients: numbers of clients at once.")
@click.option("--client-length", type=POSITIVE, default=1000, help="clients: prompt tokens.")
@click.option("--rounds", type=REQUESTS, default=3, help="clients: timed requests of each client, after one warm-up.")
@click.option("-n", "generated", type=click.IntRange(min=2), default=128, help="Generated tokens of each request.")
@click.option("--window", metavar="WINDOW", help="Judge one window: FlashRT with it on, off, on.")
@server_flags_argument
@check_options
def served_bench(
    options: CheckOptions,
    path: Path,
    names: tuple[str, ...],
    lengths: list[int],
    requests: int,
    warmups: int,
    clients: list[int],
    client_length: int,
    rounds: int,
    generated: int,
    window: str | None,
    flags: tuple[str, ...],
) -> None:
    """Time llama-server's clients on three servers a sweep, with the same flags: stock, FlashRT, stock.

    With --set GGML_FLASHRT_NO_BATCHED=1, FlashRT's greedy tokens must equal stock's.
    """
    every_sweep = (
        length_sweep(lengths, generated, warmups, requests, flags),
        client_sweep(clients, client_length, generated, rounds, flags),
    )
    sweeps = [sweep for sweep in every_sweep if sweep.name in names]
    model = check_sound_model(path)
    for sweep in sweeps:
        require_fit(model, sweep)
    rig = options.open_rig()
    if window:
        rig.builds.require_gpu("--window")
    legs = choose_legs(rig, window)
    devices, exact = rig.builds.devices, is_exact(rig)
    click.echo(f"{path.name} on {devices[0].name if devices else 'the CPU'}")
    if not devices:
        click.echo(f"{NO_GPU} Counts and tokens are checked, and there is no speedup to report.")
    elif not exact:
        click.echo("This is not the exact level, so the middle leg's tokens may differ from the others'.")

    reports: list[SweepReport] = []
    results = {
        "model": path.name,
        "random_weights": has_random_weights(model),
        "exact": exact,
        "window": window,
        "sweeps": reports,
    }
    for sweep in sweeps:
        reports.append(report_sweep(rig, sweep, run_legs(rig, path, sweep, legs), window))
        click.echo(f"\n{format_sweep(reports[-1])}")
        write_progress(options.json, "served", rig, **results)
    passed = not any(report.problems for report in reports)
    write_report(options.json, "served", rig, passed=passed, **results)
    conclude(passed)
