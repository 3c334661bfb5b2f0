"""Write a GGUF with a real model's shapes and random weights."""

from pathlib import Path

from gguf import Keys, LlamaFileType

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.models.hyperparameters import hyperparameters
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.layout import model_tensors, model_weights
from ggml_flashrt.models.metadata import Metadata, encode, nvfp4_keys
from ggml_flashrt.models.presets import Preset
from ggml_flashrt.models.random_weights import RandomWeights
from ggml_flashrt.models.tensors import BLOCK_SIZES, Tensor
from ggml_flashrt.models.vocabulary import MIN_VOCAB, vocabulary
from ggml_flashrt.models.writer import write_gguf

_FILE_TYPES = {
    "NVFP4": LlamaFileType.MOSTLY_NVFP4,
    "MXFP4": LlamaFileType.MOSTLY_MXFP4_MOE,
    "Q4_K": LlamaFileType.MOSTLY_Q4_K_M,
}
_DRAFTING_FAMILIES = ("qwen35", "qwen35moe")


def synthesize(preset: Preset, out: Path) -> None:
    """Write `preset` to `out`. The same preset gives the same bytes."""
    _require_loadable(preset)
    tensors = list(model_tensors(preset))
    metadata = {
        Keys.General.ARCHITECTURE: encode(preset.family),
        Keys.General.NAME: _name(preset.family),
        **(_file_type(tensors) if preset.mix else nvfp4_keys(tensors)),
        **hyperparameters(preset),
        **vocabulary(preset.vocab),
    }
    source = RandomWeights(preset)
    chunks = (chunk for weight in model_weights(preset) for chunk in source.chunks(weight))
    with atomic_output(out) as temporary:
        write_gguf(temporary, metadata, tensors, chunks)


def has_random_weights(model: Model) -> bool:
    """Whether `synthesize` wrote the model."""
    return model.metadata.get(Keys.General.NAME) == _name(model.architecture)


def _name(family: str) -> bytes:
    return encode(f"{family} with random weights")


def _file_type(tensors: list[Tensor]) -> Metadata:
    named = next((_FILE_TYPES[tensor.type] for tensor in tensors if tensor.type in _FILE_TYPES), None)
    return {Keys.General.FILE_TYPE: encode(named.value)} if named else {}


def _require_loadable(preset: Preset) -> None:
    if preset.draft_block and preset.family not in _DRAFTING_FAMILIES:
        raise UserError(f"{preset.family} has no draft block; use a qwen35 preset.")
    if preset.vocab < MIN_VOCAB:
        raise UserError(f"{preset.vocab} tokens cannot cover all text; use a vocabulary of at least {MIN_VOCAB}.")
    if preset.experts_used > preset.experts:
        raise UserError(f"a token cannot use {preset.experts_used} of {preset.experts} experts; lower experts_used.")
    if preset.tied_head and preset.family == "flint":
        raise UserError("llama.cpp loads no flint model with a tied head; use another family.")
    if preset.router_bias and preset.family not in ("flint", "glm4moe", "nemotron_h_moe"):
        raise UserError(f"llama.cpp loads no router bias for {preset.family}; use flint.")
    for weight in model_weights(preset):
        if not weight.has_whole_blocks:
            block = BLOCK_SIZES[weight.type][0]
            raise UserError(f"{weight.name} would have rows of {weight.shape[0]}; use a multiple of {block}.")
