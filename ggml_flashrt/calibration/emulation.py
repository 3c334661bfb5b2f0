"""Running a model with some of its products as W8A8, which the probe emulates on the CPU."""

import ctypes
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from ggml_flashrt.calibration.forward import THREADS, Runner, Tokens
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds

Scales = Mapping[str, tuple[float, float]]  # by weight name, the input's scale and the weight's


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
    def __init__(self, builds: Builds, runner: Runner, scales: Scales) -> None:
        self._ggml = ctypes.CDLL(str(builds.flashrt / "libggml-cpu.so"))
        self._ggml.ggml_backend_cpu_init.restype = ctypes.c_void_p
        self._runner = runner
        self._scales = scales
        self.saturated: Counter[str] = Counter()  # input values of each product, in all runs so far

    @contextmanager
    def steps(self, tokens: Tokens, in_fp8: Sequence[str] = ()) -> Iterator[Iterator[np.ndarray]]:
        """The logits of each step, with the products of the weights `in_fp8` emulated."""
        products = (_Product * len(in_fp8))(*(_Product(name.encode(), *self._scales[name]) for name in in_fp8))
        cpu = ctypes.c_void_p(self._ggml.ggml_backend_cpu_init())
        self._ggml.ggml_backend_cpu_set_n_threads(cpu, THREADS)
        try:
            with self._runner.steps(tokens, "frt_emulate_w8a8", _State(cpu, products, len(in_fp8))) as steps:
                yield map(_finite, steps)
        finally:
            self._ggml.ggml_backend_free(cpu)
        self.saturated.update({name: product.saturated for name, product in zip(in_fp8, products, strict=True)})

    def logits(self, texts: Sequence[Tokens], in_fp8: Sequence[str] = ()) -> np.ndarray:
        """A row for each token of a few short texts."""
        rows = []
        for tokens in texts:
            with self.steps(tokens, in_fp8) as steps:
                rows += [step.copy() for step in steps]
        return np.concatenate(rows)


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("a model gives NaN or infinite logits; check its weights, or use BF16 if it overflows F16.")
    return logits
