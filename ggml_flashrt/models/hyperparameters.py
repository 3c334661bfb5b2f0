"""The metadata from which the host reads a preset's architecture."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType

from ggml_flashrt.models.layers import ATTENTION, CONVOLUTION_WIDTH, EXPERTS, SLIDING, STATE_WIDTH, gemma_heads
from ggml_flashrt.models.metadata import Metadata, Scalar, encode
from ggml_flashrt.models.presets import Preset

Values = dict[str, Scalar | Sequence[Scalar]]


def hyperparameters(preset: Preset) -> Metadata:
    values: Values = {
        "block_count": preset.layers + preset.draft_block,
        "context_length": preset.context,
        "embedding_length": preset.width,
        "feed_forward_length": preset.ffn_width,
        "vocab_size": preset.vocab,
        "attention.head_count": preset.heads,
        "attention.head_count_kv": preset.kv_heads,
        "attention.key_length": preset.head_width,
        "attention.value_length": preset.head_width,
        "attention.layer_norm_rms_epsilon": float(preset.rms_epsilon),
        "rope.dimension_count": preset.head_width,
        "rope.freq_base": float(preset.rope_base),
    }
    if preset.experts:
        values["expert_count"] = preset.experts
        values["expert_used_count"] = preset.experts_used
        values["expert_feed_forward_length"] = preset.expert_width
        values["expert_shared_feed_forward_length"] = preset.shared_width
    if preset.state_heads:
        values["ssm.conv_kernel"] = CONVOLUTION_WIDTH
        values["ssm.state_size"] = STATE_WIDTH
        values["ssm.inner_size"] = preset.state_heads * preset.state_head_width
        values["ssm.time_step_rank"] = preset.state_heads
        values["ssm.group_count"] = preset.state_groups
    if preset.family in _OF_FAMILY:
        values |= _OF_FAMILY[preset.family](preset)
    return {f"{preset.family}.{key}": encode(value) for key, value in values.items()}


def _sigmoid_experts(preset: Preset) -> Values:
    return {
        "leading_dense_block_count": preset.dense_layers,
        "expert_shared_count": preset.shared_width // preset.expert_width,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
    }


def _glm(preset: Preset) -> Values:
    return _sigmoid_experts(preset) | {"rope.dimension_count": preset.head_width // 2}


def _flint(preset: Preset) -> Values:
    # Layers 0, 1, 5, 9, ... and the last have full attention and no RoPE.
    windowed = [layer not in (0, preset.layers - 1) and layer % 4 != 1 for layer in range(preset.layers)]
    if not any(windowed):  # under four layers; the host aborts on a flint model without a windowed layer
        windowed[-1] = True
    return _sigmoid_experts(preset) | {
        "attention.sliding_window": preset.sliding_window,
        "attention.sliding_window_pattern": windowed,
        "attention.rope_pattern": windowed,
    }


def _granitemoe(preset: Preset) -> Values:
    return {
        "feed_forward_length": preset.expert_width,  # where this loader looks for the width of an expert
        "embedding_scale": float(preset.embedding_multiplier),
        "residual_scale": float(preset.residual_multiplier),
        "attention.scale": float(preset.attention_multiplier),
        "logit_scale": float(preset.logit_divisor),
    }


def _qwen35(preset: Preset) -> Values:
    values: Values = {
        "full_attention_interval": preset.layer_kinds.index(ATTENTION) + 1,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    return values | ({"nextn_predict_layers": 1} if preset.draft_block else {})


def _gemma4(preset: Preset) -> Values:
    values: Values = {
        "attention.head_count_kv": [gemma_heads(preset, kind).kv_heads for kind in preset.layer_kinds],
        "attention.sliding_window": preset.sliding_window,
        "attention.sliding_window_pattern": [kind == SLIDING for kind in preset.layer_kinds],
        "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": 30.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        values[key] = gemma_heads(preset, ATTENTION).head_width
        values[f"{key}_swa"] = preset.head_width
    return values


def _nemotron(preset: Preset) -> Values:
    # The loader takes a layer with neither KV heads nor an FFN for a recurrent one.
    return {
        "attention.head_count_kv": [preset.kv_heads if kind == ATTENTION else 0 for kind in preset.layer_kinds],
        "feed_forward_length": [preset.expert_width if kind == EXPERTS else 0 for kind in preset.layer_kinds],
        "attention.layer_norm_epsilon": float(preset.rms_epsilon),
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }


def _gpt_oss(preset: Preset) -> Values:
    return {
        "attention.sliding_window": preset.sliding_window,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }


_OF_FAMILY = {
    "flint": _flint,
    "glm4moe": _glm,
    "granitemoe": _granitemoe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
    "gemma4": _gemma4,
    "nemotron_h_moe": _nemotron,
    "gpt-oss": _gpt_oss,
}
