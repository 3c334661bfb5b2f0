"""The kernels that this process launches, from NVIDIA's CUPTI."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

from gguf import GGMLQuantizationType

from ggml_flashrt.errors import UserError

CONCURRENT_KERNEL = 10  # CUpti_ActivityKind
FLUSH_FORCED = 1
BUFFER_BYTES = 8 << 20
_ADDRESS, _SIZE = ctypes.c_void_p, ctypes.c_size_t
_Request = ctypes.CFUNCTYPE(None, ctypes.POINTER(_ADDRESS), ctypes.POINTER(_SIZE), ctypes.POINTER(_SIZE))
_Complete = ctypes.CFUNCTYPE(None, _ADDRESS, ctypes.c_uint32, _ADDRESS, _SIZE, _SIZE)


class _Record(ctypes.Structure):
    """The start of a `CUpti_ActivityKernel10`."""

    _fields_ = (
        ("kind", ctypes.c_int),
        ("_configuration", ctypes.c_byte * 12),
        ("start", ctypes.c_uint64),
        ("end", ctypes.c_uint64),
        ("_geometry", ctypes.c_byte * 72),
        ("name", ctypes.c_char_p),
    )


@dataclass(frozen=True)
class Launch:
    kernel: str
    seconds: float


class Tracer:
    """Make one before the process uses CUDA, and keep it to the end."""

    def __init__(self, library: str) -> None:
        try:
            self._cupti = ctypes.CDLL(library)
        except OSError as error:
            raise UserError(f"{error}; name the CUDA toolkit's libcupti with --cupti") from error
        self._buffers: dict[int, ctypes.Array[ctypes.c_char]] = {}
        self._launches: list[Launch] = []
        self._callbacks = (_Request(self._lend), _Complete(self._read))
        self._call("RegisterCallbacks", *self._callbacks)

    @contextmanager
    def tracing(self) -> Iterator[list[Launch]]:
        """The list is whole after the block, which must begin and end with an idle GPU."""
        self._launches = []
        self._call("Enable", CONCURRENT_KERNEL)
        yield self._launches
        self._call("Disable", CONCURRENT_KERNEL)
        self._call("FlushAll", FLUSH_FORCED)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._cupti[f"cuptiActivity{name}"](*arguments):
            raise UserError(f"cuptiActivity{name} returned {status}; close other profilers, and match the driver")

    def _lend(self, address: "ctypes._Pointer", size: "ctypes._Pointer", most_records: "ctypes._Pointer") -> None:
        buffer = ctypes.create_string_buffer(BUFFER_BYTES)
        self._buffers[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), BUFFER_BYTES, 0

    def _read(self, _context: int, _stream: int, address: int, _size: int, used: int) -> None:
        buffer, cursor = self._buffers.pop(address), ctypes.POINTER(_Record)()
        while self._cupti.cuptiActivityGetNextRecord(buffer, _SIZE(used), ctypes.byref(cursor)) == 0:
            if (record := cursor.contents).kind == CONCURRENT_KERNEL:
                self._launches.append(Launch(kernel_name(record.name), (record.end - record.start) / 1e9))


@cache
def kernel_name(symbol: bytes) -> str:
    """The function's name, and of its template arguments only the first ggml type."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    text = (demangle(symbol, None, None, None) or symbol).decode().replace("(anonymous namespace)::", "")
    name = re.split(r"[<(]", text.removeprefix("void "))[0]
    kind = re.search(r"\(ggml_type\)(\d+)", text)
    types = {str(member.value): member.name for member in GGMLQuantizationType}
    return f"{name}<{types.get(kind[1], kind[1])}>" if kind else name
