"""Judging outcomes. A judge yields one line for each problem."""

import re

import numpy as np
import pytest

from ggml_flashrt.checks.identity.diagnosis import measure_difference
from ggml_flashrt.checks.reference_lines import Findings, excused
from ggml_flashrt.checks.reference_runs import Run
from ggml_flashrt.host.stats import format_counts

MOST_SPREADS = 3  # how many times stock's own spread a typical row may be from stock's
MOST_WORSTS = 4  # the same for the worst row, which in a model with experts is one whose routing flipped
# Stages that hold choices or roundings, or whose limit already follows the row's size.
NEVER_EXCUSED = re.compile(r"ids|.*rounding|attention.*")


class Verdict:
    """The problems of all the trials of a test."""

    def __init__(self):
        self.lines = []

    def add(self, name, problems):
        self.lines += [f"{name}: {problem}" for problem in problems]

    def finished(self, name, *outcomes):
        self.add(name, [f"crashed: {outcome.crash}" for outcome in outcomes if outcome.crash])
        return not any(outcome.crash for outcome in outcomes)

    def conclude(self):
        lines, self.lines = self.lines, []
        if lines:
            pytest.fail("\n".join(lines), pytrace=False)


def telling(rows):
    """Whether logits could show a fault. A lone value can, unless it is zero."""
    return bool(rows.any() and np.isfinite(rows).all() and (rows.size == 1 or np.ptp(rows)))


def same_bits(expected, found):
    if not telling(expected):
        yield "the logits to compare with are missing, constant or not finite"
    elif expected.shape != found.shape:
        yield f"the logits have the shape {found.shape}, not {expected.shape}"
    elif rows := np.flatnonzero((expected.view(np.uint32) != found.view(np.uint32)).any(axis=1)).tolist():
        difference = measure_difference(expected[rows[0]], found[rows[0]])
        yield f"{len(rows)} of {len(expected)} rows differ; in row {rows[0]}, {difference}"


def all_fired(outcome, windows):
    if silent := [window for window in windows if window not in outcome.fired]:
        reasons = sorted(set(re.findall(rf"frt-decline (?:{'|'.join(silent)}) at .*?: (.*)", outcome.log)))
        yield f"{', '.join(silent)} did not fire ({'; '.join([*reasons, format_counts(outcome.fired)])})"


def agrees_with_reference(outcome, windows, allowed_worst=0):
    findings = Findings(Run("", "", (), {}, tuple(windows)))
    for line in outcome.log.splitlines():
        findings.read(excused(line, allowed_worst, NEVER_EXCUSED))
    result = findings.judge(None)
    if result.problems:
        worst = [f"worst {stage.worst:.1e} in {stage.window} {stage.stage}" for stage in result.stages if stage.bad]
        yield "; ".join(result.problems + worst)
    if not telling(outcome.rows):
        yield "the logits are missing, constant or not finite"


def distances(expected, found):
    """Of each row, relative to its size."""
    assert expected.shape == found.shape
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def within_spread(ours, spread):
    """`ours` are distances from stock, and `spread` are stock's from itself."""
    for name, statistic, factor in (("median", np.median, MOST_SPREADS), ("worst", np.max, MOST_WORSTS)):
        if not statistic(ours) <= factor * statistic(spread):
            yield f"{name} distance {statistic(ours):.2e} exceeds {factor} x stock's own {statistic(spread):.2e}"
