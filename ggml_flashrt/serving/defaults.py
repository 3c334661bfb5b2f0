"""The flags that `serve` adds. docs/performance.md has their measurements."""

from collections.abc import Mapping, Sequence

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer
from ggml_flashrt.serving.settings import Settings

UBATCH_FLAGS = {"-ub", "--ubatch-size", "--ubatch_size"}
UBATCH_VARIABLE = "LLAMA_ARG_UBATCH"
HOST_SIZES = {"--batch-size": "2048", "--ubatch-size": "512"}


def has_experts(model: Model) -> bool:
    return integer(model.metadata, f"{model.architecture}.expert_count", 0) > 0


def default_flags(model: Model, on_hopper: bool, flags: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Each ubatch reads and decodes nearly every expert, so a model with experts gains from larger ones."""
    chosen = UBATCH_VARIABLE in environment or not UBATCH_FLAGS.isdisjoint(flags)
    return ["-ub", "2048"] if on_hopper and has_experts(model) and not chosen else []


def served_ubatch(model: Model, on_hopper: bool, settings: Settings) -> int:
    """The ubatch that the server will have. It is no larger than the batch, and 0 stands for the batch."""
    sizes = {**HOST_SIZES, **settings}
    if defaults := default_flags(model, on_hopper, list(settings), {}):
        _flag, sizes["--ubatch-size"] = defaults
    for name in HOST_SIZES:
        if not sizes[name].strip().isdecimal():
            raise UserError(f"{name} is {sizes[name]!r}; give a number of tokens.")
    batch, ubatch = (int(sizes[name]) for name in HOST_SIZES)
    return min(batch, ubatch or batch)
