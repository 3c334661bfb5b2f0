"""The tensors of one layer of each family, with the size of the random values that each one gets.

Embeddings have unit variance and each residual branch has a small gain. A token's own embedding then stays a large
part of the residual stream in every layer, which keeps logits finite and routing different from token to token.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import sqrt
from typing import TYPE_CHECKING, Literal

from ggml_flashrt.models.tensors import Tensor

if TYPE_CHECKING:
    from ggml_flashrt.models.presets import Preset

ATTENTION, SLIDING, RECURRENT, EXPERTS = "ASRE"  # the kinds of layer; the last has nothing but experts
STATE_WIDTH = 128
CONVOLUTION_WIDTH = 4
_BRANCH_GAIN = 0.25
_OUTPUT_BIAS_FAMILIES = ("llama", "granitemoe", "gpt-oss")  # the others load only Q, K and V biases


@dataclass(frozen=True)
class Weight(Tensor):
    role: Literal["matrix", "router", "norm", "signed_norm", "bias", "rope_factors"]
    rms: float  # the values of a norm lie near it, and those of a bias spread so far around `mean`
    mean: float = 0.0
    scales: tuple[str, ...] = ()  # the suffixes of the tensors that follow it, with one factor for each matrix


Weights = Iterator[Weight]


def layer_weights(preset: "Preset", layer: int, kind: str) -> Weights:
    """Names lack their `blk.N.`, and every matrix is NVFP4. The layer after the last is the draft block."""
    yield norm("attn_norm", preset.width)
    match preset.family:
        case "qwen35" | "qwen35moe":
            yield from _qwen35(preset, kind, is_draft=layer == preset.layers)
        case "gemma4":
            yield from _gemma4(preset, kind)
        case "nemotron_h_moe":
            yield from _nemotron(preset, kind)
        case "gpt-oss":
            yield from _attention(preset)
            yield norm("post_attention_norm", preset.width)
            yield from _experts(preset, bias=True)
        case _:
            yield from _attention(preset)
            yield norm("post_attention_norm" if preset.family == "glm4moe" else "ffn_norm", preset.width)
            yield from _experts(preset) if preset.experts and layer >= preset.dense_layers else _dense(preset)


def gemma_heads(preset: "Preset", kind: str) -> "Preset":
    """A layer of full attention has a quarter of the KV heads, at twice the width."""
    if kind == SLIDING:
        return preset
    return replace(preset, head_width=2 * preset.head_width, kv_heads=preset.kv_heads // 4)


def norm(stem: str, width: int, gain: float = 1.0) -> Weight:
    return Weight(f"{stem}.weight", "F32", (width,), "norm", gain)


def _projection(stem: str, shape: tuple[int, ...], gain: float = 1.0, bias: bool = False) -> Weights:
    yield Weight(f"{stem}.weight", "NVFP4", shape, "matrix", gain / sqrt(shape[0]))
    if bias:
        yield Weight(f"{stem}.bias", "F32", shape[1:], "bias", 0.1 * gain)


def _attention(preset: "Preset", gated: bool = False, has_v: bool = True, norm_gain: float = 1.0) -> Weights:
    q_width, kv_width = preset.heads * preset.head_width, preset.kv_heads * preset.head_width
    q_gain = 1 / (preset.attention_multiplier * sqrt(preset.head_width)) if preset.attention_multiplier else 1.0
    output_gain = _BRANCH_GAIN / preset.residual_multiplier
    output_bias = preset.biases and preset.family in _OUTPUT_BIAS_FAMILIES
    yield from _projection("attn_q", (preset.width, 2 * q_width if gated else q_width), q_gain, preset.biases)
    for stem in ("attn_k", "attn_v") if has_v else ("attn_k",):
        yield from _projection(stem, (preset.width, kv_width), 1.0, preset.biases)
    yield from _projection("attn_output", (q_width, preset.width), output_gain, output_bias)
    if preset.qk_norm:
        yield norm("attn_q_norm", preset.head_width, norm_gain)
        yield norm("attn_k_norm", preset.head_width, norm_gain)
    if preset.sinks:
        yield Weight("attn_sinks.weight", "F32", (preset.heads,), "bias", 1.0)


def _ffn(preset: "Preset", suffix: str, hidden: int, *experts: int, gain: float = 1.0, bias: bool = False) -> Weights:
    for name in ("up",) if preset.family == "nemotron_h_moe" else ("gate", "up"):
        yield from _projection(f"ffn_{name}{suffix}", (preset.width, hidden, *experts), gain, bias)
    undo = gain**-2 if preset.scales else 1.0  # block scales alone cannot be that small
    down_gain = _BRANCH_GAIN / preset.residual_multiplier
    yield from _projection(f"ffn_down{suffix}", (hidden, preset.width, *experts), down_gain * undo, bias)


def _dense(preset: "Preset") -> Weights:
    return _ffn(preset, "", preset.ffn_width, bias=preset.biases and preset.family in _OUTPUT_BIAS_FAMILIES)


def _experts(preset: "Preset", bias: bool = False) -> Weights:
    router_shape = (preset.width, preset.experts)
    yield Weight("ffn_gate_inp.weight", preset.router_type, router_shape, "router", 1 / sqrt(preset.width))
    if bias:
        yield Weight("ffn_gate_inp.bias", "F32", (preset.experts,), "bias", 0.03)
    if preset.router_bias:
        yield Weight("exp_probs_b.bias", "F32", (preset.experts,), "bias", 0.03)
    yield from _ffn(preset, "_exps", preset.expert_width, preset.experts, gain=preset.expert_gain, bias=bias)
    if preset.shared_width:
        yield from _ffn(preset, "_shexp", preset.shared_width)


def _recurrent(preset: "Preset", is_mamba: bool) -> Weights:
    """A Mamba-2 layer, or a gated delta net."""
    heads, groups = preset.state_heads, preset.state_groups
    inner = heads * preset.state_head_width
    convolved = inner + 2 * groups * STATE_WIDTH
    if is_mamba:
        yield from _projection("ssm_in", (preset.width, inner + convolved + heads))
        yield Weight("ssm_conv1d.bias", "F32", (convolved,), "bias", 0.1)
        yield Weight("ssm_d", "F32", (1, heads), "norm", 1.0)
        yield Weight("ssm_norm.weight", "F32", (inner // groups, groups), "norm", 1.0)
    else:
        for stem, rows in (("attn_qkv", convolved), ("attn_gate", inner), ("ssm_alpha", heads), ("ssm_beta", heads)):
            yield from _projection(stem, (preset.width, rows))
        yield norm("ssm_norm", preset.state_head_width)
    yield Weight("ssm_conv1d.weight", "F32", (CONVOLUTION_WIDTH, convolved), "bias", 1 / sqrt(CONVOLUTION_WIDTH))
    # The rate of decay is negative, and steps are short, so a state is bounded and remembers some tens of tokens.
    yield Weight("ssm_a", "F32", (1, heads) if is_mamba else (heads,), "norm", -1.0)
    yield Weight("ssm_dt.bias", "F32", (heads,), "bias", 1.0, mean=-3.0)
    yield from _projection("ssm_out", (inner, preset.width), _BRANCH_GAIN)


def _qwen35(preset: "Preset", kind: str, is_draft: bool) -> Weights:
    yield from _recurrent(preset, is_mamba=False) if kind == RECURRENT else _attention(preset, gated=True)
    yield norm("post_attention_norm", preset.width)
    yield from _experts(preset) if preset.experts else _dense(preset)
    if preset.shared_width:
        yield Weight("ffn_gate_inp_shexp.weight", "F32", (preset.width,), "bias", 1 / sqrt(preset.width))
    if is_draft:
        yield from _projection("nextn.eh_proj", (2 * preset.width, preset.width))
        yield from (norm(f"nextn.{stem}", preset.width) for stem in ("enorm", "hnorm", "shared_head_norm"))


def _gemma4(preset: "Preset", kind: str) -> Weights:
    """A norm ends each branch, and so sets its gain. Attention does not scale its scores, so the Q/K norms do."""
    heads = gemma_heads(preset, kind)
    yield from _attention(heads, has_v=kind == SLIDING, norm_gain=heads.head_width**-0.25)
    yield norm("post_attention_norm", preset.width, _BRANCH_GAIN / 2)
    yield norm("ffn_norm", preset.width)
    yield from _dense(preset)
    if preset.experts:
        yield Weight("ffn_gate_inp.scale", "F32", (preset.width,), "norm", sqrt(preset.width))
        yield from _experts(preset)
        yield from (norm(stem, preset.width) for stem in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"))
    yield norm("post_ffw_norm", preset.width, _BRANCH_GAIN / 2)
    yield Weight("layer_output_scale.weight", "F32", (1,), "bias", 0.02, mean=1.0)


def _nemotron(preset: "Preset", kind: str) -> Weights:
    if kind == RECURRENT:
        return _recurrent(preset, is_mamba=True)
    return _experts(preset) if kind == EXPERTS else _attention(preset)
