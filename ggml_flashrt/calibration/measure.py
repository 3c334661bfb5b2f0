"""The largest magnitudes in a model's weights, and in their inputs during a real forward pass."""

import ctypes
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from math import isfinite

import numpy as np

from ggml_flashrt.calibration.forward import THREADS, Runner, Steps, Tokens, progress, step_count
from ggml_flashrt.calibration.scales import reduce_maxima, scale_of
from ggml_flashrt.calibration.spec import format_spread
from ggml_flashrt.calibration.store import middle_bytes
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.tensors import BLOCK_SIZES, TYPE_IDS

_PIECE_VALUES = 1 << 22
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
    step = _PIECE_VALUES // block_values
    pieces = np.split(blocks, range(step, len(blocks), step))
    largest = max(amax(TYPE_IDS[tensor.type], piece.ctypes.data, len(piece) * block_values) for piece in pieces)
    if largest < 0:
        raise UserError(f"ggml cannot widen {tensor.name}, of type {tensor.type}; use another quantization.")
    if not isfinite(largest):
        raise UserError(f"{tensor.file} has NaN or infinite values in {tensor.name}; download or convert it again.")
    return largest


def fingerprint(probe: Probe, tensor: StoredTensor) -> str:
    return f"{probe.fnv1a(np.frombuffer(middle_bytes(tensor), np.uint8)):016x}"


def find_scales(
    probe: Probe, products: Mapping[str, Product], percentile: float | None, verbose: bool = False
) -> tuple[dict[str, float], dict[str, float], dict[str, str]]:
    """By name, the scales of the inputs, those of the weights, and the weights' fingerprints."""
    percentile = 100 if percentile is None else percentile
    if verbose:
        notice(format_spread({name: product.maxima for name, product in products.items()}, percentile))
    inputs = {name: scale_of(reduce_maxima(product.maxima, percentile)) for name, product in products.items()}
    tensors = [product.weight for product in products.values()]
    with ThreadPoolExecutor(THREADS) as pool:
        weights = dict(zip(products, map(scale_of, pool.map(partial(weight_amax, probe), tensors)), strict=True))
    return inputs, weights, {tensor.name: fingerprint(probe, tensor) for tensor in tensors}


def watch_products(runner: Runner, model: Model, samples: Sequence[Tokens], noun: str = "sample") -> dict[str, Product]:
    """By the name of each weight that is multiplied, in the graph's order."""
    weights = {tensor.name: tensor for tensor in model.tensors}
    products: dict[str, Product] = {}
    log = _Log((_Entry * _MAX_PRODUCTS)(), _MAX_PRODUCTS)
    with runner.steps(samples, **runner.callback("frt_watch_amax", log)) as steps:
        for number, tokens in enumerate(progress(samples, "Calibrating"), 1):
            maxima: dict[str, float] = {}
            for entry in _entries(log, islice(steps, step_count([tokens]))):
                name = entry.weight.decode(errors="replace")
                if not isfinite(entry.amax):
                    raise UserError(
                        f"{noun} {number} gives NaN or infinite values at the input of {name}; "
                        "check the weights before it, or use a BF16 model if this one overflows F16."
                    )
                if name in weights:
                    products.setdefault(name, Product(weights[name], entry.dense)).work += entry.work
                    maxima[name] = max(maxima.get(name, 0.0), entry.amax)
            for name, amax in maxima.items():
                products[name].maxima.append(amax)
    return products


def _entries(log: _Log, steps: Steps) -> Iterator[_Entry]:
    """Each is valid until the next step."""
    for _logits in steps:
        if log.count > log.capacity:
            raise UserError(f"the model has over {_MAX_PRODUCTS:,} products a step; calibrate a smaller one.")
        yield from log.entries[: log.count]
        log.count = 0
