"""The command of harness/soak.py."""

import importlib.util
from pathlib import Path

import click

from ggml_flashrt.checks.report import write_report
from ggml_flashrt.checks.soak.memory import Gauge
from ggml_flashrt.checks.soak.traffic import SHORTEST_FOLLOWED, Traffic
from ggml_flashrt.checks.soak.verdict import find_problems, format_memory, format_tally
from ggml_flashrt.cli.entry import conclude
from ggml_flashrt.cli.options import NO_GPU, PATH, CheckOptions, check_options, server_flags_argument
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.server import gpu_flags, running_server
from ggml_flashrt.host.stats import STATS_ON, fire_counts, format_counts
from ggml_flashrt.models.inspect import check_model

SECONDS = click.IntRange(1, 7 * 24 * 3600)


@click.command(context_settings={"show_default": True})
@click.option("-m", "--model", "path", type=PATH, required=True, help="A GGUF.")
@click.option("--seconds", type=SECONDS, default=300, help="Length of the soak, after a fifth as much of warm-up.")
@click.option("--clients", type=click.IntRange(1, 256), default=8, help="Clients at once.")
@click.option("--longest", type=click.IntRange(SHORTEST_FOLLOWED, 2**20), default=4096, help="Most prompt tokens.")
@click.option("-n", "generated", type=click.IntRange(8, 2**16), default=128, help="Most generated tokens.")
@click.option("--seed", type=int, default=0, help="Decides every client's requests.")
@click.option("--timeout", type=SECONDS, default=300, help="Seconds after which a request has failed.")
@click.option("--slack", type=click.IntRange(min=0), default=0, metavar="MIB", help="Growth of memory to allow.")
@click.option("--no-memory", is_flag=True, help="Do not check device memory.")
@click.option("--require-drafts", is_flag=True, help="Fail unless the server's flags made it draft tokens.")
@server_flags_argument
@check_options
def soak(
    options: CheckOptions,
    path: Path,
    seconds: int,
    clients: int,
    longest: int,
    generated: int,
    seed: int,
    timeout: int,
    slack: int,
    no_memory: bool,
    require_drafts: bool,
    flags: tuple[str, ...],
) -> None:
    """Soak FlashRT's llama-server in mixed lengths, cancelled streams and follow-ups, through the OpenAI client.

    It fails on a failed request, on a prompt cache that was never reused, and on growth of device memory.
    """
    check_model(path)
    if not importlib.util.find_spec("openai"):
        raise UserError(
            "the soak needs the official OpenAI client; use `EXTRAS=dev ./run`, or run `pip install openai`."
        )
    from ggml_flashrt.checks.soak.run import run_soak

    traffic = Traffic(clients, longest, generated, seed)
    flags = (*gpu_flags(clients * traffic.request_tokens), *flags)
    rig = options.open_rig()
    build, devices = rig.builds.flashrt, rig.builds.devices
    click.echo(f"{path.name} on {devices[0].name if devices else 'the CPU'}: llama-server {' '.join(flags)}")
    with running_server(build, ["-m", path, *flags], rig.environment(build, STATS_ON)) as server:
        gauge = Gauge(server.pid) if devices and not no_memory else None
        warm_up, tally = run_soak(server.url, traffic, seconds, timeout, gauge)
    rig.show(server.log)

    finished = not warm_up.failures and not tally.failures
    memory = gauge.summarize(warm_up.readings, tally.readings) if gauge and finished else None
    problems = list(find_problems(warm_up, tally, memory, slack, require_drafts))
    if server.status != 0:
        problems.append(f"the server ended badly: {server.ending}")
    fired = fire_counts(server.log)
    click.echo(f"\n{format_tally('Warm-up', warm_up)}\n{format_tally('Soak', tally)}")
    click.echo(f"Fired: {format_counts(fired)}" if devices else NO_GPU)
    click.echo(format_memory(memory) if memory else "Device memory was not checked.")
    for problem in problems:
        click.echo(f"Problem: {problem}.")
    results = {"traffic": traffic, "warm_up": warm_up, "soak": tally, "memory": memory, "fired": fired}
    write_report(
        options.json, "soak", rig, passed=not problems, model=str(path), flags=flags, **results, problems=problems
    )
    conclude(not problems)
