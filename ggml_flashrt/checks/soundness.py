"""Refusing a model on which any check would pass."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import Model, StoredTensor, check_model

PIECE_BYTES = 1 << 20
FETCH_AGAIN = "download or write it again"


def check_sound_model(path: Path) -> Model:
    """As `check_model`, and no file ends in zeros, as one does that got its full size before its download stopped."""
    model = check_model(path)
    for file in model.files:
        matrices = [tensor for tensor in model.tensors if tensor.file == file and len(tensor.shape) > 1]
        last = max(matrices, key=lambda tensor: tensor.offset, default=None)
        if last and _zeros_from(last):
            raise UserError(f"{file} has only zeros from {last.name} on, so a check would show nothing; {FETCH_AGAIN}.")
    return model


def require_varied(logits: Iterable[np.ndarray], model: Path) -> None:
    """`logits` has a row for each position, which may hold only its largest values."""
    if all(row.min() == row.max() for row in logits):
        raise UserError(f"{model} gives constant logits, which show nothing; {FETCH_AGAIN}.")


def _zeros_from(tensor: StoredTensor) -> bool:
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset)
        return not any(piece.strip(b"\0") for piece in iter(lambda: file.read(PIECE_BYTES), b""))
