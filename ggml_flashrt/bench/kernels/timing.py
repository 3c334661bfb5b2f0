"""Timing products in this process."""

import ctypes
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from ggml_flashrt.bench.kernels.shapes import Operands, Shape
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.ggml import POINTER, new_graph

CYCLED_BYTES = 128 << 20  # of weights; more than the L2 cache holds, as in a model
LEAST_COPIES, MOST_COPIES = 4, 32
WARM_UPS = 3  # the host runs a graph directly, then captures it, then replays it
ROUNDS = 15

# cublasOperation_t, cudaDataType, cublasComputeType_t and cublasGemmAlgo_t
AS_IS, TRANSPOSED, BF16, COMPUTE_F32, DEFAULT_ALGORITHM = 0, 1, 14, 68, -1


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one product
    error: float
    moved_bytes: int


def time_products(shapes: Sequence[Shape], build: Path) -> list[Timing]:
    """Each shape as ggml nodes, with all that the backend does for them, such as rounding the input."""
    return [_time_product(shape, build) for shape in shapes]


def time_cublas(shapes: Sequence[Shape], build: Path, library: str = "libggml-cuda.so") -> list[Timing | None]:
    """Each dense shape as one cuBLAS call, with operands and result in BF16. `library` links cuBLAS and cudart."""
    cuda = ctypes.CDLL(str(build / library))
    handle = POINTER()
    _check(cuda.cublasCreate_v2(ctypes.byref(handle)))
    try:
        return [None if shape.experts else _time_gemm(shape, build, cuda, handle) for shape in shapes]
    finally:
        cuda.cublasDestroy_v2(handle)


def _time_product(shape: Shape, build: Path) -> Timing:
    operands = Operands(shape)
    with new_graph(build) as graph:
        if shape.experts:
            op, inputs = "mul_mat_id", [graph.input(operands.x), graph.input(operands.ids)]
        else:
            op, inputs = "mul_mat", [graph.input(operands.x[:, 0])]
        copies = [graph.weight(operands.weights, Type.NVFP4) for _ in range(_copies(operands.weights))]
        products = [graph.output(graph.op(op, weights, *inputs)) for weights in copies]
        graph.allocate()
        seconds = _median_seconds(graph.compute) / len(products)
        return Timing(seconds, operands.error(graph.read(products[-1])), operands.moved_bytes)


def _time_gemm(shape: Shape, build: Path, cuda: ctypes.CDLL, handle: ctypes.c_void_p) -> Timing:
    operands = Operands(shape)
    weights, x = (quantize(values, Type.BF16) for values in (dequantize(operands.weights, Type.NVFP4), operands.x))
    out = np.zeros((shape.tokens, 2 * shape.rows), np.uint8)
    with new_graph(build) as graph:  # only for its memory
        tensors = [graph.weight(values, Type.BF16) for values in (out, x, *[weights] * _copies(weights))]
        graph.allocate()
        out_data, x_data, *copies = (graph.call("get_data", tensor) for tensor in tensors)
        one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))
        sizes = (TRANSPOSED, AS_IS, shape.rows, shape.tokens, shape.width)
        others = (x_data, BF16, shape.width, zero, out_data, BF16, shape.rows, COMPUTE_F32, DEFAULT_ALGORITHM)

        def multiply_all() -> None:
            for copy in copies:
                _check(cuda.cublasGemmEx(handle, *sizes, one, copy, BF16, shape.width, *others))
            _check(cuda.cudaDeviceSynchronize())

        seconds = _median_seconds(multiply_all) / len(copies)
        return Timing(seconds, operands.error(graph.read(tensors[0])), weights.nbytes + x.nbytes + out.nbytes)


def _copies(weights: np.ndarray) -> int:
    return min(max(CYCLED_BYTES // weights.nbytes, LEAST_COPIES), MOST_COPIES)


def _median_seconds(run: Callable[[], None]) -> float:
    seconds = []
    for _ in range(WARM_UPS + ROUNDS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UPS:])


def _check(status: int) -> None:
    if status:
        raise UserError(f"cuBLAS or CUDA returned status {status}")
