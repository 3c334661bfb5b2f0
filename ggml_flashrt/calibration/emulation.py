"""Running a model with some of its products as W8A8."""

import ctypes
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

from ggml_flashrt.calibration.forward import THREADS, Runner, Steps, Tokens
from ggml_flashrt.calibration.store import overlay_fields
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds

Scales = Mapping[str, tuple[float, float]]  # by weight name, the input's scale and the weight's
EMULATE = "frt_emulate_w8a8"
SATURATED = re.compile(r"frt-fp8 (\S+) saturated=(\d+)")


class _Product(ctypes.Structure):
    _fields_ = (
        ("weight", ctypes.c_char_p),
        ("input_scale", ctypes.c_float),
        ("weight_scale", ctypes.c_float),
        ("saturated", ctypes.c_uint64),
    )


class _State(ctypes.Structure):
    _fields_ = (("cpu", ctypes.c_void_p), ("products", ctypes.POINTER(_Product)), ("count", ctypes.c_uint64))


@contextmanager
def emulated(builds: Builds, scales: Scales, saturated: Counter[str]) -> Iterator[ctypes.Structure]:
    """The state of the probe's callback `EMULATE`. At the end, its counts are added to `saturated`."""
    products = (_Product * len(scales))(*(_Product(name.encode(), *pair) for name, pair in scales.items()))
    ggml = ctypes.CDLL(str(builds.flashrt / "libggml-cpu.so"))
    ggml.ggml_backend_cpu_init.restype = ctypes.c_void_p
    cpu = ctypes.c_void_p(ggml.ggml_backend_cpu_init())
    ggml.ggml_backend_cpu_set_n_threads(cpu, THREADS)
    state = _State(cpu, products, len(scales))  # it lives until the end, as callers pass only its address
    try:
        yield state
    finally:
        ggml.ggml_backend_free(cpu)
    saturated.update({name: product.saturated for name, product in zip(scales, products, strict=True)})


@contextmanager
def overlay_file(scales: Scales, fingerprints: Mapping[str, str]) -> Iterator[Path]:
    """A file for FRT_FP8, which puts just these products in FP8."""
    inputs, weights = ({name: pair[side] for name, pair in scales.items()} for side in range(2))
    with NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(overlay_fields(inputs, weights, fingerprints), file)
        file.flush()
        yield Path(file.name)


def saturated_in_windows(log: str) -> dict[str, int]:
    """From what the overlay logs as a context is freed."""
    if "saturated in FP8" not in log:
        raise UserError("no FP8 window ran; free some GPU memory, and unset the switches that turn windows off.")
    return {name: int(count) for name, count in SATURATED.findall(log)}


class Emulator:
    """Runs the products on the CPU, wherever the model is."""

    def __init__(self, builds: Builds, runner: Runner, scales: Scales) -> None:
        self._builds = builds
        self._runner = runner
        self._scales = scales
        self.saturated: Counter[str] = Counter()  # input values of each product, in all runs so far

    @contextmanager
    def steps(self, texts: Sequence[Tokens], in_fp8: Sequence[str] = ()) -> Iterator[Steps]:
        """The logits of each step, with the products of the weights `in_fp8` as W8A8."""
        with self._steps(texts, in_fp8) as steps:
            yield map(_finite, steps)

    def logits(self, texts: Sequence[Tokens], in_fp8: Sequence[str] = (), most: int | None = None) -> np.ndarray:
        """A row for each token of a few short texts, with at most `most` of its logits, evenly spaced."""
        stride = -(-self._runner.loaded.n_vocab // most) if most else 1
        with self._steps(texts, in_fp8) as steps:
            return _finite(np.concatenate([step[:, ::stride].copy() for step in steps]))

    @contextmanager
    def _steps(self, texts: Sequence[Tokens], in_fp8: Sequence[str]) -> Iterator[Steps]:
        with (
            emulated(self._builds, {name: self._scales[name] for name in in_fp8}, self.saturated) as state,
            self._runner.steps(texts, **self._runner.callback(EMULATE, state)) as steps,
        ):
            yield steps


class WindowEmulator(Emulator):
    """Runs them in the FP8 windows themselves, which is much quicker. `log` collects what the host logs."""

    def __init__(
        self, builds: Builds, runner: Runner, scales: Scales, fingerprints: Mapping[str, str], log: list[str]
    ) -> None:
        super().__init__(builds, runner, scales)
        self._fingerprints = fingerprints
        self._log = log

    @contextmanager
    def _steps(self, texts: Sequence[Tokens], in_fp8: Sequence[str]) -> Iterator[Steps]:
        with (
            overlay_file({name: self._scales[name] for name in in_fp8}, self._fingerprints) as path,
            self._runner.steps(texts, path) as steps,
        ):
            yield steps
            self._log.clear()  # the overlay logs its counts as the context is freed
        if in_fp8 and max(map(len, texts)) > 1:
            self.saturated.update(saturated_in_windows("".join(self._log)))


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("a model gives NaN or infinite logits; check its weights, or use BF16 if it overflows F16.")
    return logits
