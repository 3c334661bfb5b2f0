"""One run of the windows of one level, and what it showed."""

import re
import signal
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from ggml_flashrt.checks.identity.job import Trace
from ggml_flashrt.checks.identity.runner import EXACT_SWITCHES
from ggml_flashrt.checks.reference_lines import Findings, excused
from ggml_flashrt.checks.reference_runs import REFERENCE_ON, Run
from ggml_flashrt.doctor.selfcheck.job import HANG_SECONDS, MARK, MODELS, SUBJECTS, Subject, model_path
from ggml_flashrt.doctor.selfcheck.outcome import CannotRun, CouldNotRun, Outcome
from ggml_flashrt.doctor.selfcheck.stopwatch import time_steps
from ggml_flashrt.doctor.selfcheck.tuning import Step, Timed
from ggml_flashrt.doctor.selfcheck.worker import Batches, run_subjects
from ggml_flashrt.host.process import ProcessFailed, call_in_environment
from ggml_flashrt.host.rig import AS_IF_TIMED, Rig, describe_exit
from ggml_flashrt.host.stats import fire_counts
from ggml_flashrt.models.synth import synthesize

LEVEL_SWITCHES = {"exact": EXACT_SWITCHES, "reordered": REFERENCE_ON}
LEFT_UNCHECKED = re.compile(r"flashrt: no GPU memory.*")
FROM_OUTSIDE = (signal.SIGHUP, signal.SIGINT, signal.SIGKILL, signal.SIGTERM)  # such as the kernel's, short of memory
STARVED = re.compile(r"^.*(out of memory|failed to allocate|ALLOC_FAILED|MemoryError|No space left).*", re.MULTILINE)
Result = TypeVar("Result")


class Bench:
    """Models in `folder`, and the builds that run them. With no `subjects`, it writes the tiny ones."""

    def __init__(self, rig: Rig, folder: Path, subjects: Sequence[Subject] = ()) -> None:
        self._rig = rig
        self._folder = folder
        self._subjects = subjects or SUBJECTS
        for preset in {subject.preset for subject in self._subjects} & MODELS.keys():
            synthesize(MODELS[preset], model_path(folder, preset))

    def attempt(self, level: str, switches: Iterable[str]) -> Outcome:
        stock = self._stock  # first, since what stock cannot run says nothing about a window
        log, traces, crash = self._work(self._rig.builds.flashrt, level, dict.fromkeys(switches, "1"))
        if level == "exact":
            outcome = _judge_bits(log, self._subjects, stock, traces)
        else:
            outcome = _judge_reference(log, traces, min(subject.allowed_worst for subject in self._subjects))
        if crash and not outcome.culprit:
            return Outcome(crash)
        if outcome.unreadable:
            raise CouldNotRun(outcome.unreadable)
        return outcome

    def time(self, steps: Sequence[Step], switches: Iterable[str], deadline: float) -> list[Timed]:
        """Time the first subject's windows against stock's kernels, until the monotonic clock reaches `deadline`."""
        build, subject = self._rig.builds.flashrt, self._subjects[0]
        windows = [window.name for window in self._rig.windows if not window.stage]
        path = model_path(self._folder, subject.preset)
        work = partial(time_steps, build, path, subject.cache, steps, windows, deadline)
        _log, timed, crash = self._call(build, dict.fromkeys(switches, "1") | AS_IF_TIMED, work)
        if crash:
            raise CannotRun(f"the timing {crash}")
        return timed

    @cached_property
    def _stock(self) -> list[Trace]:
        _log, traces, crash = self._work(self._rig.builds.stock, "exact", {})
        if crash or any(trace.first_nonfinite is not None for trace in traces):
            raise CannotRun(f"stock llama.cpp {crash or 'gave a logit that is not finite'}")
        return traces

    def _work(self, build: Path, level: str, switches: Mapping[str, str]) -> tuple[str, list[Any], str | None]:
        work = partial(run_subjects, build, self._folder, level, self._subjects)
        return self._call(build, {**switches, **LEVEL_SWITCHES[level]}, work)

    def _call(
        self, build: Path, switches: Mapping[str, str], work: Callable[[], list[Result]]
    ) -> tuple[str, list[Result], str | None]:
        """A worker's log, and its results or else how it ended."""
        # The host's own variables can void the check: with GGML_CUDA_GRAPH_OPT, stock differs from itself.
        environment = self._rig.environment(build, {})
        for name in self._rig.variables().keys() - {*self._rig.settings, "CUDA_VISIBLE_DEVICES"}:
            environment.pop(name, None)
        try:
            done = call_in_environment({**environment, **switches}, work)
        except ProcessFailed as failure:
            return failure.log, [], _describe_failure(failure.status, failure.log)
        if unchecked := LEFT_UNCHECKED.search(done.log):
            raise CouldNotRun(unchecked[0].strip())
        return done.log, done.result, None


def _describe_failure(status: int, log: str) -> str:
    """What a worker did, unless the cause lies outside it."""
    if starved := LEFT_UNCHECKED.search(log) or STARVED.search(log):
        raise CouldNotRun(starved[0].strip())
    if -status in FROM_OUTSIDE:
        raise CouldNotRun(f"its process was ended by {signal.Signals(-status).name}")
    if status == -signal.SIGALRM:
        return f"hung for {HANG_SECONDS} s"
    ending = "\n".join(line for line in log.split(MARK)[-1].splitlines() if not line.startswith("frt-"))
    return f"crashed: {describe_exit(status, ending)}"


def _judge_bits(log: str, subjects: Sequence[Subject], stock: list[Trace], flashrt: list[Trace]) -> Outcome:
    for subject, theirs, ours in zip(subjects, stock, flashrt, strict=False):
        if ours.hashes != theirs.hashes:
            return Outcome(f"gave other logits than stock on {subject.preset}")
    return Outcome(checked=set(fire_counts(log)))


def _judge_reference(log: str, runs: list[Batches], allowed_worst: float) -> Outcome:
    findings = Findings(Run("", "", (), {}, ()))
    for line in log.splitlines():
        # Only the first is blamed, since a value that is not finite spoils every window after it.
        if (stage := findings.read(excused(line, allowed_worst))) and stage.bad:
            return Outcome(f"had {stage.bad} bad values against doubles in stage {stage.stage}", stage.window)
    if not all(run.finite for run in runs):
        return Outcome("gave a logit that is not finite")
    if not all(run.same_unchecked for run in runs):
        return Outcome("gave other logits without the host reference than with it")
    result = findings.judge(None)
    if result.stages and result.problems:
        return Outcome(unreadable=result.problems[0])
    return Outcome(checked={stage.window for stage in result.stages})
