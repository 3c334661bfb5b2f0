"""The bandwidth floor: the speed at which a step would only read its weights and its KV cache, once."""

import numpy as np
from gguf import GGUFValueType

from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import Cursor, integer
from ggml_flashrt.models.tensors import EMBEDDING, HEAD

F16_BYTES = 2


def floor_speed(model: Model, point: Point, bandwidth: float) -> float:
    """Tokens a second at `bandwidth` bytes a second."""
    step_bytes = _weight_bytes(model, point.tokens) + point.sequences * _cache_bytes(model, point.depth)
    return point.tokens * bandwidth / step_bytes


def touched_share(model: Model, experts: int, tokens: int) -> float:
    """With uniform routing, the share of a layer's experts that at least one token chooses."""
    used = integer(model.metadata, f"{model.architecture}.expert_used_count", 0)
    return 1 - (1 - used / experts) ** tokens


def _weight_bytes(model: Model, tokens: int) -> float:
    has_head = any(tensor.name == HEAD for tensor in model.tensors)
    total = 0.0
    for tensor in model.tensors:
        if tensor.name.endswith("_exps.weight"):
            total += tensor.nbytes * touched_share(model, tensor.matrices, tokens)
        elif not (tensor.name == EMBEDDING and has_head):
            total += tensor.nbytes
    return total


def _cache_bytes(model: Model, depth: int) -> int:
    window = integer(model.metadata, f"{model.architecture}.attention.sliding_window", 0) or depth
    full_layers = _full_attention_layers(model)
    return sum(
        F16_BYTES * tensor.shape[1] * (depth if int(tensor.name.split(".")[1]) in full_layers else min(depth, window))
        for tensor in model.tensors
        if tensor.name.startswith("blk.") and tensor.name.endswith((".attn_k.weight", ".attn_v.weight"))
    )


def _full_attention_layers(model: Model) -> set[int]:
    """The layers that the file exempts from its sliding window. Missing some leaves the floor a valid bound."""
    encoded = model.metadata.get(f"{model.architecture}.attention.sliding_window_pattern")
    if encoded is None:
        return set()
    cursor = Cursor(encoded)
    if cursor.numbers("I") != (GGUFValueType.ARRAY,):
        return set()
    _item_type, layers = cursor.numbers("IQ")
    windowed = np.frombuffer(encoded, np.uint8, offset=cursor.position).reshape(layers, -1).any(axis=1)
    return set(np.flatnonzero(~windowed).tolist())
