"""Saying how far a build is."""

import time
from collections.abc import Callable

from ggml_flashrt.console import notice

INTERVAL_SECONDS = 20


class BuildProgress:
    """A line now and then. A build that is over before the first one says nothing."""

    def __init__(self, label: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._label = label
        self._clock = clock
        self._start = self._last_line = clock()

    def update(self, done: int, total: int) -> None:
        now = self._clock()
        if now - self._last_line < INTERVAL_SECONDS or done in (0, total):
            return
        self._last_line = now
        minutes = round((now - self._start) / done * (total - done) / 60)
        left = f"about {minutes} min" if minutes else "under a minute"
        notice(f"{self._label}: {done} of {total} steps, {left} left")
