"""The commands of harness/served_bench.py and harness/drafted_bench.py."""

from collections.abc import Sequence
from pathlib import Path

import click

from ggml_flashrt.bench.served.drafts import draft_sweep, model_drafter, mtp_drafter, ngram_drafter
from ggml_flashrt.bench.served.legs import choose_legs, run_legs
from ggml_flashrt.bench.served.loads import PERIOD, Sweep, client_sweep, length_sweep, require_fit
from ggml_flashrt.bench.served.report import SweepReport, format_sweep, report_sweep
from ggml_flashrt.bench.served.verdict import is_exact
from ggml_flashrt.checks.report import write_progress, write_report
from ggml_flashrt.checks.soundness import check_sound_model
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.model_options import cache_options, chosen_models, layers_option, preset_option
from ggml_flashrt.cli.options import (
    NO_GPU,
    PATH,
    POSITIVE,
    CheckOptions,
    check_options,
    list_option,
    server_flags_argument,
)
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.outline import setting
from ggml_flashrt.models.synth import has_random_weights

SWEEPS = ("lengths", "clients")
MOST_REQUESTS = 10_000  # every prompt is made before the first is sent
REQUESTS = click.IntRange(1, MOST_REQUESTS)
window_option = click.option("--window", metavar="WINDOW", help="Judge one window: FlashRT with it on, off, on.")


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
@window_option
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
    _measure(options, path, check_sound_model(path), sweeps, window)


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, help="A GGUF.")
@preset_option
@layers_option
@click.option("--mtp", is_flag=True, help="Draft with the model's own draft block. A preset is given one.")
@click.option("-md", "--draft-model", type=PATH, help="Draft with this GGUF.")
@click.option("--ngrams", is_flag=True, help="Draft with n-grams, on text that is made to repeat.")
@click.option("--drafts", type=click.IntRange(1, PERIOD), default=3, help="Tokens that a round drafts.")
@list_option("--depths", default="8000", least=2 * PERIOD, help="Prompt tokens.")
@click.option("--requests", type=REQUESTS, default=3, help="Timed requests, after one warm-up.")
@click.option("-n", "generated", type=POSITIVE, default=256, help="Generated tokens of each request.")
@window_option
@cache_options
@server_flags_argument
@check_options
def drafted_bench(
    options: CheckOptions,
    path: Path | None,
    preset: str | None,
    layers: int | None,
    mtp: bool,
    draft_model: Path | None,
    ngrams: bool,
    drafts: int,
    depths: list[int],
    requests: int,
    generated: int,
    window: str | None,
    cache: KvCache,
    flags: tuple[str, ...],
) -> None:
    """Time one client's draft-and-verify rounds on three servers for each drafter: stock, FlashRT, stock."""
    drafters = [mtp_drafter(drafts)] if mtp else []
    drafters += [model_drafter(drafts, check_model(draft_model).files[0])] if draft_model else []
    drafters += [ngram_drafter(drafts)] if ngrams else []
    if not drafters:
        raise UserError("nothing would draft; give --mtp, --draft-model FILE or --ngrams.")
    if generated < drafts + 2:
        raise UserError(f"{generated} tokens leave no room for a draft of {drafts}; give -n {drafts + 2} or more.")
    (path,) = chosen_models([path] if path else [], preset, layers, draft_block=mtp)
    model = check_sound_model(path)
    if mtp and not setting(model, "nextn_predict_layers"):
        raise UserError(f"{path} has no draft block; leave --mtp out, or write a file with `synth --mtp`.")
    sweeps = [draft_sweep(drafter, depths, generated, requests, cache.flags + flags) for drafter in drafters]
    _measure(options, path, model, sweeps, window)


def _measure(options: CheckOptions, path: Path, model: Model, sweeps: Sequence[Sweep], window: str | None) -> None:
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
