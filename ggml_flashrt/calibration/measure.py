"""The largest magnitudes in a model's weights, and in their inputs during a real forward pass."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import isfinite

import numpy as np

from ggml_flashrt.calibration.forward import Runner, Tokens, progress
from ggml_flashrt.calibration.store import middle_bytes
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.tensors import BLOCK_SIZES, TYPE_IDS

_PIECE_BLOCKS = 1 << 14
_MAX_PRODUCTS = 1 << 14  # in one step


@dataclass
class Product:
    """What the samples showed of the products with one weight."""

    weight: StoredTensor
    dense: bool
    work: int = 0  # multiplications
    maxima: list[float] = field(default_factory=list)  # its input's amax in each sample


class _Entry(ctypes.Structure):
    _fields_ = (
        ("weight", ctypes.c_char * 256),
        ("amax", ctypes.c_float),
        ("dense", ctypes.c_bool),
        ("work", ctypes.c_uint64),
    )


class _Log(ctypes.Structure):
    _fields_ = (("entries", ctypes.POINTER(_Entry)), ("capacity", ctypes.c_uint64), ("count", ctypes.c_uint64))


def weight_amax(probe: Probe, tensor: StoredTensor) -> float:
    """Of the values as stored, without the `.scale` that the host applies after the product."""
    amax = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_int, ctypes.c_void_p, ctypes.c_int64)(("frt_amax", probe.library))
    block_values, block_bytes = BLOCK_SIZES[tensor.type]
    blocks = np.memmap(tensor.file, np.uint8, "r", tensor.offset, tensor.nbytes).reshape(-1, block_bytes)
    pieces = np.split(blocks, range(_PIECE_BLOCKS, len(blocks), _PIECE_BLOCKS))
    largest = max(amax(TYPE_IDS[tensor.type], piece.ctypes.data, len(piece) * block_values) for piece in pieces)
    if largest < 0:
        raise UserError(f"ggml cannot widen {tensor.name}, of type {tensor.type}; use another quantization.")
    if not isfinite(largest):
        raise UserError(f"{tensor.file} has NaN or infinite values in {tensor.name}; download or convert it again.")
    return largest


def fingerprint(probe: Probe, tensor: StoredTensor) -> str:
    return f"{probe.fnv1a(np.frombuffer(middle_bytes(tensor), np.uint8)):016x}"


def watch_products(runner: Runner, model: Model, samples: Sequence[Tokens]) -> dict[str, Product]:
    """By the name of each weight that is multiplied, in the graph's order."""
    weights = {tensor.name: tensor for tensor in model.tensors}
    products: dict[str, Product] = {}
    for number, tokens in enumerate(progress(samples, "Calibrating"), 1):
        maxima: dict[str, float] = {}
        for entry in _entries(runner, tokens):
            name = entry.weight.decode(errors="replace")
            if not isfinite(entry.amax):
                raise UserError(
                    f"sample {number} gives NaN or infinite values at the input of {name}; "
                    "check the weights before it, or use a BF16 model if this one overflows F16."
                )
            if name in weights:
                products.setdefault(name, Product(weights[name], entry.dense)).work += entry.work
                maxima[name] = max(maxima.get(name, 0.0), entry.amax)
        for name, amax in maxima.items():
            products[name].maxima.append(amax)
    return products


def _entries(runner: Runner, tokens: Tokens) -> list[_Entry]:
    log = _Log((_Entry * _MAX_PRODUCTS)(), _MAX_PRODUCTS)
    entries: list[_Entry] = []
    with runner.steps(tokens, **runner.callback("frt_watch_amax", log)) as steps:
        for _logits in steps:
            if log.count > log.capacity:
                raise UserError(f"the model has over {_MAX_PRODUCTS:,} products a step; calibrate a smaller one.")
            entries += map(_Entry.from_buffer_copy, log.entries[: log.count])
            log.count = 0
    return entries
