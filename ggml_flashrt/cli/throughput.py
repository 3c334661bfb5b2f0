"""The command of harness/batched_bench.py."""

from pathlib import Path

import click

from ggml_flashrt.bench.plot import PLOT_SUFFIXES, can_plot, draw_plot
from ggml_flashrt.bench.routing import count_experts, format_experts
from ggml_flashrt.bench.runner import Row, measure, peak_bandwidth
from ggml_flashrt.bench.steps import steps_sweep
from ggml_flashrt.bench.sweeps import batched_sweep, depth_sweep, prefill_sweep, prompt_sweep
from ggml_flashrt.bench.tables import describe_floor, format_tables
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.cli.model_options import DEPTH, cache_options
from ggml_flashrt.cli.options import PATH, POSITIVE, CheckOptions, check_options, list_option, output_file
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.models.inspect import check_model
from ggml_flashrt.models.synth import has_random_weights


@click.command()
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option(
    "--sweep",
    "names",
    type=click.Choice(["batched", "depth", "prefill", "lengths", "steps"]),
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
@list_option("--lengths", default="129,200,513,1000,2048,65536", least=2, help="lengths: prompt tokens at -ub 512.")
@list_option("--widths", default="1,4,8,64,512", least=1, help="steps: tokens of one sequence in a step.")
@click.option("--step-depth", type=DEPTH, default=0, metavar="N", help="steps: cached tokens before the first.")
@click.option("--quick", is_flag=True, help="Use -ntg 128, and two llama-bench repetitions instead of five.")
@click.option("--once", is_flag=True, help="Run each build once, not twice.")
@click.option(
    "--bandwidth",
    type=click.FloatRange(0.001, 1000),
    metavar="TB/S",
    help="Memory bandwidth for the floor. By default the GPU's rated peak.",
)
@click.option("--plot", type=PATH, callback=output_file, metavar="FILE", help="Also draw a .png, .svg or .pdf.")
@cache_options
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
    lengths: list[int],
    widths: list[int],
    step_depth: int,
    quick: bool,
    once: bool,
    bandwidth: float | None,
    plot: Path | None,
    cache: KvCache,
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
        "lengths": lambda: prompt_sweep(lengths, repetitions),
        "steps": lambda: steps_sweep(widths, step_depth),
    }
    sweeps = [make().with_cache(cache) for name, make in makers.items() if name in names]
    model = check_model(path)
    rig = options.open_rig()
    device = rig.builds.require_gpu("the benchmark")

    bytes_a_second = bandwidth * 1e12 if bandwidth else peak_bandwidth()
    title = f"{path.name} on {device.name}"
    click.echo(title)
    rows: list[Row] = []
    commands: list[list[str]] = []
    results = {
        "model": path.name,
        "random_weights": has_random_weights(model),
        "cache": cache,
        "commands": commands,
        "bandwidth": bytes_a_second,
        "rows": rows,
    }
    for sweep in sweeps:
        measured = measure(rig, model, sweep, bytes_a_second, once=once)
        click.echo(f"\n{format_tables(measured, None)}")
        rows.extend(measured)
        commands.append(sweep.command)
        write_progress(options.json, "throughput", rig, **results)
    if bytes_a_second:
        click.echo(f"\n{describe_floor(bytes_a_second)}")
    touched = count_experts(rig.builds, model, sequences) if "batched" in names else []
    if touched:
        click.echo(f"\n{format_experts(touched)}")
    write_report(options.json, "throughput", rig, **results, experts=touched)
    if plot:
        draw_plot(rows, title, plot)
