"""Reading the lines of FRT_B_HREF and FRT_ATTNDEC_CHECK, and judging them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tabulate import tabulate

from ggml_flashrt.checks.reference_runs import Run

CHECKED_CALLS = 6
MARK = re.compile(r"frt-(?:href|attncheck) ")
LINE = re.compile(
    MARK.pattern + r"(\w+) call (\d+) (?P<stage>\S+) checked (\d+) "
    r"worst (?P<worst>\d\.\d+e[-+]\d+|inf)(?: flips \d+)? bad (?P<bad>\d+)$"
)
CHOICES = re.compile(r"ids|.*rounding")  # stages in which a small difference is a fault too


def excused(line: str, allowed_worst: float, never: re.Pattern[str] = CHOICES) -> str:
    """The line with no bad value, if they are small beside the largest in their row. A NaN makes `worst` infinite."""
    found = LINE.search(line)
    if found and not never.fullmatch(found["stage"]) and 0 < float(found["worst"]) <= allowed_worst:
        return line[: found.start("bad")] + "0"
    return line


@dataclass
class Stage:
    """One stage of one window, over all its checked calls."""

    window: str
    stage: str
    calls: int = 0
    checked: int = 0
    worst: float = 0.0
    bad: int = 0


@dataclass(frozen=True)
class RunResult:
    name: str
    expected: tuple[str, ...]
    stages: list[Stage]
    problems: list[str]


class Findings:
    """What a run has printed so far."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._stages: dict[tuple[str, str], Stage] = {}
        self._garbled: list[str] = []

    def read(self, line: str) -> Stage | None:
        """Count the line, and return the stage that it reports on, if any."""
        if found := LINE.search(line.rstrip()):
            window, _call, name, checked, worst, bad = found.groups()
            stage = self._stages.setdefault((window, name), Stage(window, name))
            stage.calls += 1
            stage.checked += int(checked)
            if worst != "inf":  # which JSON cannot hold; the line has a bad value
                stage.worst = max(stage.worst, float(worst))
            stage.bad += int(bad)
            return stage
        if MARK.search(line):
            self._garbled.append(line.strip())
        return None

    @property
    def complete(self) -> bool:
        """Whether the rest of the run has nothing to add."""
        done = {stage.window for stage in self._stages.values() if stage.calls >= CHECKED_CALLS}
        return bool(self._run.windows) and not self._run.sequences and done.issuperset(self._run.windows)

    def judge(self, crash: str | None) -> RunResult:
        stages = list(self._stages.values())
        against_vector = [f"vec-{count}seq" for count in self._run.sequences]
        against_doubles = {stage.window for stage in stages if stage.stage not in against_vector}
        problems = [f"{self._run.program} ended early: {crash}"] if crash else []
        problems += [f"cannot read the line {line!r}" for line in self._garbled]
        for stage in stages:
            if stage.bad or not stage.checked:
                problems.append(f"{stage.window} {stage.stage}: {stage.bad} of {stage.checked} values are bad")
        problems += [f"{window} printed no line" for window in self._run.windows if window not in against_doubles]
        problems += [
            f"attention was not compared with the vector kernel at {count} sequences"
            for count, name in zip(self._run.sequences, against_vector, strict=True)
            if all(stage.stage != name for stage in stages)
        ]
        if not stages and not problems:
            problems.append("no window printed a line")
        return RunResult(self._run.name, self._run.windows, stages, problems)


def format_runs(results: Sequence[RunResult]) -> str:
    sections = []
    for result in results:
        rows = [(row.window, row.stage, row.calls, row.checked, row.worst, row.bad) for row in result.stages]
        table = tabulate(rows, ("window", "stage", "calls", "checked", "worst", "bad"), "github", floatfmt=".1e")
        sections.append(f"{result.name}: {'FAIL' if result.problems else 'pass'}\n\n{table}")
    problems = "\n".join(f"{result.name}: {problem}" for result in results for problem in result.problems)
    return "\n\n".join(filter(None, [*sections, problems]))
