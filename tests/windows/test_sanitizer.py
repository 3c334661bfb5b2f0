"""compute-sanitizer finds no bad access and no race in the overlay's kernels."""

import re

import pytest

from kit.cases import PLAIN, SHAPES
from kit.judges import all_fired
from kit.trials import Trial, across, prompt

pytestmark = pytest.mark.sanitizer

STEPS = [prompt(1), prompt(200), prompt(1), across(range(8))]
CLEAN = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}
RUNS = {f"{tool}-{family}": (tool, {family: case}) for tool in CLEAN for family, case in PLAIN.items()}
RUNS["memcheck-shapes"] = ("memcheck", SHAPES)


@pytest.mark.parametrize(("tool", "cases"), RUNS.values(), ids=RUNS)
def test_the_kernels_are_clean(runner, verdict, due, tool, cases):
    trials = [Trial(name, case, STEPS) for name, case in cases.items()]
    # The host makes CUDA calls that it expects to fail.
    options = f"--tool {tool} --kernel-name kns=flashrt --report-api-errors no --show-backtrace no --print-limit 20"
    outcomes, log = runner.work(runner.builds.flashrt, trials, wrapper=["compute-sanitizer", *options.split()])
    if CLEAN[tool] not in log:
        findings = list(dict.fromkeys(re.findall(r"^=========\s+(\S.{0,200})", log, re.MULTILINE)))
        verdict.add(tool, findings[:12] + findings[12:][-1:] or ["it printed no summary"])
    for trial, ours in zip(trials, outcomes, strict=False):
        if verdict.finished(trial.name, ours):
            verdict.add(trial.name, all_fired(ours, due(trial.case, "", "b_", "p_", attention=True)))
    verdict.conclude()
