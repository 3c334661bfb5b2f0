"""Whether the candidate loses more tasks than it gains."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, comb, log2

from tabulate import tabulate
from tqdm import tqdm

from ggml_flashrt.checks.quality.tasks.answers import Asking
from ggml_flashrt.checks.quality.tasks.execution import PASS, Limits, run_program
from ggml_flashrt.checks.quality.tasks.file import Task
from ggml_flashrt.checks.quality.verdict import SIGNIFICANCE
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError

FEWEST_LOST = ceil(-log2(SIGNIFICANCE))  # the smallest loss that can be significant


@dataclass(frozen=True)
class Result:
    answer: str
    outcome: str


@dataclass(frozen=True)
class Pair:
    task: str
    baseline: Result
    candidate: Result


@dataclass(frozen=True)
class Scores:
    judged: bool  # whether the baseline passed enough tasks for a loss to be significant
    passed: bool
    baseline_passes: int
    candidate_passes: int
    lost: list[str]
    gained: list[str]
    p_value: float
    pairs: list[Pair]


def sign_test(lost: int, gained: int) -> float:
    """The chance of so many losses if each task that changed were a coin's toss: McNemar's exact one-sided test."""
    changed = lost + gained
    return sum(comb(changed, count) for count in range(lost, changed + 1)) / 2**changed


def require_tests_can_fail(tasks: Sequence[Task], asking: Asking, limits: Limits) -> None:
    """A test that only defines `check`, say, would pass every answer."""
    for task in tqdm(tasks, "Trying the tests", disable=None):
        if run_program(asking.program(task, ""), task.test, limits) == PASS:
            raise UserError(f"{task.place}: the test passes with no answer; make it assert, or give an entry_point.")


def score(
    tasks: Sequence[Task], asking: Asking, baseline: Sequence[str], candidate: Sequence[str], limits: Limits
) -> Scores:
    notice("Running the answers")
    pairs = []
    for task, theirs, ours in zip(tqdm(tasks, disable=None), baseline, candidate, strict=True):
        # Equal programs run once, so that an unsteady test cannot tell them apart.
        programs = {answer: asking.program(task, answer) for answer in (theirs, ours)}
        outcomes = {program: run_program(program, task.test, limits) for program in dict.fromkeys(programs.values())}
        pairs.append(Pair(task.name, *(Result(answer, outcomes[programs[answer]]) for answer in (theirs, ours))))
    lost = [pair.task for pair in pairs if pair.baseline.outcome == PASS != pair.candidate.outcome]
    gained = [pair.task for pair in pairs if pair.candidate.outcome == PASS != pair.baseline.outcome]
    passes, p_value = sum(pair.baseline.outcome == PASS for pair in pairs), sign_test(len(lost), len(gained))
    judged, net_loss = passes >= FEWEST_LOST, len(lost) - len(gained)
    return Scores(judged, judged and p_value >= SIGNIFICANCE, passes, passes - net_loss, lost, gained, p_value, pairs)


def format_scores(scores: Scores) -> str:
    total = len(scores.pairs)
    sides = {"baseline": scores.baseline_passes, "candidate": scores.candidate_passes}
    rows = [(name, f"{passes:,} of {total:,}", f"{passes / total:.1%}") for name, passes in sides.items()]
    equal = sum(pair.baseline.answer == pair.candidate.answer for pair in scores.pairs)
    lines = [tabulate(rows, ("", "passed", "rate"), "pipe"), ""]
    lines += [f"Lost {pair.task!r}: {pair.candidate.outcome!r}" for pair in scores.pairs if pair.task in scores.lost]
    verdict = "not shown to be worse" if scores.passed else "systematically worse" if scores.judged else "no verdict"
    changes = f"{len(scores.lost):,} lost, {len(scores.gained):,} gained"
    return "\n".join([*lines, f"{equal:,} equal answers, {changes}, p = {scores.p_value:.2g}: {verdict}."])
