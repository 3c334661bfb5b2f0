"""Shapes and types of the models that `synth` writes. Vary one with `dataclasses.replace`."""

from dataclasses import dataclass, replace

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.layers import ATTENTION
from ggml_flashrt.models.layout import Rule, model_tensors


@dataclass(frozen=True)
class Preset:
    family: str  # the host's name for the architecture
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    vocab: int
    context: int
    rope_base: float
    rms_epsilon: float = 1e-6
    qk_norm: bool = False
    sinks: bool = False
    sliding_window: int = 0

    ffn_width: int = 0
    dense_layers: int = 0  # leading layers without experts, in a model that has experts
    experts: int = 0
    experts_used: int = 0
    expert_width: int = 0
    shared_width: int = 0

    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    attention_multiplier: float = 0.0  # 0 means 1 / sqrt(head_width)
    logit_divisor: float = 1.0

    embedding_type: str = "BF16"
    head_type: str = "NVFP4"  # or Q8_0, BF16, F16, F32
    router_type: str = "F32"
    tied_head: bool = False  # the embedding serves as the head; flint's loader does not allow it
    scales: bool = True  # a `.scale` beside each NVFP4 tensor
    biases: bool = False  # every projection bias that the family's loader accepts
    router_bias: bool = False  # `exp_probs_b`, which flint, Nemotron and GLM load
    tied_router_rows: int = 1  # runs of this many experts share a router row, so their scores tie
    expert_gain: float = 1.0  # on routed gate and up: activations grow by its square, which down's `.scale` undoes
    seed: int = 0

    mix: tuple[Rule, ...] = ()  # the first rule that fits a matrix gives its type, in place of NVFP4 and those above
    pattern: str = ATTENTION  # the kinds of layer, repeated; flint's follow from the number of layers
    draft_block: bool = False  # for `--spec-type draft-mtp`, which only Qwen3.5 loads

    state_heads: int = 0  # of a recurrent layer
    state_head_width: int = 0
    state_groups: int = 0  # its key heads

    @property
    def file_bytes(self) -> int:
        """The size of the tensors. The header adds about 22 bytes for each token of the vocabulary."""
        return sum(tensor.nbytes for tensor in model_tensors(self))

    @property
    def layer_kinds(self) -> str:
        """A letter for each layer. Where the pattern is cut short, the last layers take the kinds that it loses."""
        every_kind = dict.fromkeys(self.pattern)
        for kept in range(self.layers, -1, -1):
            start = (self.pattern * kept)[:kept]
            kinds = start + "".join(kind for kind in every_kind if kind not in start)
            if len(kinds) == self.layers:
                return kinds
        raise UserError(f"{self.family} has {len(every_kind)} kinds of layer; ask for at least as many layers.")


_FLINT = Preset(
    family="flint",
    layers=49,
    width=2048,
    heads=32,
    kv_heads=4,
    head_width=128,
    vocab=150_144,
    context=131_072,
    rope_base=1e4,
    qk_norm=True,
    sinks=True,
    sliding_window=513,
    ffn_width=6144,
    dense_layers=2,
    experts=256,
    experts_used=6,
    expert_width=512,
    shared_width=1024,
    router_type="BF16",
)
# Qwen3-30B-A3B
_QWEN3MOE = Preset(
    "qwen3moe", layers=48, width=2048, heads=32, kv_heads=4, head_width=128, vocab=151_936, context=40_960,
    rope_base=1e6, qk_norm=True, ffn_width=6144, experts=128, experts_used=8, expert_width=768,
)  # fmt: skip
# Llama 3.1 8B
_LLAMA = Preset(
    "llama", layers=32, width=4096, heads=32, kv_heads=8, head_width=128, vocab=128_256, context=131_072,
    rope_base=5e5, rms_epsilon=1e-5, ffn_width=14_336,
)  # fmt: skip
# granite-3.1-1b-a400m
_GRANITEMOE = Preset(
    "granitemoe", layers=24, width=1024, heads=16, kv_heads=8, head_width=64, vocab=49_155, context=131_072,
    rope_base=1.5e6, experts=32, experts_used=8, expert_width=512, embedding_type="Q8_0", tied_head=True,
    embedding_multiplier=12.0, residual_multiplier=0.22, attention_multiplier=0.015625, logit_divisor=6.0,
)  # fmt: skip


def _tiny(full: Preset) -> Preset:
    return replace(full, layers=3, width=512, heads=8, kv_heads=2, vocab=2048, context=8192)


# Windows take nearly all of these. `published.py` has those that copy real files.
PRESETS = {
    "flint": _FLINT,
    "qwen3moe": _QWEN3MOE,
    "llama": _LLAMA,
    "granitemoe": _GRANITEMOE,
    "flint-tiny": replace(_tiny(_FLINT), layers=5, ffn_width=768, experts=32, expert_width=128, shared_width=256),
    "qwen3moe-tiny": replace(_tiny(_QWEN3MOE), experts=32, expert_width=192),
    "llama-tiny": replace(_tiny(_LLAMA), ffn_width=1792),
    "granitemoe-tiny": replace(_tiny(_GRANITEMOE), vocab=2051, expert_width=128),
}
