"""The tensors of a preset, in file order and with their types."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import sqrt
from typing import TYPE_CHECKING, Literal

from ggml_flashrt.models.layers import ATTENTION, Weight, gemma_heads, layer_weights, norm
from ggml_flashrt.models.tensors import EMBEDDING, HEAD, Tensor

if TYPE_CHECKING:
    from ggml_flashrt.models.presets import Preset

_LOGIT_STD = 2.0
_SCALED_TYPES = ("NVFP4", "F8_E4M3")


@dataclass(frozen=True)
class Rule:
    """The type of some matrices."""

    names: str  # a regular expression, sought in a name without its `blk.N.`
    type: str
    layers: Literal["all", "draft", "first 7/8", "sensitive"] = "all"
    bare: bool = False  # without the scales that the converter writes, as llama-quantize leaves it

    def fits(self, name: str, layer: int, layers: int) -> bool:
        eighth = layers // 8
        in_layer = {
            "all": True,
            "draft": layer == layers,
            "first 7/8": layer < 7 * layers // 8,
            "sensitive": not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2,  # Q4_K_M's choice
        }
        return in_layer[self.layers] and bool(re.search(self.names, name))


def model_weights(preset: "Preset") -> Iterator[Weight]:
    """Every tensor but the scales of matrices."""
    table = (preset.width, preset.vocab)
    embedding_rms = 1 / preset.embedding_multiplier
    head_rms = _LOGIT_STD * preset.logit_divisor / sqrt(preset.width)
    yield _typed(preset, Weight(EMBEDDING, preset.embedding_type, table, "matrix", embedding_rms))
    if preset.family == "gemma4":
        yield Weight("rope_freqs.weight", "F32", (gemma_heads(preset, ATTENTION).head_width // 2,), "rope_factors", 1)
    for layer, kind in enumerate(preset.layer_kinds + ATTENTION * preset.draft_block):
        for weight in layer_weights(preset, layer, kind):
            yield replace(_typed(preset, weight, layer), name=f"blk.{layer}.{weight.name}")
    if preset.tied_head:
        # Without random signs, a tied head would always predict the token that it was given.
        yield Weight("output_norm.weight", "F32", (preset.width,), "signed_norm", head_rms / embedding_rms)
    else:
        yield norm("output_norm", preset.width)
        yield _typed(preset, Weight(HEAD, preset.head_type, table, "matrix", head_rms))


def model_tensors(preset: "Preset") -> Iterator[Tensor]:
    """Every tensor."""
    for weight in model_weights(preset):
        yield weight
        for suffix in weight.scales:
            yield replace(weight.scale_tensor(), name=weight.name.removesuffix("weight") + suffix)


def _typed(preset: "Preset", weight: Weight, layer: int = 0) -> Weight:
    if weight.role != "matrix":
        return weight
    rule = next((rule for rule in preset.mix if rule.fits(weight.name, layer, preset.layers)), None)
    kind = rule.type if rule else weight.type
    if kind not in _SCALED_TYPES or not preset.scales or (rule and rule.bare):
        return replace(weight, type=kind)
    return replace(weight, type=kind, scales=("scale", "input_scale") if rule else ("scale",))
