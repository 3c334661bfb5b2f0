"""The settings that keep part of a model off the GPU. The matchers see no devices, so they cannot tell these."""

from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer
from ggml_flashrt.serving.defaults import has_experts
from ggml_flashrt.serving.settings import Settings


def kept_on_cpu(settings: Settings, model: Model | None) -> list[str]:
    """The names of those that do."""
    blocks = integer(model.metadata, f"{model.architecture}.block_count", 0) if model else 0
    experts = model is None or has_experts(model)
    layers = settings.get("--n-gpu-layers", "")
    keeps = {
        "--n-gpu-layers": layers.isdecimal() and int(layers) <= blocks,  # the LM head counts as one
        "--device": settings.get("--device") == "none",
        "--override-tensor": "=CPU" in settings.get("--override-tensor", ""),
        "--cpu-moe": experts and "--cpu-moe" in settings,
        "--n-cpu-moe": experts and settings.get("--n-cpu-moe", "0") != "0",
        "--n-cpu-ffn": settings.get("--n-cpu-ffn", "0") != "0",
        "--kv-offload": settings.get("--kv-offload") == "0",
    }
    return [name for name, kept in keeps.items() if kept]
