"""The GGUF file of a policy: its sizes, processing, tokenizer and weights."""

import json
import os
import struct
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, Keys, quants

from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.models.encoder import encode_blocks, matrix_scale
from ggml_flashrt.models.inspect import Model, check_model
from ggml_flashrt.models.metadata import decode_scalar, encode
from ggml_flashrt.models.tensors import BLOCK_SIZES, Tensor
from ggml_flashrt.models.writer import write_gguf
from ggml_flashrt.policy.processing import Processing, Scaling
from ggml_flashrt.policy.sizes import EMBEDDINGS, TOWERS, Sizes, Tower, weight_shapes

ARCHITECTURE = "pi05"
FORMAT_VERSION = 1
KINDS = ("BF16", "F16", "NVFP4", "F32")
PIECE_VALUES = 1 << 21
THREADS = min(8, os.cpu_count() or 1)
_BYTE_ARRAY = struct.Struct("<IIQ")

# Gives some rows of a weight, as float32. It is called from several threads.
ReadRows = Callable[[str, slice], np.ndarray]


@dataclass(frozen=True)
class PolicyFile:
    model: Model
    sizes: Sizes
    processing: Processing
    tokenizer: bytes

    @property
    def path(self) -> Path:
        return self.model.files[0]

    @property
    def kind(self) -> str:
        types = {tensor.name: tensor.type for tensor in self.model.tensors}
        return "NVFP4" if "NVFP4" in types.values() else types[EMBEDDINGS]

    def cut_at(self, tokens: int | None) -> Self:
        """With prompts cut at `tokens`, if that is given."""
        if tokens is not None and tokens < 1:
            raise UserError(f"max_tokens is {tokens}; give 1 or more.")
        return replace(self, processing=replace(self.processing, max_tokens=tokens or self.processing.max_tokens))


def open_policy_file(path: Path) -> PolicyFile:
    model = check_model(path)
    if model.architecture != ARCHITECTURE:
        raise UserError(f"{path} holds a {model.architecture} model, not a policy; make one with `policy convert`.")

    def value(key: str) -> Any:
        return decode_scalar(model.metadata[f"{ARCHITECTURE}.{key}"])

    try:
        if value("version") != FORMAT_VERSION:
            raise UserError(f"{path} is a policy of version {value('version')}; use a newer ggml-flashrt.")
        towers = {name: Tower(*(value(f"{name}.{field.name}") for field in fields(Tower))) for name in TOWERS}
        sizes = Sizes(*(towers.get(field.name) or value(field.name) for field in fields(Sizes)))  # type: ignore[arg-type]
        record = json.loads(value("processing"))
        processing = Processing(**record | {name: Scaling(**record[name]) for name in ("state", "actions")})
        return PolicyFile(model, sizes, processing, model.metadata[f"{ARCHITECTURE}.tokenizer"][_BYTE_ARRAY.size :])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} has damaged policy settings ({error!r}); convert the checkpoint again.") from error


def write_policy_file(
    out: Path, name: str, sizes: Sizes, processing: Processing, tokenizer: bytes, read: ReadRows, kind: str
) -> str:
    """Returns a line for the user."""
    values = asdict(sizes)
    values |= {f"{tower}.{key}": value for tower in TOWERS for key, value in values.pop(tower).items()}
    values |= {"version": FORMAT_VERSION, "processing": json.dumps(asdict(processing))}
    own = {
        key: struct.pack("<Id", GGUFValueType.FLOAT64, value) if isinstance(value, float) else encode(value)
        for key, value in values.items()
    }
    own["tokenizer"] = _BYTE_ARRAY.pack(GGUFValueType.ARRAY, GGUFValueType.UINT8, len(tokenizer)) + tokenizer
    metadata = {Keys.General.ARCHITECTURE: encode(ARCHITECTURE), Keys.General.NAME: encode(name)}
    metadata |= {f"{ARCHITECTURE}.{key}": value for key, value in own.items()}

    weights = [_stored_as(weight, shape, kind) for weight, shape in weight_shapes(sizes).items()]
    tensors = [part for it in weights for part in ((it, it.scale_tensor()) if it.type == "NVFP4" else (it,))]
    with atomic_output(out) as temporary, ThreadPoolExecutor(THREADS) as threads:
        write_gguf(temporary, metadata, tensors, (piece for it in weights for piece in _pieces(it, read, threads)))
    return f"Wrote {out}: Pi0.5 in {kind}, {out.stat().st_size / 1e6:,.0f} MB"


def _stored_as(name: str, shape: tuple[int, ...], kind: str) -> Tensor:
    """Small weights stay in F32. Only the products of the two Gemma towers become NVFP4."""
    columns_first = (prod(shape[1:]), shape[0]) if len(shape) > 1 else shape
    if len(shape) != 2 or name.startswith(("action_", "time_", "vision.embeddings.")):
        kind = "F32"
    elif kind == "NVFP4" and (name.startswith("vision.") or "_proj." not in name or shape[1] % BLOCK_SIZES[kind][0]):
        kind = "BF16"
    return Tensor(name, kind, columns_first)


def _pieces(tensor: Tensor, read: ReadRows, threads: ThreadPoolExecutor) -> Iterator[np.ndarray]:
    rows = tensor.shape[-1]
    step = max(1, PIECE_VALUES // prod(tensor.shape[:-1]))
    spans = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    scale = np.float32(1)
    if tensor.type == "NVFP4":
        scale = matrix_scale(max(threads.map(lambda span: _largest(tensor, read(tensor.name, span)), spans)))
    for start in range(0, len(spans), 2 * THREADS):  # in batches, which bound the memory
        yield from threads.map(partial(_encode, tensor, read, scale), spans[start : start + 2 * THREADS])
    if tensor.type == "NVFP4":
        yield np.array([scale])


def _encode(tensor: Tensor, read: ReadRows, scale: np.float32, span: slice) -> np.ndarray:
    values = read(tensor.name, span).ravel()
    if _largest(tensor, values) > float(np.finfo(np.float16).max) and tensor.type == "F16":
        raise UserError(f"{tensor.name} has values too large for F16; use --type bf16.")
    if tensor.type == "NVFP4":
        return encode_blocks(values, scale)
    return quants.quantize(values, GGMLQuantizationType[tensor.type])


def _largest(tensor: Tensor, values: np.ndarray) -> float:
    largest = float(np.abs(values).max())
    if not np.isfinite(largest):
        raise UserError(f"{tensor.name} holds a NaN or an infinity; use a checkpoint from before training diverged.")
    return largest


def read_weight(file: PolicyFile, name: str) -> np.ndarray:
    """Its values as float32, in one dimension."""
    (tensor,) = (tensor for tensor in file.model.tensors if tensor.name == name)
    data = np.fromfile(tensor.file, np.uint8, tensor.nbytes, offset=tensor.offset)
    values = quants.dequantize(data, GGMLQuantizationType[tensor.type]).astype(np.float32, copy=False)
    return values * read_weight(file, tensor.scale_tensor().name) if tensor.type == "NVFP4" else values
