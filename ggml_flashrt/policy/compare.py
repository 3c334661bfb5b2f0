"""The latency and the actions of a candidate, of its fallback, of stock ggml and of the reference."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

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
from ggml_flashrt.policy.trials import Outcome, Trial

STOCK, FLASHRT = "stock ggml", "FlashRT"


@dataclass(frozen=True)
class Change:
    """What sets the candidate apart from the fallback. With none of it, the fallback is stock."""

    fold: bool = False
    fp8: Path | None = None
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        form = ["FP8"] if self.fp8 else ["folded"] * self.fold
        return ", ".join([FLASHRT, *form, *(f"{name}={value}" for name, value in self.settings.items())])


@dataclass(frozen=True)
class Leg:
    name: str
    milliseconds: list[float]
    cosines: list[float]  # of each action dimension against the baseline; none for the baseline itself
    fired: dict[str, int]
    actions: list[list[list[float]]]  # normalised: [observations, chunk, the robot's dimensions]

    @property
    def p50(self) -> float:
        return median(self.milliseconds)


@dataclass(frozen=True)
class Comparison:
    reference: Leg | None
    stock: Leg
    candidate: tuple[Leg, Leg]  # before the fallback, and after it
    fallback: Leg  # may be `stock`
    others: list[Leg]  # other files, which no gate judges

    @property
    def legs(self) -> list[Leg]:
        between = [] if self.fallback is self.stock else [self.fallback]
        first, second = self.candidate
        return [*filter(None, [self.reference]), self.stock, first, *between, second, *self.others]

    def verdict(self) -> str:
        """A difference counts only if both runs of the candidate show it, by more than they differ."""
        quicker, slower = sorted(leg.p50 for leg in self.candidate)
        fallback, spread = self.fallback.p50, slower - quicker
        kind = "a gain" if slower + spread < fallback else "a loss" if quicker - spread > fallback else "no difference"
        ratios = " and ".join(f"{fallback / leg.p50:.2f}x" for leg in self.candidate)
        return f"{self.candidate[0].name} is {ratios} as fast as {self.fallback.name}: {kind}."

    def problems(self, on_gpu: bool, in_fp8: bool) -> Iterator[str]:
        first, second = self.candidate
        if first.actions != second.actions:
            yield "the candidate's two processes gave different actions"
        for leg in self.candidate if on_gpu else ():
            if not any(window.startswith("f_" if in_fp8 else "") for window in leg.fired):
                yield f"no {'FP8 ' * in_fp8}window fired in {leg.name}"


def compare_policy(
    rig: Rig, trial: Trial, schedule: Schedule, with_reference: bool, change: Change, others: Sequence[Trial] = ()
) -> Comparison:
    """Candidate, fallback and candidate run in turn, and then the rest. The baseline is the reference, or stock."""
    search_first = reference_path() if with_reference else []
    changed = partial(
        replace(trial, fold=change.fold, fp8=change.fp8).run,
        replace(rig, settings={**rig.settings, **change.settings}),
        rig.builds.flashrt,
        schedule,
    )
    is_stock = change == Change()
    first = changed()
    fallback = trial.run(rig, rig.builds.stock if is_stock else rig.builds.flashrt, schedule)
    second = changed()
    stock = fallback if is_stock else trial.run(rig, rig.builds.stock, schedule)
    rest = [(f"{FLASHRT}, {it.file.path.name}", it.run(rig, rig.builds.flashrt, schedule)) for it in others]
    if with_reference:
        notice(f"Stock ggml took {median(stock.milliseconds):.1f} ms. Now the reference, which loads more slowly.")
    reference = _run_reference(rig, trial, schedule, search_first) if with_reference else None
    baseline = reference.actions[..., : trial.robot.actions] if reference else stock.normalised

    def leg(name: str, outcome: Outcome) -> Leg:
        found = [] if outcome.normalised is baseline else cosines(outcome.normalised, baseline)
        return Leg(name, outcome.milliseconds, found, outcome.fired, outcome.normalised.tolist())

    stock_leg = leg(STOCK, stock)
    return Comparison(
        Leg(reference.label, reference.milliseconds, [], {}, baseline.tolist()) if reference else None,
        stock_leg,
        (leg(change.label, first), leg(f"{change.label}, again", second)),
        stock_leg if is_stock else leg(FLASHRT, fallback),
        [leg(*each) for each in rest],
    )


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
