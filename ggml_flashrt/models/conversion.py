"""Convert the data of one tensor. It is read whole, and widened to float32 only a piece at a time."""

from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType, quants

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale
from ggml_flashrt.models.feedback import Span, encode_rows, plan_spans
from ggml_flashrt.models.host_quantizer import HOST_TYPES, quantize_rows
from ggml_flashrt.models.importance import Importance
from ggml_flashrt.models.inspect import StoredTensor
from ggml_flashrt.models.selection import SOURCE_TYPES, Choice

_PIECE_VALUES = 1 << 17  # few enough for the scale search to stay in cache
_FEEDBACK_ROWS = 1024  # feedback takes a column at a time, so it needs tall pieces


def converted_chunks(
    choice: Choice, origin: Path, threads: Executor, importance: Importance | None = None
) -> Iterator[np.ndarray]:
    """The data of `choice.target`, then that of its `.scale` if it is NVFP4. Errors name the model as `origin`."""
    source, kind = choice.source, choice.target.type
    if not source.nbytes:
        raise UserError(f"{origin} has no values in {source.name}; convert the model again.")
    data = source.read()
    if source.type not in SOURCE_TYPES:
        yield data
        return
    matrices = data.reshape(source.matrices, -1, source.row_bytes)
    height = max(_PIECE_VALUES // source.shape[0], 1)
    amax = [np.max([np.abs(_widen(source, piece)).max() for piece in _pieces(rows, height)]) for rows in matrices]
    _require_finite(amax, origin, source)
    if choice.kept_because:
        yield data
        return
    if kind == "F16" and max(amax) > np.finfo(np.float16).max:
        raise UserError(f"{source.name} has values beyond the range of F16; give it BF16 in --tensor-type.")

    spans = _plan(importance, source) if importance and kind == "NVFP4" else []
    # Feedback may raise a value past the largest, so it gets a binade of room.
    scales = np.array([matrix_scale(value) * (2 if spans else 1) for value in amax], np.float32)

    def convert(matrix: int, piece: np.ndarray) -> np.ndarray:
        rows = _widen(source, piece)
        if importance and spans:
            return encode_rows(rows, scales[matrix], spans, importance.sizes[matrix])
        if kind == "NVFP4":
            return encode_blocks(rows, scales[matrix])
        if kind in HOST_TYPES:
            return quantize_rows(rows, kind, importance.sizes[matrix] ** 2 if importance else None)
        return quants.quantize(rows, GGMLQuantizationType[kind])

    height = _FEEDBACK_ROWS if spans else height
    work = [(matrix, piece) for matrix, rows in enumerate(matrices) for piece in _pieces(rows, height)]
    yield from threads.map(lambda item: convert(*item), work)
    if choice.own_scale:
        factors = choice.own_scale.read(np.float32)
        _require_finite(factors, origin, choice.own_scale)
        yield scales * factors
    elif kind == "NVFP4":
        yield scales


def _pieces(rows: np.ndarray, height: int) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // height))


def _widen(source: StoredTensor, piece: np.ndarray) -> np.ndarray:
    return quants.dequantize(piece, GGMLQuantizationType[source.type])


def _require_finite(values: np.typing.ArrayLike, origin: Path, tensor: StoredTensor) -> None:
    if not np.isfinite(values).all():
        raise UserError(
            f"{origin} has NaN or infinite values in {tensor.name}; "
            "fetch it again, or convert it to BF16 if it overflowed F16."
        )


def _plan(importance: Importance, source: StoredTensor) -> list[Span]:
    try:
        return plan_spans(importance.correlations(), importance.sizes.mean(axis=0))
    except np.linalg.LinAlgError:
        raise UserError(f"the importance matrix has impossible sums for {source.name}; make it again.") from None
