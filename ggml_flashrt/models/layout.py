"""The tensors of a preset, with the size of the random values that each one gets.

Embeddings have unit variance and each residual branch has a small gain. A token's own embedding then stays a large
part of the residual stream in every layer, which keeps logits finite and routing different from token to token.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from math import sqrt
from typing import TYPE_CHECKING, Literal

from ggml_flashrt.models.tensors import EMBEDDING, HEAD, Tensor

if TYPE_CHECKING:
    from ggml_flashrt.models.presets import Preset

_BRANCH_GAIN = 0.25
_LOGIT_STD = 2.0
_OUTPUT_BIAS_FAMILIES = ("llama", "granitemoe")  # the others load only Q, K and V biases


@dataclass(frozen=True)
class Weight(Tensor):
    role: Literal["matrix", "router", "norm", "signed_norm", "bias"]
    rms: float


def model_weights(preset: "Preset") -> Iterator[Weight]:
    """Every tensor but the `.scale` ones."""
    table = (preset.width, preset.vocab)
    embedding_rms = 1 / preset.embedding_multiplier
    head_rms = _LOGIT_STD * preset.logit_divisor / sqrt(preset.width)
    yield Weight(EMBEDDING, preset.embedding_type, table, "matrix", embedding_rms)
    for layer in range(preset.layers):
        yield from _attention(preset, f"blk.{layer}.attn")
        yield from _feed_forward(preset, layer)
    if preset.tied_head:
        # Without random signs, a tied head would always predict the token that it was given.
        yield Weight("output_norm.weight", "F32", (preset.width,), "signed_norm", head_rms / embedding_rms)
    else:
        yield _norm("output", preset.width)
        yield Weight(HEAD, preset.head_type, table, "matrix", head_rms)


def model_tensors(preset: "Preset") -> Iterator[Tensor]:
    """Every tensor, in file order."""
    for weight in model_weights(preset):
        yield weight
        if preset.scales and weight.type == "NVFP4":
            yield weight.scale_tensor()


def _norm(stem: str, width: int) -> Weight:
    return Weight(f"{stem}_norm.weight", "F32", (width,), "norm", 1.0)


def _projection(stem: str, shape: tuple[int, ...], gain: float, bias: bool = False) -> Iterator[Weight]:
    yield Weight(f"{stem}.weight", "NVFP4", shape, "matrix", gain / sqrt(shape[0]))
    if bias:
        yield Weight(f"{stem}.bias", "F32", shape[1:], "bias", 0.1 * gain)


def _attention(preset: "Preset", stem: str) -> Iterator[Weight]:
    q_width, kv_width = preset.heads * preset.head_width, preset.kv_heads * preset.head_width
    q_gain = 1 / (preset.attention_multiplier * sqrt(preset.head_width)) if preset.attention_multiplier else 1.0
    output_gain = _BRANCH_GAIN / preset.residual_multiplier
    output_bias = preset.biases and preset.family in _OUTPUT_BIAS_FAMILIES
    yield _norm(stem, preset.width)
    yield from _projection(f"{stem}_q", (preset.width, q_width), q_gain, preset.biases)
    yield from _projection(f"{stem}_k", (preset.width, kv_width), 1.0, preset.biases)
    yield from _projection(f"{stem}_v", (preset.width, kv_width), 1.0, preset.biases)
    yield from _projection(f"{stem}_output", (q_width, preset.width), output_gain, output_bias)
    if preset.qk_norm:
        yield _norm(f"{stem}_q", preset.head_width)
        yield _norm(f"{stem}_k", preset.head_width)
    if preset.sinks:
        yield Weight(f"{stem}_sinks.weight", "F32", (preset.heads,), "bias", 1.0)


def _feed_forward(preset: "Preset", layer: int) -> Iterator[Weight]:
    stem = f"blk.{layer}.ffn"
    down_gain = _BRANCH_GAIN / preset.residual_multiplier

    def glu(suffix: str, hidden: int, *experts: int, gain: float = 1.0, bias: bool = False) -> Iterator[Weight]:
        for name in ("gate", "up"):
            yield from _projection(f"{stem}_{name}{suffix}", (preset.width, hidden, *experts), gain, bias)
        undo = gain**-2 if preset.scales else 1.0  # block scales alone cannot be that small
        yield from _projection(f"{stem}_down{suffix}", (hidden, preset.width, *experts), down_gain * undo, bias)

    yield _norm(stem, preset.width)
    if not preset.experts or layer < preset.dense_layers:
        yield from glu("", preset.ffn_width, bias=preset.biases and preset.family in _OUTPUT_BIAS_FAMILIES)
        return
    router_shape = (preset.width, preset.experts)
    yield Weight(f"{stem}_gate_inp.weight", preset.router_type, router_shape, "router", 1 / sqrt(preset.width))
    if preset.router_bias:
        yield Weight(f"blk.{layer}.exp_probs_b.bias", "F32", (preset.experts,), "bias", 0.03)
    yield from glu("_exps", preset.expert_width, preset.experts, gain=preset.expert_gain)
    if preset.shared_width:
        yield from glu("_shexp", preset.shared_width)
