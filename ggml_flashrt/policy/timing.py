"""Timing inferences."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

Case = TypeVar("Case")


@dataclass(frozen=True)
class Schedule:
    warm_ups: int = 15
    runs: int = 20

    def time(self, infer: Callable[[Case], object], cases: Sequence[Case]) -> list[float]:
        """The milliseconds of each run, taking the cases in turn."""
        milliseconds = []
        for index in range(self.warm_ups + self.runs):
            start = time.perf_counter()
            infer(cases[index % len(cases)])
            milliseconds.append((time.perf_counter() - start) * 1000)
        return milliseconds[self.warm_ups :]
