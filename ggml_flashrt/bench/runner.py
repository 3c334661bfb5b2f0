"""Running a sweep in fresh processes of both builds."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import click

from ggml_flashrt.bench.floor import floor_speed
from ggml_flashrt.bench.sweeps import Point, Sweep
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.host.process import call_in_process
from ggml_flashrt.host.rig import Rig, describe_exit
from ggml_flashrt.models.inspect import Model


@dataclass(frozen=True)
class Speed:
    """One build at one point, in tokens a second."""

    runs: list[float]
    median: float
    spread: float  # the range of the runs over their median

    @classmethod
    def of(cls, runs: list[float]) -> "Speed":
        return cls(runs, median(runs), (max(runs) - min(runs)) / median(runs))


@dataclass(frozen=True)
class Row:
    point: Point
    stock: Speed
    flashrt: Speed
    speedup: float
    floor: float | None


def peak_bandwidth() -> float | None:
    """The rated memory bandwidth of this machine's fastest GPU, in bytes a second."""
    return max((gpu.peak_bandwidth for gpu in installed_gpus()), default=0) or None


def measure(
    rig: Rig, model: Model, sweep: Sweep, bandwidth: float | None, against: Model | None = None, once: bool = False
) -> list[Row]:
    """Run stock, FlashRT, FlashRT, stock, so that a steady drift of the machine favours neither; or each `once`.

    Stock runs `against`, if there is one. The floor is always that of `model`.
    """
    stock, flashrt = rig.builds.stock, rig.builds.flashrt
    legs = (stock, flashrt) if once else (stock, flashrt, flashrt, stock)
    runs: dict[Point, dict[Path, list[float]]] = defaultdict(lambda: {stock: [], flashrt: []})
    for number, build in enumerate(legs, 1):
        notice(f"[{number}/{len(legs)}] {build.name}: {' '.join(sweep.command)}")
        for point, speed in _run_leg(rig, build, against if against and build == stock else model, sweep):
            runs[point][build].append(speed)
    rows = []
    for point, speeds in runs.items():
        theirs, ours = Speed.of(speeds[stock]), Speed.of(speeds[flashrt])
        floor = floor_speed(model, point, bandwidth, sweep.cache) if bandwidth else None
        rows.append(Row(point, theirs, ours, ours.median / theirs.median, floor))
    return rows


def _run_leg(rig: Rig, build: Path, model: Model, sweep: Sweep) -> list[tuple[Point, float]]:
    if sweep.in_process:
        found = call_in_process(rig, build, partial(sweep.in_process, model.files[0], sweep.cache), {}).result
        return [measurement for record in found for measurement in sweep.read(record)]
    done = rig.run(build, sweep.program, ["-m", model.files[0], *sweep.arguments], {})
    records = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{") and line.endswith("}")]
    if done.returncode == 0 and len(records) == sweep.records:
        return [measurement for record in records[sweep.warm_ups :] for measurement in sweep.read(record)]
    problem = f"gave {len(records)} of {sweep.records} results: {describe_exit(done.returncode, done.stderr)}"
    if build == rig.builds.stock:
        raise UserError(f"stock's {sweep.program} {problem}; use smaller sizes or another model.")
    # Stock ran first, so this is FlashRT's fault: a failed gate, with status 1.
    raise click.ClickException(f"FlashRT's {sweep.program} {problem}.")
