"""A few layers of a model, which have its widths, formats and kinds of layer, as a model of their own."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import GGUFValueType, Keys

from ggml_flashrt.cache import digest
from ggml_flashrt.models.inspect import Model, StoredTensor
from ggml_flashrt.models.metadata import Metadata, encode
from ggml_flashrt.models.outline import layer_count, setting
from ggml_flashrt.models.tensors import EMBEDDING
from ggml_flashrt.models.vocabulary import vocabulary
from ggml_flashrt.models.writer import write_gguf

LEAST_LAYERS = 4
LEAST_BYTES = 512 << 20  # of layers; several times a GPU's L2 cache, as in the whole model
MOST_BYTES = 4 << 30  # no layer is added beyond this
LEAST_WORDS = 2048
WORD_STEP = 256  # the vocabulary keeps its remainder by this, since that decides which kernels take the head
ARRAY_HEAD = struct.Struct("<IIQ")  # the tag of an array, that of its items, and their number
PRECISIONS = "general.tensor_extra."  # by the names of tensors; they decide whether stock uses native FP4
PRECISION_NAMES, PRECISION_VALUES = f"{PRECISIONS}name", f"{PRECISIONS}prec_a4"


def shapes_digest(model: Model) -> str:
    """The same for two files that differ only in their values, their vocabulary's text and their names."""
    settings = {key: value for key, value in model.metadata.items() if key.startswith((model.architecture, PRECISIONS))}
    return digest(sorted((each.name, each.type, each.shape) for each in model.tensors), sorted(settings.items()))


class Sample:
    """It has the kinds of the model's first layers, in their order, since llama.cpp may tell a kind by its place.

    Each place holds the layer of that kind which adds most formats. The vocabulary is cut by as much as the layers
    are, so that the head keeps its share of a step.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._tensors = [[each for each in model.tensors if each.layer == at] for at in range(layer_count(model))]
        self._per_layer = {
            key: items
            for key, value in model.metadata.items()
            if key.startswith(f"{model.architecture}.")
            and (items := _items(value))
            and len(items) in (len(self._tensors), setting(model, "block_count"))
        }
        self.layers: list[int] = []  # the model's number for each of the sample's
        self._choose_layers()
        self._all_words = next(tensor.shape[1] for tensor in model.tensors if tensor.name == EMBEDDING)
        kept = max(self._all_words * len(self.layers) // len(self._tensors), LEAST_WORDS)
        self._words = self._all_words - max(self._all_words - kept, 0) // WORD_STEP * WORD_STEP

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._kept().values())

    def lacking(self) -> list[str]:
        """The model's matrices, each with its type, for which the sample had no room."""
        return sorted(self._formats(range(len(self._tensors))) - self._formats(self.layers))

    def write(self, path: Path) -> None:
        kept = self._kept()
        write_gguf(path, self._metadata(kept), list(kept.values()), _data(list(kept.values())))

    def _choose_layers(self) -> None:
        every = range(len(self._tensors))
        kinds, formats = [self._kind(layer) for layer in every], [self._formats([layer]) for layer in every]
        lacking, size = set().union(*formats), 0
        for place in every:
            lacks_more = lacking or not set(kinds) <= set(kinds[:place])
            if size >= MOST_BYTES or not (lacks_more or place < LEAST_LAYERS or size < LEAST_BYTES):
                return
            fitting = (layer for layer in every if kinds[layer] == kinds[place] and layer not in self.layers)
            chosen = max(fitting, key=lambda layer: len(formats[layer] & lacking))
            self.layers.append(chosen)
            lacking -= formats[chosen]
            size += sum(tensor.nbytes for tensor in self._tensors[chosen])

    def _kind(self, layer: int) -> tuple[object, ...]:
        shapes = frozenset((_role(tensor), tensor.shape) for tensor in self._tensors[layer] if len(tensor.shape) > 1)
        return shapes, *(items[layer] for items in self._per_layer.values())

    def _formats(self, layers: Sequence[int]) -> set[str]:
        return {f"{_role(each)} {each.type}" for at in layers for each in self._tensors[at] if len(each.shape) > 1}

    def _kept(self) -> dict[str, StoredTensor]:
        """The sample's tensors, by their names in the model."""
        kept = {}
        for tensor in self._model.tensors:
            if tensor.layer is None:
                *row, rows = tensor.shape
                has_words = rows == self._all_words and tensor.name.startswith(("token_embd.", "output."))
                kept[tensor.name] = replace(tensor, shape=(*row, self._words)) if has_words else tensor
            elif tensor.layer in self.layers:
                kept[tensor.name] = replace(tensor, name=f"blk.{self.layers.index(tensor.layer)}.{_role(tensor)}")
        return kept

    def _metadata(self, kept: dict[str, StoredTensor]) -> Metadata:
        source, prefix = self._model.metadata, f"{self._model.architecture}."
        metadata = {key: value for key, value in source.items() if key.startswith(prefix)}
        metadata |= {key: _array(source[key], items[: len(self.layers)]) for key, items in self._per_layer.items()}
        metadata.pop(f"{prefix}nextn_predict_layers", None)
        if PRECISION_NAMES in source and PRECISION_VALUES in source:
            values = dict(zip(_items(source[PRECISION_NAMES]), _items(source[PRECISION_VALUES]), strict=True))
            named = {tensor.name: values[key] for name, tensor in kept.items() if (key := encode(name)[4:]) in values}
            if named:
                metadata[PRECISION_NAMES] = encode(list(named))
                metadata[PRECISION_VALUES] = _array(source[PRECISION_VALUES], list(named.values()))
        return metadata | {
            Keys.General.ARCHITECTURE: source[Keys.General.ARCHITECTURE],
            f"{prefix}block_count": encode(len(self.layers)),
            f"{prefix}vocab_size": encode(self._words),
            **vocabulary(self._words),
        }


def _role(tensor: StoredTensor) -> str:
    return tensor.name.split(".", 2)[2]


def _items(value: bytes) -> list[bytes]:
    """The encoded items of an array. Any other value has none."""
    if value[0] != GGUFValueType.ARRAY:
        return []
    _tag, kind, count = ARRAY_HEAD.unpack_from(value)
    items, start = [], ARRAY_HEAD.size
    for left in range(count, 0, -1):
        is_text = kind == GGUFValueType.STRING
        size = 8 + int.from_bytes(value[start : start + 8], "little") if is_text else (len(value) - start) // left
        items.append(value[start : start + size])
        start += size
    return items


def _array(like: bytes, items: Sequence[bytes]) -> bytes:
    return ARRAY_HEAD.pack(*ARRAY_HEAD.unpack_from(like)[:2], len(items)) + b"".join(items)


def _data(tensors: Sequence[StoredTensor]) -> Iterator[np.ndarray]:
    return (np.memmap(tensor.file, np.uint8, "r", tensor.offset, tensor.nbytes) for tensor in tensors if tensor.nbytes)
