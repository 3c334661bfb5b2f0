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

from ggml_flashrt.calibration.forward import THREADS, Runner, Tokens
from ggml_flashrt.calibration.store import overlay_fields
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds

Scales = Mapping[str, tuple[float, float]]  # by weight name, the input's scale and the weight's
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


class Emulator:
    """Runs the products on the CPU, wherever the model is."""

    def __init__(self, builds: Builds, runner: Runner, scales: Scales) -> None:
        self._builds = builds
        self._runner = runner
        self._scales = scales
        self.saturated: Counter[str] = Counter()  # input values of each product, in all runs so far

    @contextmanager
    def steps(self, tokens: Tokens, in_fp8: Sequence[str] = ()) -> Iterator[Iterator[np.ndarray]]:
        """The logits of each step, with the products of the weights `in_fp8` as W8A8."""
        with self._steps(tokens, in_fp8) as steps:
            yield map(_finite, steps)

    def logits(self, texts: Sequence[Tokens], in_fp8: Sequence[str] = ()) -> np.ndarray:
        """A row for each token of a few short texts."""
        rows = []
        for tokens in texts:
            with self.steps(tokens, in_fp8) as steps:
                rows += [step.copy() for step in steps]
        return np.concatenate(rows)

    @contextmanager
    def _steps(self, tokens: Tokens, in_fp8: Sequence[str]) -> Iterator[Iterator[np.ndarray]]:
        products = (_Product * len(in_fp8))(*(_Product(name.encode(), *self._scales[name]) for name in in_fp8))
        ggml = ctypes.CDLL(str(self._builds.flashrt / "libggml-cpu.so"))
        ggml.ggml_backend_cpu_init.restype = ctypes.c_void_p
        cpu = ctypes.c_void_p(ggml.ggml_backend_cpu_init())
        ggml.ggml_backend_cpu_set_n_threads(cpu, THREADS)
        state = _State(cpu, products, len(in_fp8))
        try:
            with self._runner.steps(tokens, **self._runner.callback("frt_emulate_w8a8", state)) as steps:
                yield steps
        finally:
            ggml.ggml_backend_free(cpu)
        self.saturated.update({name: product.saturated for name, product in zip(in_fp8, products, strict=True)})


class WindowEmulator(Emulator):
    """Runs them in the FP8 windows themselves, which is much quicker. `log` collects what the host logs."""

    def __init__(
        self, builds: Builds, runner: Runner, scales: Scales, fingerprints: Mapping[str, str], log: list[str]
    ) -> None:
        super().__init__(builds, runner, scales)
        self._fingerprints = fingerprints
        self._log = log

    @contextmanager
    def _steps(self, tokens: Tokens, in_fp8: Sequence[str]) -> Iterator[Iterator[np.ndarray]]:
        inputs, weights = ({name: self._scales[name][side] for name in in_fp8} for side in range(2))
        with NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(overlay_fields(inputs, weights, self._fingerprints), file)
            file.flush()
            with self._runner.steps(tokens, Path(file.name)) as steps:
                yield steps
                self._log.clear()  # the overlay logs its counts as the context is freed
        report = "".join(self._log)
        if in_fp8 and len(tokens) > 1 and "saturated in FP8" not in report:
            raise UserError("no FP8 window ran; free some GPU memory, and unset the switches that turn windows off.")
        self.saturated.update({name: int(count) for name, count in SATURATED.findall(report)})


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("a model gives NaN or infinite logits; check its weights, or use BF16 if it overflows F16.")
    return logits
