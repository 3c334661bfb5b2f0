"""Presets with the shapes and the tensor types of published files."""

from dataclasses import replace
from math import sqrt

from ggml_flashrt.models.layout import Rule
from ggml_flashrt.models.presets import PRESETS, Preset

_QWEN35_27B = Preset(
    "qwen35", layers=64, width=5120, heads=24, kv_heads=4, head_width=256, vocab=248_320, context=262_144,
    rope_base=1e7, qk_norm=True, ffn_width=17_408, pattern="RRRA", state_heads=48, state_head_width=128,
    state_groups=16,
)  # fmt: skip
_QWEN35_35B = replace(
    _QWEN35_27B, family="qwen35moe", layers=40, width=2048, heads=16, kv_heads=2, ffn_width=512, experts=256,
    experts_used=8, expert_width=512, shared_width=512, state_heads=32,
)  # fmt: skip
_GEMMA4_31B = Preset(
    "gemma4", layers=60, width=5376, heads=32, kv_heads=16, head_width=256, vocab=262_144, context=262_144,
    rope_base=1e6, qk_norm=True, sliding_window=1024, ffn_width=21_504, embedding_multiplier=sqrt(5376),
    tied_head=True, pattern="SSSSSA",
)  # fmt: skip
_GEMMA4_26B = replace(
    _GEMMA4_31B, layers=30, width=2816, heads=16, kv_heads=8, ffn_width=2112, experts=128, experts_used=8,
    expert_width=704, embedding_multiplier=sqrt(2816),
)  # fmt: skip
_NEMOTRON_30B = Preset(
    "nemotron_h_moe", layers=52, width=2688, heads=32, kv_heads=2, head_width=128, vocab=131_072, context=262_144,
    rope_base=1e4, rms_epsilon=1e-5, experts=128, experts_used=6, expert_width=1856, shared_width=3712,
    router_bias=True, pattern=5 * "RERERAE" + 3 * "RE" + "RAE" + 4 * "RE", state_heads=64, state_head_width=64,
    state_groups=8,
)  # fmt: skip
_GPT_OSS_20B = Preset(
    "gpt-oss", layers=24, width=2880, heads=64, kv_heads=8, head_width=64, vocab=201_088, context=131_072,
    rope_base=1.5e5, rms_epsilon=1e-5, sinks=True, sliding_window=128, ffn_width=2880, experts=32, experts_used=4,
    expert_width=2880, biases=True, pattern="SA",
)  # fmt: skip
_QWEN3_30B = PRESETS["qwen3moe"]

_ANY, _ENDS, _FFN, _FFN_AND_HEAD, _EXPERTS = "", "^token_embd|^output", "^ffn_", "^ffn_|^output", "_exps"
_Q4_K_M = (Rule("^output", "Q6_K"), Rule("attn_v|attn_qkv|ffn_down", "Q6_K", "sensitive"), Rule(_ANY, "Q4_K"))
_MID_HIGH = (
    Rule(_ANY, "Q8_0", "draft"),
    Rule(_ENDS, "Q8_0"),
    Rule("ssm_alpha", "F32"),
    Rule(_FFN, "NVFP4", "first 7/8"),
    Rule(_ANY, "NVFP4", bare=True),
)


def _model_optimizer(attention_type: str) -> tuple[Rule, ...]:
    """NVIDIA's recipe for Qwen3.6. The converter keeps its FP8 attention, or with --fp8-as-q8 makes it Q8_0."""
    unquantized = (Rule(_ANY, "BF16", "draft"), Rule("^token_embd|ssm_alpha|ssm_beta", "BF16"))
    return (*unquantized, *_split(_FFN_AND_HEAD, "NVFP4", attention_type))


def _split(names: str, their_type: str, other_type: str) -> tuple[Rule, ...]:
    return Rule(names, their_type), Rule(_ANY, other_type)


def _tiny(full: Preset) -> Preset:
    """Keeps the kinds of layer, the types, the heads' widths, and the heads that share a KV head or a state's key."""
    is_gemma = full.family == "gemma4"
    width, kv_heads, groups = 512, 4 if is_gemma else 1, min(full.state_groups, 2)
    return replace(
        full, layers=4, width=width, heads=full.heads // full.kv_heads * kv_heads, kv_heads=kv_heads, vocab=2048,
        context=8192, ffn_width=min(full.ffn_width, 768), experts=min(full.experts, 32),
        expert_width=min(full.expert_width, 256), shared_width=min(full.shared_width, 512),
        state_heads=groups and full.state_heads // full.state_groups * groups, state_groups=groups,
        embedding_multiplier=sqrt(width) if is_gemma else 1.0,
    )  # fmt: skip


PUBLISHED = {
    "qwen35-27b": replace(_QWEN35_27B, mix=_MID_HIGH),
    "qwen35-27b-q8": replace(_QWEN35_27B, mix=_model_optimizer("Q8_0")),
    "qwen35-27b-fp8": replace(_QWEN35_27B, mix=_model_optimizer("F8_E4M3")),
    "qwen35-27b-q4km": replace(_QWEN35_27B, mix=_Q4_K_M),
    "qwen35-35b": replace(_QWEN35_35B, mix=_model_optimizer("Q8_0")),
    "qwen35-35b-fp8": replace(_QWEN35_35B, mix=_model_optimizer("F8_E4M3")),
    "qwen35-35b-q4km": replace(_QWEN35_35B, mix=_Q4_K_M),
    "gemma4-26b": replace(_GEMMA4_26B, mix=_split(_EXPERTS, "NVFP4", "BF16")),
    "gemma4-31b": replace(_GEMMA4_31B, mix=_split(_FFN, "NVFP4", "Q8_0")),
    "nemotron-30b": replace(_NEMOTRON_30B, mix=_split(_FFN_AND_HEAD, "NVFP4", "BF16")),
    "gpt-oss-20b": replace(_GPT_OSS_20B, mix=_split(_EXPERTS, "MXFP4", "Q8_0")),
    "qwen3-30b": replace(_QWEN3_30B, mix=_split(_ENDS, "BF16", "NVFP4")),
    "qwen3-30b-q8": replace(_QWEN3_30B, mix=_split(_EXPERTS, "NVFP4", "Q8_0")),
    "qwen3-30b-q4km": replace(_QWEN3_30B, mix=_Q4_K_M),
}
ALL_PRESETS = PRESETS | PUBLISHED | {f"{name}-tiny": _tiny(preset) for name, preset in PUBLISHED.items()}
