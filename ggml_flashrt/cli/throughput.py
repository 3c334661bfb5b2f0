"""The command of harness/batched_bench.py."""

from collections.abc import Callable
from pathlib import Path

import click

from ggml_flashrt.bench.plot import PLOT_SUFFIXES, can_plot, draw_plot
from ggml_flashrt.bench.routing import count_experts, format_experts
from ggml_flashrt.bench.runner import measure, peak_bandwidth
from ggml_flashrt.bench.sweeps import batched_sweep, depth_sweep, prefill_sweep
from ggml_flashrt.bench.tables import format_tables
from ggml_flashrt.checks.report import write_report
from ggml_flashrt.cli.options import PATH, Callback, CheckOptions, check_options, output_file
from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import check_model

POSITIVE = click.IntRange(min=1)


def list_option(*names: str, default: str, least: int, help: str) -> Callable[[Callback], Callback]:
    def parse(context: click.Context, parameter: click.Parameter, text: str) -> list[int]:
        return sorted({click.IntRange(min=least)(item, parameter, context) for item in text.split(",")})

    return click.option(*names, default=default, show_default=True, metavar="N,...", callback=parse, help=help)


@click.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option(
    "--sweep",
    "names",
    type=click.Choice(["batched", "depth", "prefill"]),
    multiple=True,
    default=["batched"],
    show_default=True,
    help="May be repeated.",
)
@list_option("-npl", "sequences", default="1,8,16,32,64", least=1, help="batched: numbers of sequences.")
@click.option("-npp", "prompt", type=POSITIVE, default=1000, show_default=True, help="batched: prompt tokens.")
@click.option("-ntg", "generated", type=POSITIVE, help="batched: generated tokens.  [default: 1000]")
@click.option("-c", "context", type=POSITIVE, default=131072, show_default=True, help="batched: context size.")
@list_option("--depths", default="0,8192,32768,100000", least=0, help="depth: cached tokens before tg128.")
@list_option("--ubatches", default="512,2048,4096", least=1, help="prefill: ubatch sizes for pp8192.")
@click.option("--quick", is_flag=True, help="Use -ntg 128, and two llama-bench repetitions instead of five.")
@click.option(
    "--bandwidth",
    type=click.FloatRange(0.001, 1000),
    metavar="TB/S",
    help="Memory bandwidth for the floor. By default the GPU's rated peak.",
)
@click.option("--plot", type=PATH, callback=output_file, metavar="FILE", help="Also draw a .png, .svg or .pdf.")
@check_options
def batched_bench(
    options: CheckOptions,
    path: Path,
    names: tuple[str, ...],
    sequences: list[int],
    prompt: int,
    generated: int | None,
    context: int,
    depths: list[int],
    ubatches: list[int],
    quick: bool,
    bandwidth: float | None,
    plot: Path | None,
) -> None:
    """Measure stock against FlashRT in four fresh processes a sweep: stock, FlashRT, FlashRT, stock."""
    if plot and plot.suffix not in PLOT_SUFFIXES:
        raise UserError(f"cannot draw {plot}; end its name in one of {', '.join(PLOT_SUFFIXES)}.")
    if plot and not can_plot():
        raise UserError("--plot needs matplotlib; install it, or leave --plot out.")
    repetitions = 2 if quick else 5
    makers = {
        "batched": lambda: batched_sweep(sequences, prompt, generated or (128 if quick else 1000), context),
        "depth": lambda: depth_sweep(depths, repetitions),
        "prefill": lambda: prefill_sweep(ubatches, repetitions),
    }
    sweeps = [make() for name, make in makers.items() if name in names]
    model = check_model(path)
    rig = options.open_rig()
    device = rig.builds.require_gpu("the benchmark")

    bytes_a_second = bandwidth * 1e12 if bandwidth else peak_bandwidth()
    rows = [row for sweep in sweeps for row in measure(rig, model, sweep, bytes_a_second)]
    title = f"{path.name} on {device.name}"
    click.echo(f"{title}\n\n{format_tables(rows, bytes_a_second)}")
    touched = count_experts(rig.builds, model, sequences) if "batched" in names else []
    if touched:
        click.echo(f"\n{format_experts(touched)}")
    write_report(
        options.json,
        "throughput",
        rig,
        model=str(path),
        commands=[sweep.command for sweep in sweeps],
        bandwidth=bytes_a_second,
        rows=rows,
        experts=touched,
    )
    if plot:
        draw_plot(rows, title, plot)
