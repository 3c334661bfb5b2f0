"""Which type `quantize` gives each tensor.

A two-level weight is thousands of times too large without its `.scale`. The host loads a `.scale` only for certain
tensor names, and applies it only where a graph multiplies through `build_lora_mm` or `build_lora_mm_id`.
"""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.host_quantizer import HOST_TYPES
from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.metadata import integer
from ggml_flashrt.models.tensors import BLOCK_SIZES, EMBEDDING, FLOAT_TYPES, HEAD, Tensor

# Architectures whose graphs multiply every weight that way. A test holds this list against the pinned source.
SCALED_ARCHITECTURES = frozenset({
    "apertus", "arcee", "cohere2", "command-r", "exaone", "exaone4", "falcon", "flint", "gemma", "gemma2", "gemma3",
    "gemma4", "glm4", "glm4moe", "gpt-oss", "gpt2", "gptneox", "granite", "granitemoe", "hunyuan-moe", "internlm2",
    "llama", "llama4", "minimax-m2", "mistral3", "nemotron", "nemotron_h", "nemotron_h_moe", "olmo", "olmo2", "olmoe",
    "phi2", "phi3", "phimoe", "qwen2", "qwen2moe", "qwen2vl", "qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next",
    "qwen3vl", "qwen3vlmoe", "seed_oss", "smollm3", "stablelm", "starcoder2",
})  # fmt: skip

SOURCE_TYPES = (*FLOAT_TYPES, "Q8_0")
TARGET_TYPES = ("NVFP4", *SOURCE_TYPES, *HOST_TYPES)

_DENSE = re.compile(r"blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down)(_shexp)?|ssm_(in|out))\.weight")
_QKV = re.compile(r"blk\.\d+\.attn_(q|k|v|qkv)\.weight")
# All architectures share the code that multiplies these.
_EXPERTS = re.compile(r"blk\.\d+\.ffn_(gate|up|gate_up|down)_exps\.weight")
# The large projections of a recurrent layer. A gated delta net's have the names of attention's.
_RECURRENT = re.compile(r"blk\.\d+\.(ssm_(in|out)|attn_(qkv|gate|qkv_gate))\.weight")
_DRAFT_ONLY = re.compile(r"blk\.\d+\.nextn\.(eh_proj|embed_tokens|shared_head_head)\.weight")
# Tensors of two dimensions that llama.cpp reads in other operations than products, or that set a state's decay.
_STATE = re.compile(r"\.ssm_(conv|alpha|beta|ba\b|dt|x\b)|norm|pos(ition)?_embd|token_types|shortconv\.conv|time_mix_")


@dataclass(frozen=True)
class Override:
    """A type for the tensors in whose name `pattern` is found."""

    pattern: re.Pattern[str]
    type: str


@dataclass(frozen=True)
class Choice:
    source: StoredTensor
    target: Tensor
    kept_because: str  # empty if the type changes
    changed_because: str = ""  # empty for NVFP4 by default
    own_scale: StoredTensor | None = None  # the source's `.scale`, which goes into the new one


def parse_override(text: str) -> Override:
    pattern, _, kind = text.rpartition("=")
    if not pattern or kind.upper() not in TARGET_TYPES:
        raise UserError(f"{text!r} is not PATTERN=TYPE; write as in attn_v=q8_0, with {', '.join(TARGET_TYPES)}.")
    try:
        return Override(re.compile(pattern, re.IGNORECASE), kind.upper())
    except re.error as error:
        raise UserError(f"{pattern!r} is not a regular expression ({error}); write as in attn_(k|v)=q8_0.") from error


def choose_types(model: Model, overrides: Sequence[Override] = (), mixed: bool = False) -> list[Choice]:
    """A choice for each tensor, but for a `.scale` that goes into a new one. The first override that matches counts."""
    rules = _Rules(model)
    choices = [rules.default(source) for source in model.tensors]
    if mixed:
        sensitive = _most_sensitive([choice.target for choice in choices if choice.target.type == "NVFP4"])
        choices = [rules.choice(c.source, "Q8_0", "by --mixed") if c.target.name in sensitive else c for c in choices]
    open_places = set(range(len(choices)))
    for override in overrides:
        places = sorted(place for place in open_places if override.pattern.search(choices[place].source.name))
        open_places -= set(places)
        obstacles = {place: rules.obstacle(choices[place].source, override.type) for place in places}
        if all(obstacles.values()):
            raise _useless(override, [(choices[place].source, reason) for place, reason in obstacles.items()])
        for place, reason in obstacles.items():
            choice = choices[place]
            if not reason:
                choices[place] = rules.choice(choice.source, override.type, "as asked")
            elif not choice.kept_because:
                choices[place] = replace(choice, changed_because=f"not {override.type} as asked: {reason}")
    absorbed = {choice.own_scale for choice in choices}
    return [choice for choice in choices if choice.source not in absorbed]


def _most_sensitive(weights: Sequence[Tensor]) -> set[str]:
    """Those whose errors cost the most for their size. docs/models.md has the measurement."""
    layers = [weight.layer for weight in weights if weight.layer is not None]
    ends = {min(layers, default=None), max(layers, default=None), None}  # the head is in no layer
    routed = {weight.layer for weight in weights if _EXPERTS.fullmatch(weight.name)}
    return {
        weight.name
        for weight in weights
        if not _EXPERTS.fullmatch(weight.name) and (weight.layer in ends | routed or _QKV.fullmatch(weight.name))
    }


def _useless(override: Override, refused: list[tuple[StoredTensor, str]]) -> UserError:
    option = f"--tensor-type {override.pattern.pattern}={override.type}"
    if not refused:
        return UserError(
            f"{option} matches no tensor, or none that earlier patterns left; see names such as {EMBEDDING}."
        )
    tensor, reason = max(refused, key=lambda item: item[0].nbytes)
    return UserError(
        f"{option} fits no tensor that it matches ({tensor.name}: {reason}); give another type or pattern."
    )


def first_draft_layer(model: Model) -> int:
    """The first multi-token prediction layer, or a number beyond all layers."""
    drafts = integer(model.metadata, f"{model.architecture}.nextn_predict_layers", 0)
    return integer(model.metadata, f"{model.architecture}.block_count", 0) - drafts if drafts else sys.maxsize


class _Rules:
    def __init__(self, model: Model) -> None:
        self._architecture = model.architecture
        self._tensors = {tensor.name: tensor for tensor in model.tensors}
        self._first_draft = first_draft_layer(model)
        self._recurrent_layers = {tensor.layer for tensor in model.tensors if ".ssm_" in tensor.name}

    def default(self, source: StoredTensor) -> Choice:
        name = source.name
        if name == EMBEDDING:
            return self.choice(source, "Q8_0", "the embedding")
        if self._is_draft(source) and any(kind.fullmatch(name) for kind in (_DENSE, _EXPERTS, _DRAFT_ONLY)):
            return self.choice(source, "Q8_0", "a multi-token prediction layer")
        if source.layer in self._recurrent_layers and _RECURRENT.fullmatch(name):
            return self.choice(source, "Q8_0", "a recurrent layer, whose state carries errors on")
        return self.choice(source, "NVFP4", "")

    def choice(self, source: StoredTensor, kind: str, why: str) -> Choice:
        reason = self.obstacle(source, kind) or (f"{kind} already" if kind == source.type else "")
        target = Tensor(source.name, source.type if reason else kind, source.shape)
        own_scale = self._tensors.get(source.scale_tensor().name) if target.type == "NVFP4" else None
        return Choice(source, target, reason, "" if reason else why, own_scale)

    def obstacle(self, source: Tensor, kind: str) -> str:
        """Why `source` cannot become `kind`, or nothing."""
        if len(source.shape) < 2 or not source.name.endswith(".weight") or source.type not in SOURCE_TYPES:
            return "not a weight matrix"
        if ".ffn_gate_inp" in source.name:
            return "a router, whose rounding would change the choice of experts"
        if _STATE.search(source.name):
            return "a small table, or it steers a recurrent state"
        if source.shape[0] % BLOCK_SIZES[kind][0]:
            return f"rows of {source.shape[0]} are not a multiple of {BLOCK_SIZES[kind][0]}"
        return self._scale_obstacle(source) if kind == "NVFP4" else ""

    def _scale_obstacle(self, tensor: Tensor) -> str:
        dense = len(tensor.shape) == 2 and (tensor.name == HEAD or _DENSE.fullmatch(tensor.name))
        if not dense and not (len(tensor.shape) == 3 and _EXPERTS.fullmatch(tensor.name)):
            return "llama.cpp loads no .scale for it"
        if dense and self._architecture not in SCALED_ARCHITECTURES:
            return f"llama.cpp's {self._architecture} graph is not known to apply its .scale"
        new = tensor.scale_tensor()
        old = self._tensors.get(new.name, new)
        if (old.type, old.shape) != (new.type, new.shape):
            return "it has a .scale of another form"
        if self._is_draft(tensor):
            return "llama.cpp may skip this multi-token prediction layer, and then rejects a .scale in it"
        return ""

    def _is_draft(self, tensor: Tensor) -> bool:
        return (tensor.layer or 0) >= self._first_draft
