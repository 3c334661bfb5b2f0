"""Explaining a mismatch, by running the case again up to its first differing row."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from ggml_flashrt.checks.identity.job import Job, Trace
from ggml_flashrt.checks.identity.runner import run_flashrt
from ggml_flashrt.console import notice
from ggml_flashrt.host.rig import DISABLE_ALL, Rig


@dataclass(frozen=True)
class Difference:
    """How two rows of logits differ."""

    logits: int  # how many have other bits
    of: int
    largest: float  # among those that are finite on both sides

    def __str__(self) -> str:
        if not self.logits:
            return "a second run agreed there, which suggests a race"
        return f"{self.logits:,} of {self.of:,} logits differ, by up to {self.largest:.3g}"


def measure_difference(stock: np.ndarray, flashrt: np.ndarray) -> Difference:
    finite = np.isfinite(stock) & np.isfinite(flashrt)
    largest = np.abs(stock[finite].astype(np.float64) - flashrt[finite]).max(initial=0)
    return Difference(
        int(np.count_nonzero(stock.view(np.uint32) != flashrt.view(np.uint32))), stock.size, float(largest)
    )


def find_culprit(rig: Rig, job: Job, stock: Trace) -> str:
    """The first exact window of the table that, turned on with all before it, makes `job` differ from `stock`."""

    windows = [window for window in rig.windows if window.level == "exact"]

    def differs(switches: dict[str, str]) -> bool:
        notice(f"Bisecting with {' '.join(switches)}")
        (trace,) = run_flashrt(rig, job, switches)
        return trace.hashes != stock.hashes

    def differs_with_first(count: int) -> bool:
        return differs({window.switch: "1" for window in windows[count:]})

    # With all windows on it is known to differ.
    count = bisect_left(range(len(windows)), True, key=differs_with_first)
    if count:
        return f"window {windows[count - 1].name}"
    if differs({DISABLE_ALL: "1"}):
        return f"no window: it differs even with {DISABLE_ALL}=1"
    return "no window: it differs with all of them off, so look at the host patches"
