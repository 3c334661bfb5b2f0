"""Turning windows off until the rest pass."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ggml_flashrt.doctor.selfcheck.outcome import CannotRun, CouldNotRun, Outcome
from ggml_flashrt.host.probe import Window
from ggml_flashrt.host.rig import DISABLE_ALL

LEVELS = ("exact", "reordered")
EVERYTHING = "everything"  # in place of a window's name: all windows and the host patches
SEARCH_SECONDS = 120  # for one level

Attempt = Callable[[str, Iterable[str]], Outcome]


@dataclass
class Verdict:
    passed: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # each with what a run did while it was on

    def switches(self, windows: Sequence[Window]) -> list[str]:
        """The variables that turn off what failed."""
        if EVERYTHING in self.failed:
            return [DISABLE_ALL]
        return [window.switch for window in windows if window.name in self.failed]


class Search:
    """Its verdict grows as it goes, so what has failed stays off even if the search is cut short."""

    def __init__(self, windows: Sequence[Window]) -> None:
        self.verdict = Verdict()
        self._windows = windows

    def run(self, attempt: Attempt) -> None:
        for level in LEVELS:
            if EVERYTHING not in self.verdict.failed:
                self._check_level(attempt, level)
        if EVERYTHING in self.verdict.failed:
            self.verdict.passed.clear()
        elif not self.verdict.passed and not self.verdict.failed:
            raise CannotRun("no window fired")

    def _check_level(self, attempt: Attempt, level: str) -> None:
        """After each blame the level runs again, because smaller windows take the nodes of one that is off."""
        failed, deadline = self.verdict.failed, time.monotonic() + SEARCH_SECONDS
        while (outcome := attempt(level, self.verdict.switches(self._windows))).fault:
            suspects = [window for window in self._windows if window.level == level and window.name not in failed]
            if suspects and time.monotonic() > deadline:
                failed |= {window.name: f"{outcome.fault}, with no time left to narrow it down" for window in suspects}
            elif outcome.culprit and any(window.name == outcome.culprit for window in suspects):
                failed[outcome.culprit] = outcome.fault
            else:
                failed[EVERYTHING] = outcome.fault  # until the fault is narrowed down
                if (culprit := self._bisect(attempt, level, suspects)) is None:
                    return
                failed[culprit] = failed.pop(EVERYTHING)
        self.verdict.passed += [w.name for w in self._windows if w.level == level and w.name in outcome.checked]

    def _bisect(self, attempt: Attempt, level: str, suspects: Sequence[Window]) -> str | None:
        """The first suspect that, turned on with all before it, makes the level fail. None if it fails with none."""
        off = [window.switch for window in self._windows if window.name in self.verdict.failed]

        def fails_with_first(count: int) -> bool:
            return bool(attempt(level, off + [window.switch for window in suspects[count:]]).fault)

        count = bisect_left(range(len(suspects) + 1), True, key=fails_with_first)
        if count > len(suspects):
            raise CouldNotRun("a fault did not come back, so no window can be blamed")
        if count:
            return suspects[count - 1].name
        if fault := attempt(level, [DISABLE_ALL]).fault:
            del self.verdict.failed[EVERYTHING]
            raise CannotRun(f"even with FlashRT disabled, llama.cpp {fault}")
        return None
