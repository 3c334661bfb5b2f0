"""Which type `quantize` gives each tensor.

A two-level weight is thousands of times too large without its `.scale`. The host loads a `.scale` only for certain
tensor names, and applies it only where a graph multiplies through `build_lora_mm` or `build_lora_mm_id`.
"""

import re
from dataclasses import dataclass, replace

from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.metadata import integer
from ggml_flashrt.models.tensors import BLOCK_SIZES, EMBEDDING, FLOAT_TYPES, HEAD, Tensor

# Architectures whose graphs multiply every weight that way. A test holds this list against the pinned source.
SCALED_ARCHITECTURES = frozenset({
    "apertus", "arcee", "cohere2", "command-r", "exaone", "exaone4", "falcon", "flint", "gemma", "gemma2", "gemma3",
    "glm4", "glm4moe", "gpt-oss", "gpt2", "gptneox", "granite", "granitemoe", "hunyuan-moe", "internlm2", "llama",
    "llama4", "minimax-m2", "mistral3", "nemotron", "olmo", "olmo2", "olmoe", "phi2", "phi3", "phimoe", "qwen2",
    "qwen2moe", "qwen2vl", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl", "qwen3vlmoe",
    "seed_oss", "smollm3", "stablelm", "starcoder2",
})  # fmt: skip

_LAYER = re.compile(r"blk\.(\d+)\.")
_DENSE = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_shexp)?|ssm_out)\.weight")
# All architectures share the code that multiplies these.
_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|gate_up|down)_exps\.weight")


@dataclass(frozen=True)
class Choice:
    source: StoredTensor
    target: Tensor
    kept_because: str  # empty if the type changes


def choose_types(model: Model) -> list[Choice]:
    names = {tensor.name for tensor in model.tensors}
    choices = []
    for source in model.tensors:
        target = Tensor(source.name, "Q8_0" if source.name == EMBEDDING else "NVFP4", source.shape)
        reason = _obstacle(source, target) or (_scale_obstacle(model, names, source) if target.type == "NVFP4" else "")
        choices.append(Choice(source, replace(target, type=source.type) if reason else target, reason))
    return choices


def _obstacle(source: Tensor, target: Tensor) -> str:
    if len(source.shape) < 2 or not source.name.endswith(".weight") or source.type not in FLOAT_TYPES:
        return "not a weight matrix"
    if ".ffn_gate_inp" in source.name:
        return "a router, whose rounding would change the choice of experts"
    if not target.has_whole_blocks:
        return f"rows of {source.shape[0]} are not a multiple of {BLOCK_SIZES[target.type][0]}"
    return ""


def _scale_obstacle(model: Model, names: set[str], tensor: Tensor) -> str:
    dense = len(tensor.shape) == 2 and (tensor.name == HEAD or _DENSE.fullmatch(tensor.name))
    if not dense and not (len(tensor.shape) == 3 and _EXPERTS.fullmatch(tensor.name)):
        return "llama.cpp loads no .scale for it"
    if dense and model.architecture not in SCALED_ARCHITECTURES:
        return f"llama.cpp's {model.architecture} graph is not known to apply its .scale"
    if tensor.scale_tensor().name in names:
        return "it has a .scale already"
    if _in_prediction_layer(model, tensor):
        return "llama.cpp may skip this multi-token prediction layer, and then rejects a .scale in it"
    return ""


def _in_prediction_layer(model: Model, tensor: Tensor) -> bool:
    layer = _LAYER.match(tensor.name)
    extra = integer(model.metadata, f"{model.architecture}.nextn_predict_layers", 0)
    layers = integer(model.metadata, f"{model.architecture}.block_count", 0)
    return layer is not None and extra > 0 and int(layer[1]) >= layers - extra
