"""The latency and the actions of stock ggml, of FlashRT and of the reference."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from tabulate import tabulate

from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.process import ProcessFailed, call_in_environment
from ggml_flashrt.host.rig import Rig
from ggml_flashrt.host.stats import format_counts
from ggml_flashrt.policy.judge import cosines
from ggml_flashrt.policy.reference import ReferenceRun, reference_path, run_reference
from ggml_flashrt.policy.timing import Schedule
from ggml_flashrt.policy.trials import Trial


@dataclass(frozen=True)
class Leg:
    name: str
    milliseconds: list[float]
    cosines: list[float]  # of each action dimension against the baseline; none for the baseline itself
    fired: dict[str, int]


def compare_policy(rig: Rig, trial: Trial, schedule: Schedule, with_reference: bool) -> list[Leg]:
    """The baseline is the reference in F32, or without it stock."""
    search_first = reference_path() if with_reference else []
    stock, flashrt = (trial.run(rig, build, schedule) for build in (rig.builds.stock, rig.builds.flashrt))
    if with_reference:
        notice(f"Stock ggml took {np.median(stock.milliseconds):.1f} ms. Now the reference, which loads more slowly.")
    reference = _run_reference(rig, trial, schedule, search_first) if with_reference else None
    baseline = reference.actions[..., : trial.robot.actions] if reference else stock.normalised
    return [
        *([Leg(reference.label, reference.milliseconds, [], {})] if reference else []),
        Leg("stock ggml", stock.milliseconds, cosines(stock.normalised, baseline) if reference else [], {}),
        Leg("FlashRT", flashrt.milliseconds, cosines(flashrt.normalised, baseline), flashrt.fired),
    ]


def format_legs(legs: list[Leg]) -> str:
    rows = [
        (leg.name, *np.percentile(leg.milliseconds, (50, 95)), min(leg.cosines, default=None), format_counts(leg.fired))
        for leg in legs
    ]
    headers = ("", "P50 ms", "P95 ms", "least cosine", "windows")
    return tabulate(
        rows,
        headers,
        floatfmt=("", ".1f", ".1f", ".6f"),
        missingval="baseline",
        colalign=("left", "right", "right", "right"),
    )


def _run_reference(rig: Rig, trial: Trial, schedule: Schedule, search_first: list[str]) -> ReferenceRun:
    job = partial(run_reference, search_first, trial.file.path, trial.inputs, bool(rig.builds.devices), schedule)
    threads = {"OMP_NUM_THREADS": str(trial.threads)} if trial.threads else {}
    try:
        done = call_in_environment(rig.environment(rig.builds.stock, threads), job)
    except ProcessFailed as failure:
        rig.show(failure.log)
        raise UserError(f"the reference failed: {failure}; try -v, or give --no-reference.") from failure
    rig.show(done.log)
    return done.result
