"""A few facts that describe a model to its user."""

from collections import Counter

from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer
from ggml_flashrt.models.tensors import EMBEDDING

LEAST_TYPE_SHARE = 0.02


def setting(model: Model, key: str) -> int:
    """A whole number of the model's architecture, or 0 if it has none."""
    return integer(model.metadata, f"{model.architecture}.{key}", 0)


def layer_count(model: Model) -> int:
    """Without a draft block."""
    return setting(model, "block_count") - setting(model, "nextn_predict_layers")


def main_types(model: Model) -> list[str]:
    """The types that hold most of the bytes outside the embedding, largest first."""
    sizes: Counter[str] = Counter()
    for tensor in model.tensors:
        sizes[tensor.type] += 0 if tensor.name == EMBEDDING else tensor.nbytes
    return [kind for kind, size in sizes.most_common() if size >= LEAST_TYPE_SHARE * sizes.total()]
