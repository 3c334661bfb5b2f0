"""Read an importance matrix, in either of llama-imatrix's formats, and hold it against a model.

For a weight NAME, the GGUF form has `NAME.counts` of tokens, `NAME.in_sum2` of squared inputs and perhaps `NAME.in_sum`
of inputs, each with a row for each expert. Ours adds `NAME.in_cross`, which llama.cpp ignores: the sums of products of
inputs, as square blocks of the diagonal, one below the other.
"""

import mmap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.importance import Importance, weigh
from ggml_flashrt.models.inspect import Model, StoredTensor, read_file
from ggml_flashrt.models.metadata import Cursor, integer
from ggml_flashrt.models.nvfp4 import GROUP
from ggml_flashrt.models.selection import first_draft_layer
from ggml_flashrt.models.tensors import Tensor

CHUNK_TOKENS = 512  # llama-imatrix's default
CROSS_VERSION_KEY = "flashrt.in_cross.version"
CROSS_VERSION = 1
_MAKE_ONE = "make one for this model with -f TEXT or llama-imatrix"

Entry = dict[str, StoredTensor]  # by suffix


@dataclass(frozen=True)
class Imatrix:
    path: Path
    entries: dict[str, Entry]  # by weight

    def importance(self, weight: Tensor) -> Importance | None:
        """None for a weight that no token reached."""
        if weight.name not in self.entries or not self._counts(weight).any():
            return None
        entry = self.entries[weight.name]
        unit = CHUNK_TOKENS if entry["counts"].type == "I32" else 1  # the old format counts chunks
        return weigh(
            unit * self._counts(weight),
            unit * _values(entry["in_sum2"]).reshape(weight.matrices, -1),
            _values(entry["in_sum"]).reshape(weight.matrices, -1) if "in_sum" in entry else None,
            _values(entry["in_cross"]).reshape(weight.shape[0], -1) if "in_cross" in entry else None,
        )

    def fallbacks(self, weights: Sequence[Tensor]) -> Iterator[str]:
        """What will be done for those of `weights` that it does not wholly cover."""
        counts = {weight.name: self._counts(weight) for weight in weights if weight.name in self.entries}
        seen = {name: values for name, values in counts.items() if values.any()}
        if weights and not seen:
            raise UserError(f"{self.path} has no data for any weight to quantize; {_MAKE_ONE}.")
        if unseen := [weight.name for weight in weights if weight.name not in seen]:
            yield (
                f"The importance matrix has no data for {len(unseen)} of {len(weights)} weights, "
                f"such as {unseen[0]}. They are rounded without it."
            )
        if unused := {name: int((values == 0).sum()) for name, values in seen.items() if not values.all()}:
            yield (
                f"No token of the importance matrix reached {sum(unused.values())} expert matrices, such as some of "
                f"{next(iter(unused))}. They get the average of their layer's other experts; more text would help."
            )

    def _counts(self, weight: Tensor) -> np.ndarray:
        """The tokens that each expert saw. The old format has one count for all, and zeros for an unused expert."""
        entry = self.entries[weight.name]
        return _values(entry["counts"]) * _values(entry["in_sum2"]).reshape(weight.matrices, -1).any(axis=1)


def _values(part: StoredTensor) -> np.ndarray:
    return part.read(np.int32).astype(np.float32) if part.type == "I32" else part.read(np.float32)


def read_imatrix(path: Path) -> Imatrix:
    """Raise UserError unless the file is a whole importance matrix with sound values."""
    if not path.is_file():
        raise UserError(f"{path} is not a file; give an importance matrix, or make one with -f TEXT.")
    try:
        with path.open("rb") as file:
            entries = _gguf_entries(path) if file.read(4) == b"GGUF" else _old_entries(path, file.fileno())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give a readable importance matrix.") from error
    except (EOFError, ValueError):
        entries = {}
    if not entries or not all({"in_sum2", "counts"} <= entry.keys() for entry in entries.values()):
        raise UserError(f"{path} is not a whole importance matrix; download it again, or {_MAKE_ONE}.")
    for name, entry in entries.items():
        for suffix, part in entry.items():
            values = _values(part)
            if not np.isfinite(values).all() or (suffix in ("in_sum2", "counts") and (values < 0).any()):
                raise UserError(f"{path} has NaN, infinite or negative values for {name}; {_MAKE_ONE}.")
    return Imatrix(path, entries)


def _gguf_entries(path: Path) -> dict[str, Entry]:
    metadata, tensors = read_file(path)
    if integer(metadata, CROSS_VERSION_KEY, CROSS_VERSION) != CROSS_VERSION:
        raise UserError(f"{path} is from a newer ggml-flashrt; upgrade, or {_MAKE_ONE}.")
    entries: defaultdict[str, Entry] = defaultdict(dict)
    for tensor in tensors:
        name, _, suffix = tensor.name.rpartition(".")
        if suffix in ("counts", "in_sum", "in_sum2", "in_cross") and tensor.type == "F32":
            entries[name][suffix] = tensor
    return dict(entries)


def _old_entries(path: Path, descriptor: int) -> dict[str, Entry]:
    entries = {}
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        cursor = Cursor(data)
        for _ in range(*cursor.numbers("I")):
            (length,) = cursor.numbers("I")
            if not 0 < length < 256:
                raise ValueError("not a tensor's name")
            name = data[cursor.skip(length) : cursor.position].decode()
            counts = StoredTensor(name, "I32", (1,), path, cursor.skip(4))
            (size,) = cursor.numbers("I")
            entries[name] = {
                "counts": counts,
                "in_sum2": StoredTensor(name, "F32", (size,), path, cursor.skip(4 * size)),
            }
    return entries


def require_made_for(imatrix: Imatrix, model: Model, origin: Path) -> None:
    """Compare shapes and layers. The format records nothing else of its model."""

    def another(sign: str) -> UserError:
        return UserError(f"{imatrix.path} was made for another model than {origin} ({sign}); {_MAKE_ONE}.")

    for weight in model.tensors:
        if weight.name in imatrix.entries and not _fits(imatrix.entries[weight.name], weight):
            raise another(f"its entry for {weight.name} has another shape")
    drafts = first_draft_layer(model)
    ours, theirs = (
        {layer for layer in (tensor.layer for tensor in tensors) if layer is not None and layer < drafts}
        for tensors in (
            [tensor for tensor in model.tensors if len(tensor.shape) > 1],
            [entry["counts"] for entry in imatrix.entries.values()],
        )
    )
    if ours != theirs:
        raise another(f"it has {len(theirs)} layers, not {len(ours)}")


def _fits(entry: Entry, weight: Tensor) -> bool:
    width = weight.shape[0]
    cross = entry.get("in_cross")
    return (
        prod(entry["counts"].shape) in (1, weight.matrices)
        and all(prod(entry[key].shape) == width * weight.matrices for key in entry.keys() & {"in_sum", "in_sum2"})
        and (cross is None or (cross.shape[1:] == (width,) and cross.shape[0] > 0 and cross.shape[0] % GROUP == 0))
    )
