"""ggml's own quantizers, for types such as Q4_K that a user asks for by name."""

import ctypes
from functools import cache

import numpy as np

from ggml_flashrt.host.build import ensure_builds
from ggml_flashrt.models.tensors import TYPE_IDS, Tensor

# Those that work with and without an importance matrix.
HOST_TYPES = ("Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "MXFP4", "Q3_K", "Q2_K")


@cache
def load_quantizers() -> ctypes.CDLL:
    library = ctypes.CDLL(str(ensure_builds().flashrt / "libggml-base.so"))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = (ctypes.c_int, pointer, pointer, count, count, count, pointer)
    return library


def quantize_rows(rows: np.ndarray, kind: str, energy: np.ndarray | None) -> np.ndarray:
    """The float32 `rows` as blocks. `energy` has the mean square of each column's input."""
    blocks = np.empty(Tensor("", kind, rows.shape[::-1]).nbytes, np.uint8)
    weights = None if energy is None else energy.ctypes.data
    load_quantizers().ggml_quantize_chunk(TYPE_IDS[kind], rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, weights)
    return blocks
