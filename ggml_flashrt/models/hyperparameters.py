"""The metadata from which the host reads a preset's architecture."""

from collections.abc import Sequence

from gguf import ExpertGatingFuncType

from ggml_flashrt.models.metadata import Metadata, Scalar, encode
from ggml_flashrt.models.presets import Preset

Values = dict[str, Scalar | Sequence[Scalar]]


def hyperparameters(preset: Preset) -> Metadata:
    values: Values = {
        "block_count": preset.layers,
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
    if preset.family == "flint":
        values |= _flint(preset)
    if preset.family == "granitemoe":
        values |= _granitemoe(preset)
    return {f"{preset.family}.{key}": encode(value) for key, value in values.items()}


def _flint(preset: Preset) -> Values:
    # Layers 0, 1, 5, 9, ... and the last have full attention and no RoPE.
    windowed = [layer not in (0, preset.layers - 1) and layer % 4 != 1 for layer in range(preset.layers)]
    if not any(windowed):  # under four layers; the host aborts on a flint model without a windowed layer
        windowed[-1] = True
    return {
        "leading_dense_block_count": preset.dense_layers,
        "expert_shared_count": preset.shared_width // preset.expert_width,
        "expert_weights_norm": True,
        "expert_weights_scale": 1.0,
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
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
