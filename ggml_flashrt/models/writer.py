"""Stream a GGUF file to disk.

`gguf.GGUFWriter` needs each tensor whole in memory, and cannot copy metadata byte for byte.
"""

import errno
import shutil
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from gguf import GGUF_MAGIC, GGUF_VERSION
from tqdm import tqdm

from ggml_flashrt.models.metadata import Metadata, alignment, encode_string
from ggml_flashrt.models.tensors import TYPE_IDS, Tensor


def write_gguf(path: Path, metadata: Metadata, tensors: Sequence[Tensor], chunks: Iterable[np.ndarray]) -> None:
    """Write a GGUF file. `chunks` holds the tensors' data in order, and no chunk spans two tensors."""
    boundary = alignment(metadata)
    header = _header(metadata, tensors, boundary)
    total = sum(tensor.nbytes for tensor in tensors)
    require_room(path.parent, len(header) + total)
    remaining = iter(chunks)
    with path.open("wb") as file, byte_progress("Writing", total) as bar:
        file.write(header + bytes(-len(header) % boundary))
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


def byte_progress(label: str, total: int) -> tqdm:
    """A progress bar that appears only once the work has taken two seconds."""
    return tqdm(desc=label, total=total, unit="B", unit_scale=True, delay=2, mininterval=1, leave=False)


def require_room(folder: Path, needed: int) -> None:
    """Fail before the work, as a full disk would fail during it."""
    free = shutil.disk_usage(folder).free
    if free < needed:
        raise OSError(errno.ENOSPC, f"it needs {needed / 1e6:,.0f} MB and {free / 1e6:,.0f} MB are free")
