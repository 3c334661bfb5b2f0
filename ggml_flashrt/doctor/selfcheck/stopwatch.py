"""Timing a model's steps on the patched build, in a process of its own."""

import ctypes
import os
import signal
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from ggml_flashrt.bench.steps import WARM_UPS, time_step
from ggml_flashrt.doctor.selfcheck.job import HANG_SECONDS
from ggml_flashrt.doctor.selfcheck.tuning import Lap, OutOfTime, Step, Timed, off_entries, tune
from ggml_flashrt.doctor.selfcheck.worker import limit_process
from ggml_flashrt.host.binding import Context, Model, load_binding, load_model
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.rig import OFF_LIST

DEPTH = 2048  # cached tokens before the first step, of all sequences together
UBATCH = 512


def time_steps(
    build: Path, path: Path, cache: KvCache, steps: Sequence[Step], windows: Sequence[str], deadline: float
) -> list[Timed]:
    """`deadline` is a time of the monotonic clock, after which no race starts."""
    limit_process()
    with load_model(load_binding(build), path) as model:
        return tune(Stopwatch(model, cache, ctypes.CDLL(str(build / "libllama.so")), deadline).race, steps, windows)


class Stopwatch:
    def __init__(self, model: Model, cache: KvCache, library: ctypes.CDLL, deadline: float) -> None:
        self._model, self._cache, self._deadline = model, cache, deadline
        self._fired = library.flashrt_fired
        self._fired.restype = ctypes.c_char_p

    def race(self, step: Step, lists: Sequence[Sequence[str]]) -> list[Lap]:
        if time.monotonic() > self._deadline:
            raise OutOfTime
        signal.alarm(HANG_SECONDS)
        with ExitStack() as stack:
            lanes = [(stack.enter_context(self._context(step, off)), list[float]()) for off in lists]
            before = self._fire_counts()
            for number in range(WARM_UPS + step.rounds):
                for context, seconds in lanes[:: -1 if number % 2 else 1]:
                    seconds.append(time_step(self._model, context, step.tokens, step.sequences))
            return [Lap(seconds[WARM_UPS:], set(self._fire_counts() - before)) for _context, seconds in lanes]

    @contextmanager
    def _context(self, step: Step, off: Sequence[str]) -> Iterator[Context]:
        os.environ[OFF_LIST] = ",".join(off_entries(step.span, off))  # which a context reads as it is made
        with self._model.context(
            n_ctx=DEPTH + (WARM_UPS + step.rounds) * step.tokens + 256 * step.sequences,
            n_seq_max=step.sequences,
            n_batch=UBATCH,
            n_ubatch=UBATCH,
            n_threads=1,
            n_threads_batch=1,
            **self._cache.settings,
        ) as context:
            for _ in range(DEPTH // UBATCH):
                time_step(self._model, context, UBATCH, step.sequences)
            yield context

    def _fire_counts(self) -> Counter[str]:
        counts, fired, rows = Counter[str](), ctypes.c_longlong(), count()
        while name := self._fired(next(rows), ctypes.byref(fired)):
            counts[name.decode()] = fired.value
        return counts
