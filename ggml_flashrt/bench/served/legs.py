"""Running a sweep on three servers in turn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from ggml_flashrt.bench.served.client import Run, run_load
from ggml_flashrt.bench.served.loads import Load, Sweep
from ggml_flashrt.bench.served.prompts import make_prompts
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.server import running_server
from ggml_flashrt.host.stats import STATS_ON, fire_counts


@dataclass(frozen=True)
class Leg:
    name: str
    build: Path
    switches: dict[str, str]
    candidate: bool  # as against the baseline


@dataclass(frozen=True)
class LegResult:
    leg: Leg
    runs: dict[Load, Run]
    fired: dict[str, int]


def choose_legs(rig: Rig, window: str | None) -> list[Leg]:
    """Stock, FlashRT, stock; or FlashRT with `window` on, off, on."""
    if window is None:
        stock = Leg("stock", rig.builds.stock, {}, False)
        return [stock, Leg("FlashRT", rig.builds.flashrt, {}, True), stock]
    switches = {known.name: known.switch for known in rig.windows}
    if window not in switches:
        raise UserError(f"--window {window} names no window; choose from {', '.join(switches)}.")
    on = Leg("on", rig.builds.flashrt, {}, True)
    return [on, Leg("off", rig.builds.flashrt, {switches[window]: "1"}, False), on]


def run_legs(rig: Rig, model: Path, sweep: Sweep, legs: Sequence[Leg]) -> list[LegResult]:
    results = []
    prompts: dict[Load, list[list[int]]] = {}
    for number, leg in enumerate(legs, 1):
        notice(f"[{number}/{len(legs)}] {leg.name}: llama-server {' '.join(sweep.flags)}")
        environment = rig.environment(leg.build, leg.switches | STATS_ON)
        server, runs = None, {}
        try:
            with running_server(leg.build, ["-m", model, *sweep.flags], environment) as server:
                prompts = prompts or make_prompts(server.url, sweep.loads)
                for load in sweep.loads:
                    notice(f"  {load}: {load.requests} requests after {load.warmups} warm-ups")
                    runs[load] = run_load(server.url, load, prompts[load])
            server.require_clean_exit()
        except UserError as error:
            if number == 1 or leg.build == rig.builds.stock:
                raise
            # The first leg took the same flags and requests, so this is a failed gate, with status 1.
            raise click.ClickException(f"leg {number} ({leg.name}) failed, unlike leg 1: {error.message}") from error
        finally:
            if server:
                rig.show(server.log)
        results.append(LegResult(leg, runs, fire_counts(server.log)))
    return results
