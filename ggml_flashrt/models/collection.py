"""Make an importance matrix: run a model on a text, and sum what each weight is multiplied with."""

import ctypes
import os
from collections.abc import Container, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from gguf import GGMLQuantizationType
from tqdm import tqdm

from ggml_flashrt.errors import UserError
from ggml_flashrt.host import binding, ggml
from ggml_flashrt.host.build import ensure_builds
from ggml_flashrt.models.imatrix import CHUNK_TOKENS, CROSS_VERSION, CROSS_VERSION_KEY
from ggml_flashrt.models.importance import span_width
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import encode
from ggml_flashrt.models.tensors import EMBEDDING, Tensor
from ggml_flashrt.models.writer import write_gguf

_CHARACTERS_A_TOKEN = 16  # more than any tokenizer averages; spares tokenizing text that is never read


class _Node(ctypes.Structure):
    """A `ggml_tensor`, as far as its first sources."""

    _fields_ = (
        ("result", ggml.Tensor),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.POINTER(ggml.Tensor) * 3),
    )


class Sums:
    """The tensors of an importance matrix, as they grow. They stay on disk, as they may be larger than memory."""

    def __init__(self, folder: Path, correlated: Container[str]) -> None:
        self._folder = folder
        self._correlated = correlated
        self._files: dict[Tensor, Path] = {}

    def add(self, weight: Tensor, inputs: np.ndarray, experts: np.ndarray) -> None:
        """`inputs` is [tokens, 1 or slots, columns]. `experts` is [tokens, slots], and zeros for a dense weight."""
        width = weight.shape[0]
        by_slot = np.broadcast_to(inputs, (*experts.shape, width))
        sums, squares = np.zeros((2, weight.matrices, width), np.float32)
        for expert in np.unique(experts):
            rows = by_slot[experts == expert]
            sums[expert], squares[expert] = rows.sum(axis=0), np.einsum("ij,ij->j", rows, rows)
        if not np.isfinite(squares).all():
            raise UserError(
                f"the text gives NaN or infinite values at the input of {weight.name}; "
                "check the weights before it, or use a BF16 model if this one overflows F16."
            )
        self._add(f"{weight.name}.in_sum2", squares)
        self._add(f"{weight.name}.in_sum", sums)
        self._add(f"{weight.name}.counts", np.bincount(experts.ravel(), minlength=weight.matrices)[:, None])
        if weight.name in self._correlated and inputs.shape[1] == 1:  # else each expert has inputs of its own
            step = span_width(width)
            cross = np.zeros((width, step), np.float32)
            for start in range(0, width, step):
                span = np.ascontiguousarray(inputs[:, 0, start : start + step])
                cross[start : start + step, : span.shape[1]] = span.T @ span
            cross *= experts.shape[1]
            self._add(f"{weight.name}.in_cross", cross)

    def _add(self, name: str, values: np.ndarray) -> None:
        tensor = Tensor(name, "F32", values.shape[::-1])
        if tensor in self._files:
            np.memmap(self._files[tensor], np.float32, shape=values.shape)[:] += values
        else:
            self._files[tensor] = self._folder / str(len(self._files))
            self._files[tensor].write_bytes(values.astype(np.float32).data)

    def write(self, path: Path, dataset: str, chunks: int) -> None:
        keys = {
            "general.type": encode("imatrix"),
            "imatrix.datasets": encode([os.fsencode(dataset).decode(errors="replace")]),
            "imatrix.chunk_count": encode(chunks),
            "imatrix.chunk_size": encode(CHUNK_TOKENS),
            CROSS_VERSION_KEY: encode(CROSS_VERSION),
        }
        write_gguf(path, keys, list(self._files), _read_and_remove(self._files.values()))


def _read_and_remove(files: Iterable[Path]) -> Iterator[np.ndarray]:
    for file in files:
        values = np.fromfile(file, np.float32)
        file.unlink()
        yield values


class _Watcher:
    """An evaluation callback that adds the inputs of products to `sums`."""

    def __init__(self, build: Path, model: Model, sums: Sums) -> None:
        self.failure: BaseException | None = None  # ctypes would print and drop it
        self._weights = {tensor.name: tensor for tensor in model.tensors if tensor.name != EMBEDDING}
        self._sums = sums
        self._ggml = ctypes.CDLL(str(build / "libggml-base.so"))
        self._ggml.ggml_op_name.restype = self._ggml.ggml_get_name.restype = ctypes.c_char_p
        self._ggml.ggml_nbytes.restype = ctypes.c_size_t

    def __call__(self, address: int, ask: bool, _state: int) -> bool:
        node = _Node.from_address(address)
        weight = None if self.failure else self._weight(node)
        if weight is None or ask:
            return weight is not None
        try:
            inputs = self._read(node.src[1].contents, np.float32)
            if node.src[2]:
                self._sums.add(weight, inputs[0], self._read(node.src[2].contents, np.int32)[0, 0])
            else:
                rows = inputs.reshape(-1, 1, weight.shape[0])
                self._sums.add(weight, rows, np.zeros((len(rows), 1), np.int32))
        except Exception as error:
            self.failure = error
        return self.failure is None

    def _weight(self, node: _Node) -> Tensor | None:
        op = self._ggml.ggml_op_name(node.op)
        if op not in (b"MUL_MAT", b"MUL_MAT_ID") or node.src[1].contents.type != GGMLQuantizationType.F32:
            return None
        name = self._ggml.ggml_get_name(node.src[0]).decode(errors="replace")
        weight = self._weights.get(name.split("#")[1] if "#" in name else name)  # a copy is CUDA0#NAME#0
        return weight if weight and all(node.result.ne) and (node.src[2] or weight.matrices == 1) else None

    def _read(self, tensor: ggml.Tensor, dtype: type) -> np.ndarray:
        data = np.empty(self._ggml.ggml_nbytes(tensor.pointer), np.uint8)
        sizes = ctypes.c_size_t(0), ctypes.c_size_t(data.nbytes)
        self._ggml.ggml_backend_tensor_get(tensor.pointer, ggml.POINTER(data.ctypes.data), *sizes)
        return np.ndarray(tensor.ne[::-1], dtype, data, strides=tensor.nb[::-1])


def collect(model: Model, text: str, dataset: str, limit: int, correlated: Container[str], out: Path) -> int:
    """Write the matrix of the first `limit` chunks of `text`, and return their number.

    The weights in `correlated` get the sums of products that error feedback needs.
    """
    build = ensure_builds().flashrt
    llama = binding.load_binding(build)
    with (
        TemporaryDirectory(dir=out.parent, prefix=f"{out.name}.") as folder,
        binding.captured_log(llama),
        # The weights stay mapped from their file. A GPU is sent them a product at a time, so any size fits.
        binding.load_model(llama, model.files[0], n_gpu_layers=0, use_extra_bufts=False) as loaded,
    ):
        chunks = _chunks(loaded, text, dataset, limit)
        sums = Sums(Path(folder), correlated)
        _run(loaded, chunks, _Watcher(build, model, sums))
        sums.write(out, dataset, len(chunks))
    return len(chunks)


def _chunks(loaded: binding.Model, text: str, dataset: str, limit: int) -> list[list[int]]:
    tokens = loaded.tokenize(text[: limit * CHUNK_TOKENS * _CHARACTERS_A_TOKEN])
    if len(tokens) < CHUNK_TOKENS:
        raise UserError(f"{dataset} has only {len(tokens)} tokens; give {CHUNK_TOKENS} at least, and better 10,000.")
    opening = loaded.tokenize("")[:1]  # the token that starts every text, if the model has one
    starts = range(0, len(tokens) - CHUNK_TOKENS + 1, CHUNK_TOKENS)[:limit]
    return [opening + tokens[start + len(opening) : start + CHUNK_TOKENS] for start in starts]


def _run(loaded: binding.Model, chunks: Sequence[Sequence[int]], watcher: _Watcher) -> None:
    llama = loaded.llama
    callback = llama.ggml_backend_sched_eval_callback(watcher)
    sizes = dict.fromkeys(("n_ctx", "n_batch", "n_ubatch"), CHUNK_TOKENS)
    threads = max(len(os.sched_getaffinity(0)) // 2, 1)  # numpy's threads have the others
    # In a thread of its own, as the main one would raise Ctrl-C inside the callback, where it is lost.
    with (
        loaded.context(**sizes, n_threads_batch=threads, cb_eval=callback) as context,
        ThreadPoolExecutor(1) as thread,
    ):
        try:
            for chunk in tqdm(chunks, "Reading the text", unit="chunk", delay=2, leave=False):
                llama.llama_memory_clear(llama.llama_get_memory(context.handle), True)
                context.positions.clear()
                thread.submit(context.decode, chunk).result()
                if watcher.failure:
                    raise watcher.failure
        except BaseException as error:
            watcher.failure = error
            raise
