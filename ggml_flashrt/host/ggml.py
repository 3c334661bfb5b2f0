"""Graphs of our own making, on a ggml backend of one of our builds."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quant_shape_from_byte_shape

from ggml_flashrt.errors import UserError

POINTER = ctypes.c_void_p
TYPES = {np.dtype(np.float32): Type.F32, np.dtype(np.float16): Type.F16}
TYPES |= {np.dtype(np.int32): Type.I32, np.dtype(np.int64): Type.I64}
CPU_DEVICE = 0  # ggml_backend_dev_type
WEIGHTS, COMPUTE = 1, 2  # ggml_backend_buffer_usage
CONTEXT_BYTES = 4 << 20  # for the descriptions of tensors, and the graph


class Tensor(ctypes.Structure):
    """The first fields of a `ggml_tensor`."""

    _fields_ = (("type", ctypes.c_int), ("buffer", POINTER), ("ne", ctypes.c_int64 * 4), ("nb", ctypes.c_size_t * 4))

    @property
    def pointer(self) -> ctypes.c_void_p:
        return POINTER(ctypes.addressof(self))


class _InitParameters(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", POINTER), ("no_alloc", ctypes.c_bool))


class GraphBuilder:
    """Add tensors and operations, `allocate`, `compute` and `read`. Arrays have ggml's dimensions in reverse."""

    def __init__(self, build: Path, cpu: bool, threads: int, cleanup: ExitStack) -> None:
        self._library = ctypes.CDLL(str(build / "libggml.so"))
        self._cleanup = cleanup
        backend = self.call("backend_init_by_type", CPU_DEVICE, None) if cpu else self.call("backend_init_best")
        self.backend = self._owned(backend, "backend_free")
        if self.call("backend_is_cpu", self.backend, returns=ctypes.c_bool):
            self.call("backend_cpu_set_n_threads", self.backend, threads)
        self._weights, self._context = (
            self._owned(self.call("init", _InitParameters(CONTEXT_BYTES, None, True)), "free") for _ in range(2)
        )
        self._graph = self.call("new_graph", self._context)
        self._contents: list[tuple[Tensor, np.ndarray]] = []

    def call(self, name: str, *arguments: Any, returns: Any = POINTER) -> Any:
        """Call `ggml_<name>`. A Python float is a C float."""
        function = self._library[f"ggml_{name}"]
        function.restype = returns
        result = function(*map(_argument, arguments))
        return POINTER(result) if returns is POINTER else result

    def op(self, name: str, *arguments: Any) -> Tensor:
        """Call a function that takes a context and makes a tensor."""
        return Tensor.from_address(self.call(name, self._context, *arguments).value)

    def weight(self, values: np.ndarray, kind: Type | None = None) -> Tensor:
        """A model's weight. With `kind`, `values` are its bytes, row by row."""
        shape = values.shape if kind is None else quant_shape_from_byte_shape(values.shape, kind)
        return self._leaf(self._weights, TYPES[values.dtype] if kind is None else kind, shape, values)

    def encoded(self, values: np.ndarray, kind: int) -> Tensor:
        """A model's weight, which ggml rounds from F32 to the type of this number."""
        width, rows = values.shape[-1], values.size // values.shape[-1]
        data = np.empty(rows * self.call("row_size", kind, width, returns=ctypes.c_size_t), np.uint8)
        floats = np.ascontiguousarray(values, np.float32)
        self.call("quantize_chunk", kind, POINTER(floats.ctypes.data), POINTER(data.ctypes.data), 0, rows, width, None)
        return self._leaf(self._weights, kind, values.shape, data)

    def input(self, values: np.ndarray) -> Tensor:
        tensor = self._leaf(self._context, TYPES[values.dtype], values.shape, values)
        self.call("set_input", tensor)
        return tensor

    def expand(self, tensor: Tensor) -> Tensor:
        """Add a tensor to the graph, after all that it needs."""
        self.call("build_forward_expand", self._graph, tensor)
        return tensor

    def output(self, tensor: Tensor) -> Tensor:
        self.call("set_output", tensor)
        return self.expand(tensor)

    def nodes(self) -> list[ctypes.c_void_p]:
        count = self.call("graph_n_nodes", self._graph, returns=ctypes.c_int)
        return [self.call("graph_node", self._graph, index) for index in range(count)]

    def is_supported(self) -> bool:
        return all(self.call("backend_supports_op", self.backend, node, returns=ctypes.c_bool) for node in self.nodes())

    def allocate(self, reuse: bool = False) -> None:
        """Give the tensors memory, and fill it. With `reuse`, nodes share memory as they do in a model's graph."""
        self._allocate_each(self._weights, WEIGHTS)
        if reuse:
            kind = self.call("backend_get_default_buffer_type", self.backend)
            allocator = self._owned(self.call("gallocr_new", kind), "gallocr_free")
            _require_memory(self.call("gallocr_alloc_graph", allocator, self._graph, returns=ctypes.c_bool))
        else:
            self._allocate_each(self._context, COMPUTE)
        placed = [(tensor, values) for tensor, values in self._contents if tensor.buffer]
        for buffer in {tensor.buffer for tensor, _values in placed}:
            self.call("backend_buffer_clear", POINTER(buffer), 0xFF)  # what is never written then reads as NaN
        for tensor, values in placed:
            # CUDA's products read a little past quantized weights, and count on zeros there.
            self.call("backend_buffer_init_tensor", POINTER(tensor.buffer), tensor)
            self.call("backend_tensor_set", tensor, POINTER(values.ctypes.data), 0, values.nbytes)

    def compute(self) -> None:
        """Run the graph, and wait for it."""
        if status := self.call("backend_graph_compute", self.backend, self._graph, returns=ctypes.c_int):
            raise RuntimeError(f"ggml failed with status {status}")

    def read(self, tensor: Tensor) -> np.ndarray:
        """The rows of a contiguous tensor, as F32."""
        data = np.empty(self.call("nbytes", tensor, returns=ctypes.c_size_t), np.uint8)
        self.call("backend_tensor_get", tensor, POINTER(data.ctypes.data), 0, data.nbytes)
        return dequantize(data.reshape(-1, tensor.nb[1]), Type(tensor.type))

    def _leaf(self, context: ctypes.c_void_p, kind: int, shape: tuple[int, ...], values: np.ndarray) -> Tensor:
        sizes = (ctypes.c_int64 * len(shape))(*reversed(shape))
        tensor = Tensor.from_address(self.call("new_tensor", context, kind, len(shape), sizes).value)
        self._contents.append((tensor, np.ascontiguousarray(values)))
        return tensor

    def _allocate_each(self, context: ctypes.c_void_p, usage: int) -> None:
        if not self.call("get_first_tensor", context):
            return
        buffer = self.call("backend_alloc_ctx_tensors", context, self.backend)
        _require_memory(bool(buffer))
        self.call("backend_buffer_set_usage", self._owned(buffer, "backend_buffer_free"), usage)

    def _owned(self, handle: ctypes.c_void_p, free: str) -> ctypes.c_void_p:
        self._cleanup.callback(self.call, free, handle)
        return handle


@contextmanager
def new_graph(build: Path, cpu: bool = False, threads: int = 1) -> Iterator[GraphBuilder]:
    """An empty graph with a backend of its own, on the GPU where there is one. A process can hold only one build."""
    with ExitStack() as cleanup:
        yield GraphBuilder(build, cpu, threads, cleanup)


def _argument(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.pointer
    if isinstance(value, float):
        return ctypes.c_float(value)
    return ctypes.c_int64(value) if isinstance(value, int) else value


def _require_memory(allocated: bool) -> None:
    if not allocated:
        raise UserError("ggml could not allocate a graph; free some memory.")
