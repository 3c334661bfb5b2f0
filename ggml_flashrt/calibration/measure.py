"""The largest magnitudes in a model's weights, and in their inputs during a real forward pass."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Sequence
from math import isfinite

import numpy as np
from tqdm import tqdm

from ggml_flashrt.calibration.samples import Sample
from ggml_flashrt.checks.identity.worker import THREADS, batches
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import binding
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.tensors import BLOCK_SIZES, TYPE_IDS

STEP = 128  # tokens a batch; each gets logits, or the host would skip its last layer and the head
_PIECE_BLOCKS = 1 << 14
_SCHEDULER_COPY = re.compile(r"^[^#]*#|#\d+$")  # a weight's copy on another backend is named CUDA0#NAME#0
_MAX_PRODUCTS = 1 << 14  # in one step


class _Entry(ctypes.Structure):
    _fields_ = (("weight", ctypes.c_char * 256), ("amax", ctypes.c_float))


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


def input_maxima(builds: Builds, model: Model, samples: Sequence[Sample], length: int) -> dict[str, list[float]]:
    """For each weight that is multiplied, the amax of its input in each sample's first `length` tokens."""
    llama = binding.load_binding(builds, builds.flashrt)
    probe = Probe(builds.probe)
    weights = {tensor.name for tensor in model.tensors}
    maxima = defaultdict(list)
    with binding.captured_log(llama), binding.load_model(llama, model.files[0]) as loaded:
        tokenized = [_tokens(loaded, sample, number, length) for number, sample in enumerate(samples, 1)]
        for number, tokens in enumerate(tqdm(tokenized, "Calibrating", unit="sample", delay=2, leave=False), 1):
            for name, amax in _forward(loaded, probe, tokens).items():
                if not isfinite(amax):
                    raise UserError(
                        f"sample {number} gives NaN or infinite values at the input of {name}; "
                        "check the weights before it, or use a BF16 model if this one overflows F16."
                    )
                if name in weights:
                    maxima[name].append(amax)
    return dict(maxima)


def _tokens(model: binding.Model, sample: Sample, number: int, length: int) -> Sequence[int]:
    tokens = (model.tokenize(sample) if isinstance(sample, str) else sample)[:length]
    if not tokens or min(tokens) < 0 or max(tokens) >= model.n_vocab:
        raise UserError(f"sample {number} does not fit the vocabulary; give token ids from 0 to {model.n_vocab - 1}.")
    return tokens


def _forward(model: binding.Model, probe: Probe, tokens: Sequence[int]) -> dict[str, float]:
    """The amax of each product's input over all steps, in the graph's order."""
    maxima: dict[str, float] = {}
    log = _Log((_Entry * _MAX_PRODUCTS)(), _MAX_PRODUCTS)
    with model.context(
        cb_eval=ctypes.cast(probe.library.frt_watch_amax, model.llama.ggml_backend_sched_eval_callback),
        cb_eval_user_data=ctypes.addressof(log),
        n_ctx=max(len(tokens), STEP),
        n_batch=STEP,
        n_ubatch=STEP,
        n_threads=THREADS,
        n_threads_batch=THREADS,
    ) as context:
        for batch in batches(tokens, STEP):
            log.count = 0
            context.decode(batch)
            if log.count > log.capacity:
                raise UserError(f"the model has over {_MAX_PRODUCTS:,} products a step; calibrate a smaller one.")
            for entry in log.entries[: log.count]:
                name = _SCHEDULER_COPY.sub("", entry.weight.decode(errors="replace"))
                maxima[name] = max(maxima.get(name, 0.0), entry.amax)
    return maxima
