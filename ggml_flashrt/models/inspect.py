"""Check that a path holds a whole GGUF model, and list what is in it."""

import mmap
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import Keys

from ggml_flashrt.errors import UserError
from ggml_flashrt.models.metadata import Cursor, Metadata, alignment, decode_scalar, integer
from ggml_flashrt.models.tensors import FLOAT_TYPES, TYPE_IDS, Tensor

_TYPE_NAMES = {number: name for name, number in TYPE_IDS.items()}
_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}\.gguf$")
_FETCH_AGAIN = "download or write it again"


@dataclass(frozen=True)
class StoredTensor(Tensor):
    file: Path
    offset: int  # from the start of the file

    def read(self, dtype: type = np.uint8) -> np.ndarray:
        """The data, as a flat array."""
        return np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset).view(dtype)


@dataclass(frozen=True)
class Model:
    architecture: str
    tensors: tuple[StoredTensor, ...]
    metadata: Metadata
    files: tuple[Path, ...]  # one for each shard

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def quantized_types(self) -> set[str]:
        return {tensor.type for tensor in self.tensors} - set(FLOAT_TYPES)

    def require_unquantized(self) -> None:
        if types := self.quantized_types:
            fix = "give a reference in BF16, F16 or F32"
            raise UserError(f"{self.files[0]} is quantized, with {min(types)} tensors; {fix}.")


def check_model(path: Path) -> Model:
    """Read the headers of a GGUF file and of its other shards. Raise UserError unless the model is all there."""
    try:
        metadata, tensors = read_file(path)
        files = _shard_files(path, metadata)
        for index, shard in enumerate(files[1:], 1):
            keys, more = read_file(shard)
            _require_place(shard, keys, index, metadata)
            tensors += more
        _require_each_tensor_once(path, metadata, tensors)
        if Keys.General.ARCHITECTURE not in metadata or not tensors:
            raise UserError(f"{path} holds no model, as it lacks tensors or an architecture; give a model's GGUF file.")
        return Model(str(decode_scalar(metadata[Keys.General.ARCHITECTURE])), tuple(tensors), metadata, files)
    except ValueError as error:
        raise _damaged(path, error) from error


def _damaged(path: Path, error: ValueError) -> UserError:
    return UserError(f"{path} has a damaged GGUF header ({error}); {_FETCH_AGAIN}.")


def _shard_files(path: Path, metadata: Metadata) -> tuple[Path, ...]:
    count = integer(metadata, Keys.Split.LLM_KV_SPLIT_COUNT, 1)
    if count <= 1:
        return (path,)
    stem = _SHARD_SUFFIX.sub("", path.name)
    if stem == path.name:
        raise UserError(f"{path} is one of {count} shards; restore their names, such as NAME-00001-of-{count:05}.gguf.")
    files: list[Path] = []
    for number in range(1, count + 1):
        files.append(path.with_name(f"{stem}-{number:05}-of-{count:05}.gguf"))
        if path != files[0]:
            raise UserError(f"{path} is not the first of its {count} shards; give {files[0]}.")
        if not files[-1].exists():
            raise UserError(f"shard {files[-1]} is missing; put all {count} shards in one folder.")
    _require_place(path, metadata, 0, metadata)
    return tuple(files)


def _require_place(shard: Path, keys: Metadata, index: int, first: Metadata) -> None:
    """Refuse a file whose header does not make it shard `index`, from 0, of the model that starts with `first`."""
    for key in (Keys.Split.LLM_KV_SPLIT_COUNT, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT):
        if integer(keys, key, 0) != integer(first, key, 0):
            raise UserError(f"{shard} is not a shard of this model, as its {key} differs; {_FETCH_AGAIN}.")
    found = integer(keys, Keys.Split.LLM_KV_SPLIT_NO, -1)
    if found != index:
        holds = f"shard {found + 1}" if found >= 0 else "no shard number"
        raise UserError(f"{shard} is named as shard {index + 1} but holds {holds}; {_FETCH_AGAIN}.")


def _require_each_tensor_once(path: Path, metadata: Metadata, tensors: list[StoredTensor]) -> None:
    seen: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (first := seen.setdefault(tensor.name, tensor)) is not tensor:
            where = "twice" if first.file == tensor.file else f"as does {first.file.name}"
            raise UserError(f"{tensor.file} holds {tensor.name} {where}; {_FETCH_AGAIN}.")
    declared = integer(metadata, Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors))
    if integer(metadata, Keys.Split.LLM_KV_SPLIT_COUNT, 1) > 1 and declared != len(tensors):
        raise UserError(f"the shards of {path} hold {len(tensors)} tensors, not {declared}; download them all again.")


def read_file(path: Path) -> tuple[Metadata, list[StoredTensor]]:
    """The header of one GGUF file, which need not be a model."""
    try:
        _require_gguf(path)
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            metadata, tensors = _read_header(path, Cursor(data))
            size = len(data)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give the path of a GGUF file.") from error
    except EOFError:
        raise UserError(f"{path} is cut off inside its header; {_FETCH_AGAIN}.") from None
    except ValueError as error:
        raise _damaged(path, error) from error
    needed = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    if size < needed:
        raise UserError(f"{path} is cut off: it has {size:,} of {needed:,} bytes; {_FETCH_AGAIN}.")
    return metadata, tensors


def _require_gguf(path: Path) -> None:
    convert = "convert it with `ggml-flashrt quantize {} OUT.gguf`."
    if path.is_dir():
        if any(path.glob("*.safetensors")):
            raise UserError(f"{path} is a folder of safetensors, not a GGUF file; {convert.format(path)}")
        raise UserError(f"{path} is a folder; give the path of a GGUF file.")
    if path.exists() and not path.is_file():
        raise UserError(f"{path} is not a regular file; give the path of a GGUF file.")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        return
    if not start:
        raise UserError(f"{path} is empty; {_FETCH_AGAIN}.")
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull` in its repository.")
    if start[8:10] == b'{"' or path.suffix == ".safetensors":
        raise UserError(f"{path} is a safetensors file, not a GGUF file; {convert.format(path.parent)}")
    raise UserError(f"{path} is not a GGUF file; give a model in GGUF format.")


def _read_header(path: Path, cursor: Cursor) -> tuple[Metadata, list[StoredTensor]]:
    _magic, version, tensor_count, key_count = cursor.numbers("IIQQ")
    if version not in (2, 3):
        raise UserError(f"{path} is not little-endian GGUF of version 2 or 3; convert the model again.")
    metadata: Metadata = {}
    for _ in range(key_count):
        key = cursor.string()
        if not key:  # also ends the scan of a file that was preallocated with zeros
            raise ValueError("an empty key")
        metadata[key] = cursor.encoded_value()
    entries = [_read_tensor_entry(path, cursor) for _ in range(tensor_count)]
    data_start = cursor.position + -cursor.position % alignment(metadata)
    return metadata, [StoredTensor(name, kind, shape, path, data_start + at) for name, kind, shape, at in entries]


def _read_tensor_entry(path: Path, cursor: Cursor) -> tuple[str, str, tuple[int, ...], int]:
    name = cursor.string()
    (rank,) = cursor.numbers("I")
    if not name or rank > 4:
        raise ValueError(f"tensor {name!r} with {rank} dimensions")
    shape = cursor.numbers(f"{rank}Q") or (1,)
    type_id, offset = cursor.numbers("IQ")
    if type_id not in _TYPE_NAMES:
        raise UserError(f"{path} stores {name} in type {type_id}, unknown to this llama.cpp; use another quantization.")
    return name, _TYPE_NAMES[type_id], shape, offset
