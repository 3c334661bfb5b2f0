"""Stream a GGUF file to disk.

`gguf.GGUFWriter` needs each tensor whole in memory, and cannot copy metadata byte for byte.
"""

import shutil
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from gguf import GGUF_MAGIC, GGUF_VERSION
from tqdm import tqdm

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.models.metadata import Metadata, alignment, encode_string
from ggml_flashrt.models.tensors import TYPE_IDS, Tensor


def write_gguf(out: Path, metadata: Metadata, tensors: Sequence[Tensor], chunks: Iterable[np.ndarray]) -> None:
    """Write `out` whole or not at all. `chunks` holds the tensors' data in order; no chunk spans two tensors."""
    boundary = alignment(metadata)
    header = _header(metadata, tensors, boundary)
    total = sum(tensor.nbytes for tensor in tensors)
    remaining = iter(chunks)
    with atomic_output(out) as temporary, temporary.open("wb") as file:
        _require_room(out, len(header) + total)
        file.write(header + bytes(-len(header) % boundary))
        with tqdm(desc=f"writing {out.name}", total=total, unit="B", unit_scale=True, delay=2, mininterval=1) as bar:
            for tensor in tensors:
                written = 0
                while written < tensor.nbytes:
                    chunk = np.ascontiguousarray(next(remaining))
                    written += file.write(chunk.data)
                    bar.update(chunk.nbytes)
                assert written == tensor.nbytes, f"{tensor.name} got {written} bytes, not {tensor.nbytes}"
                file.write(bytes(-written % boundary))


def _header(metadata: Metadata, tensors: Sequence[Tensor], boundary: int) -> bytes:
    parts = [struct.pack("<IIQQ", GGUF_MAGIC, GGUF_VERSION, len(tensors), len(metadata))]
    parts += [encode_string(key) + value for key, value in metadata.items()]
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        parts.append(encode_string(tensor.name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, TYPE_IDS[tensor.type], offset))
        offset += tensor.nbytes + -tensor.nbytes % boundary
    return b"".join(parts)


def _require_room(out: Path, needed: int) -> None:
    free = shutil.disk_usage(out.parent).free
    if free < needed:
        raise UserError(
            f"no room to write {out}: it needs {needed / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free; "
            "free some space or use another disk."
        )
