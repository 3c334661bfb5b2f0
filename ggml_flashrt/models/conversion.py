"""Convert the data of one tensor. It is read whole, and widened to float32 only a piece at a time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale
from ggml_flashrt.models.selection import Choice
from ggml_flashrt.models.tensors import BLOCK_SIZES, FLOAT_TYPES

_PIECE_VALUES = 1 << 17  # whole blocks of every type, and few enough for the scale search to stay in cache


def converted_chunks(choice: Choice, origin: Path, threads: Executor) -> Iterator[np.ndarray]:
    """The data of `choice.target`, then that of its `.scale` if it is NVFP4. Errors name the model as `origin`."""
    source = choice.source
    if not source.nbytes:
        raise UserError(f"{origin} has no values in {source.name}; convert the model again.")
    data = np.fromfile(source.file, np.uint8, source.nbytes, offset=source.offset)
    if source.type not in FLOAT_TYPES:
        yield data
        return

    def widen(piece: np.ndarray) -> np.ndarray:
        return quants.dequantize(piece, GGMLQuantizationType[source.type])

    step = _PIECE_VALUES * BLOCK_SIZES[source.type][1]
    matrices = [np.split(matrix, range(step, len(matrix), step)) for matrix in data.reshape(source.matrices, -1)]
    amax = [np.max([np.abs(widen(piece)).max() for piece in pieces]) for pieces in matrices]
    if not np.isfinite(amax).all():
        raise UserError(
            f"{origin} has NaN or infinite values in {source.name}; "
            "fetch it again, or convert it to BF16 if it overflowed F16."
        )

    if choice.kept_because:
        yield data
    elif choice.target.type == "Q8_0":
        for pieces in matrices:
            yield from threads.map(lambda piece: quants.quantize(widen(piece), GGMLQuantizationType.Q8_0), pieces)
    else:
        scales = np.array([matrix_scale(value) for value in amax], np.float32)
        work = [(piece, scale) for pieces, scale in zip(matrices, scales, strict=True) for piece in pieces]
        yield from threads.map(lambda item: encode_blocks(widen(item[0]), item[1]), work)
        yield scales
