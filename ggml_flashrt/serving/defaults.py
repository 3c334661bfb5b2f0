"""The flags that `serve` adds. docs/performance.md has their measurements."""

from collections.abc import Mapping, Sequence

from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer

UBATCH_FLAGS = {"-ub", "--ubatch-size", "--ubatch_size"}
UBATCH_VARIABLE = "LLAMA_ARG_UBATCH"


def has_experts(model: Model) -> bool:
    return integer(model.metadata, f"{model.architecture}.expert_count", 0) > 0


def default_flags(model: Model, on_hopper: bool, flags: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Each ubatch reads and decodes nearly every expert, so a model with experts gains from larger ones."""
    chosen = UBATCH_VARIABLE in environment or not UBATCH_FLAGS.isdisjoint(flags)
    return ["-ub", "2048"] if on_hopper and has_experts(model) and not chosen else []
