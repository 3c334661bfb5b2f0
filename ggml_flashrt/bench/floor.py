"""The bandwidth floor: the speed at which a step would only move its weights, KV cache and states, once."""

from math import prod

import numpy as np
from gguf import GGUFValueType

from ggml_flashrt.bench.sweeps import Point
from ggml_flashrt.host.kv_cache import F16_CACHE, KvCache
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import Cursor
from ggml_flashrt.models.outline import layer_count, setting
from ggml_flashrt.models.tensors import EMBEDDING, HEAD, Tensor

F32_BYTES = 4
UNSTATED_PERIODS = {"gpt-oss": 2}  # of full attention, where the host knows it and files do not


def floor_speed(model: Model, point: Point, bandwidth: float, cache: KvCache = F16_CACHE) -> float:
    """Tokens a second at `bandwidth` bytes a second."""
    sequence_bytes = _cache_bytes(model, point.depth, cache) + _state_bytes(model)
    return point.tokens * bandwidth / (_weight_bytes(model, point.tokens) + point.sequences * sequence_bytes)


def touched_share(model: Model, experts: int, tokens: int) -> float:
    """With uniform routing, the share of a layer's experts that at least one token chooses."""
    return 1 - (1 - setting(model, "expert_used_count") / experts) ** tokens


def _layers(model: Model) -> list[dict[str, Tensor]]:
    """The tensors of each layer that a step runs, by their names within it. A draft block is not one."""
    layers: dict[str, dict[str, Tensor]] = {}
    for tensor in model.tensors:
        if tensor.name.startswith("blk."):
            number, _, name = tensor.name.removeprefix("blk.").partition(".")
            layers.setdefault(number, {})[name] = tensor
    return [layers.get(str(number), {}) for number in range(min(layer_count(model), len(layers)))]


def _weight_bytes(model: Model, tokens: int) -> float:
    ends = {tensor.name: tensor.nbytes for tensor in model.tensors if tensor.name in (EMBEDDING, HEAD)}
    return ends.get(HEAD, ends.get(EMBEDDING, 0)) + sum(
        tensor.nbytes * (touched_share(model, tensor.shape[-1], tokens) if "_exps." in name else 1)
        for layer in _layers(model)
        for name, tensor in layer.items()
        if len(tensor.shape) > 1
    )


def _cache_bytes(model: Model, depth: int, cache: KvCache) -> float:
    window = setting(model, "attention.sliding_window") or depth
    full_layers = _full_attention_layers(model)
    total = 0.0
    for number, layer in enumerate(_layers(model)):
        if k := layer.get("attn_k.weight"):
            v = layer.get("attn_v.weight", k)  # without one, V is made from K
            total += cache.cell_bytes(k.shape[1], v.shape[1]) * (depth if number in full_layers else min(depth, window))
    return total


def _state_bytes(model: Model) -> int:
    """A recurrent layer reads and writes its state, and the last inputs of its convolution."""
    state = setting(model, "ssm.inner_size") * setting(model, "ssm.state_size")
    kernels = [layer["ssm_conv1d.weight"].shape for layer in _layers(model) if "ssm_conv1d.weight" in layer]
    return 2 * F32_BYTES * sum(state + (width - 1) * prod(channels) for width, *channels in kernels)


def _full_attention_layers(model: Model) -> set[int]:
    """The layers that the file exempts from its sliding window. Missing some leaves the floor a valid bound."""
    key = "attention.sliding_window_pattern"
    encoded = model.metadata.get(f"{model.architecture}.{key}", b"")
    cursor = Cursor(encoded)
    if not encoded or cursor.numbers("I") != (GGUFValueType.ARRAY,):
        period = setting(model, key) or UNSTATED_PERIODS.get(model.architecture)
        return set(range(period - 1, layer_count(model), period)) if period else set()
    _item_type, layers = cursor.numbers("IQ")
    windowed = np.frombuffer(encoded, np.uint8, offset=cursor.position).reshape(layers, -1).any(axis=1)
    return set(np.flatnonzero(~windowed).tolist())
