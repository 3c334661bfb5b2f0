"""GGUF metadata values, held as the bytes that a file has.

Copying bytes keeps what decoding would lose (integer widths, empty arrays, text that is not UTF-8), and skipping a
large vocabulary takes milliseconds where `gguf.GGUFReader` takes many seconds.
"""

import struct
from collections.abc import Sequence
from mmap import mmap

from gguf import GGML_QUANT_VERSION, GGUF_DEFAULT_ALIGNMENT, GGUFValueType, Keys, LlamaFileType

from ggml_flashrt.models.tensors import Tensor

Metadata = dict[str, bytes]  # key -> type tag and value
Scalar = bool | int | float | str

_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")


class Cursor:
    """Reads GGUF fields in order. Raises EOFError past the end, and ValueError for an unknown type tag."""

    def __init__(self, data: bytes | mmap) -> None:
        self.data = data
        self.position = 0

    def skip(self, count: int) -> int:
        """Step over `count` bytes and return where they start."""
        if self.position + count > len(self.data):
            raise EOFError
        self.position += count
        return self.position - count

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack_from("<" + layout, self.data, self.skip(struct.calcsize("<" + layout)))

    def string(self) -> str:
        start = self.skip(*self.numbers("Q"))
        return self.data[start : self.position].decode()

    def encoded_value(self) -> bytes:
        start = self.position
        self._skip_values(GGUFValueType(*self.numbers("I")), 1)
        return self.data[start : self.position]

    def _skip_values(self, kind: GGUFValueType, count: int) -> None:
        if kind == GGUFValueType.ARRAY:
            item_kind, length = self.numbers("IQ")
            if item_kind == GGUFValueType.ARRAY:
                raise ValueError("nested arrays, which llama.cpp does not read")
            self._skip_values(GGUFValueType(item_kind), length)
        elif kind == GGUFValueType.STRING:
            for _ in range(count):
                self.skip(*_LENGTH.unpack_from(self.data, self.skip(_LENGTH.size)))
        else:
            self.skip(count * struct.calcsize("<" + _FORMATS[kind]))


def encode_string(text: str) -> bytes:
    data = text.encode()
    return _LENGTH.pack(len(data)) + data


def encode(value: Scalar | Sequence[Scalar]) -> bytes:
    """Encode with the types that llama.cpp expects: a lone integer is unsigned, integers in arrays are signed."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        kind = GGUFValueType.get_type(value[0])
        return struct.pack("<IIQ", GGUFValueType.ARRAY, kind, len(value)) + _encode_items(kind, value)
    kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
    return struct.pack("<I", kind) + _encode_items(kind, [value])


def _encode_items(kind: GGUFValueType, items: Sequence[Scalar]) -> bytes:
    if kind == GGUFValueType.STRING:
        return b"".join(encode_string(str(item)) for item in items)
    return struct.pack(f"<{len(items)}{_FORMATS[kind]}", *items)


def decode_scalar(encoded: bytes) -> Scalar:
    cursor = Cursor(encoded)
    kind = GGUFValueType(*cursor.numbers("I"))
    if kind == GGUFValueType.ARRAY:
        raise ValueError("an array where one value belongs")
    return cursor.string() if kind == GGUFValueType.STRING else cursor.numbers(_FORMATS[kind])[0]


def integer(metadata: Metadata, key: str, default: int) -> int:
    return int(decode_scalar(metadata[key])) if key in metadata else default


def alignment(metadata: Metadata) -> int:
    """The boundary on which each tensor's data starts."""
    boundary = integer(metadata, Keys.General.ALIGNMENT, GGUF_DEFAULT_ALIGNMENT)
    if boundary.bit_count() != 1:
        raise ValueError(f"alignment {boundary} is not a power of two")
    return boundary


def nvfp4_keys(tensors: Sequence[Tensor]) -> Metadata:
    """The keys that describe a file of NVFP4 weights."""
    weights = [tensor.name for tensor in tensors if tensor.type == "NVFP4"]
    return {
        Keys.General.FILE_TYPE: encode(LlamaFileType.MOSTLY_NVFP4.value),
        Keys.General.QUANTIZATION_VERSION: encode(GGML_QUANT_VERSION),
        # Nothing calibrated these weights for the 4-bit activations that the host would use on Blackwell.
        "general.tensor_extra.name": encode(weights),
        "general.tensor_extra.prec_a4": encode([False] * len(weights)),
    }
