"""Running a model in this process, through llama-cpp-python's low-level API and one of our builds."""

import ctypes
import importlib
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.source import sdist_dir

LIBRARY_VARIABLE = "LLAMA_CPP_LIB_PATH"
ABORTED = 2  # what llama_process returns when the caller's abort callback stopped it


def binding_dir(builds: Builds) -> Path:
    """The folder that holds the pinned `llama_cpp` package."""
    return builds.python if (builds.python / "llama_cpp").is_dir() else sdist_dir()


def load_binding(build: Path) -> ModuleType:
    """Import `llama_cpp` against `build`, the `stock` or `flashrt` of a `Builds`. A process can hold only one."""
    if "llama_cpp" in sys.modules:
        if os.environ.get(LIBRARY_VARIABLE) != str(build):
            raise RuntimeError(f"this process has already loaded another llama.cpp than {build}")
        return sys.modules["llama_cpp"]
    os.environ[LIBRARY_VARIABLE] = str(build)
    # Only for this import: the source distribution also has folders such as `tests`.
    sys.path.insert(0, str(binding_dir(Builds(build.parent))))
    try:
        llama = importlib.import_module("llama_cpp")
    finally:
        del sys.path[0]
    # The binding logs through a Python callback. The host's own logger is faster, and safe at exit.
    llama.llama_log_set(llama.llama_log_callback(), None)
    llama.llama_backend_init()
    return llama


@contextmanager
def captured_log(llama: ModuleType) -> Iterator[list[str]]:
    """Collect what the host logs, which otherwise goes to stderr."""
    pieces: list[str] = []
    collect = llama.llama_log_callback(lambda _level, text, _data: pieces.append(text.decode(errors="replace")))
    llama.llama_log_set(collect, None)
    try:
        yield pieces
    finally:
        llama.llama_log_set(llama.llama_log_callback(), None)


class Model:
    """A loaded model. `handle` is the `llama_model *`."""

    def __init__(self, llama: ModuleType, handle: int) -> None:
        self.llama = llama
        self.handle = handle
        self._vocab = llama.llama_model_get_vocab(handle)
        self.n_vocab: int = llama.llama_vocab_n_tokens(self._vocab)
        self.has_tokenizer: bool = llama.llama_vocab_type(self._vocab) != llama.LLAMA_VOCAB_TYPE_NONE

    def tokenize(self, text: str) -> list[int]:
        if not self.has_tokenizer:
            raise UserError("the model has no tokenizer; use a GGUF that accepts text.")
        data = text.encode()
        room = -self.llama.llama_tokenize(self._vocab, data, len(data), None, 0, True, False)
        tokens = (self.llama.llama_token * room)()
        self.llama.llama_tokenize(self._vocab, data, len(data), tokens, room, True, False)
        return list(tokens)

    @contextmanager
    def context(self, **settings: Any) -> Iterator["Context"]:
        """A context with flash attention on; `settings` are fields of `llama_context_params`."""
        defaults = {"flash_attn_type": self.llama.LLAMA_FLASH_ATTN_TYPE_ENABLED, "swa_full": False}
        parameters = _filled(self.llama.llama_context_default_params(), defaults | settings)
        handle = self.llama.llama_init_from_model(self.handle, parameters)
        if not handle:
            raise UserError("llama.cpp could not make a context; free some memory or ask for fewer tokens.")
        batch = self.llama.llama_batch_ext_init(handle)
        try:
            yield Context(self, handle, batch)
        finally:
            self.llama.llama_batch_ext_free(batch)
            self.llama.llama_free(handle)


class Context:
    """The sequences of a context. `handle` is the `llama_context *`."""

    def __init__(self, model: Model, handle: int, batch: int) -> None:
        self.handle = handle
        self.positions: Counter[int] = Counter()  # of each sequence's next token
        self._model = model
        self._batch = batch

    def clear(self) -> None:
        """Forget every sequence."""
        self._model.llama.llama_memory_clear(self._model.llama.llama_get_memory(self.handle), True)
        self.positions.clear()

    def decode(self, tokens: Sequence[int], logits: bool = True, sequences: Sequence[int] = ()) -> np.ndarray:
        """Append `tokens` as one batch, each to its entry of `sequences`, or all to sequence 0.

        Returns a row of logits a token, valid until the next call; no rows without `logits`, or after an abort.
        """
        self.stage(tokens, logits, sequences)
        if not self.process() or not logits:
            return np.empty((0, self._model.n_vocab), np.float32)
        rows = self._model.llama.llama_get_logits(self.handle)
        return np.ctypeslib.as_array(rows, (len(tokens), self._model.n_vocab))

    def stage(self, tokens: Sequence[int], logits: bool, sequences: Sequence[int]) -> None:
        """The first half of `decode`, which only fills the batch."""
        llama = self._model.llama
        llama.llama_batch_ext_clear(self._batch)
        for token, sequence in zip(tokens, sequences or [0] * len(tokens), strict=True):
            index = llama.llama_batch_ext_add_token(self._batch, sequence, token)
            if index < 0:
                raise ValueError(f"token {token} is not in the vocabulary, or the batch exceeds n_batch or n_seq_max")
            llama.llama_batch_ext_set_pos(self._batch, index, ctypes.byref(llama.llama_pos(self.positions[sequence])))
            llama.llama_batch_ext_set_output_logits(self._batch, index, logits)
            self.positions[sequence] += 1

    def process(self) -> bool:
        """Start the batch, which a GPU finishes later. False after an abort."""
        llama = self._model.llama
        status = llama.llama_process(self.handle, llama.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if status not in (0, ABORTED):
            position = max(self.positions.values(), default=0)
            raise UserError(f"llama.cpp failed with status {status} before position {position}; check its log.")
        return status != ABORTED


@contextmanager
def load_model(llama: ModuleType, path: Path, **settings: Any) -> Iterator[Model]:
    """Load a model, on the GPU where there is one; `settings` are fields of `llama_model_params`."""
    parameters = _filled(llama.llama_model_default_params(), {"n_gpu_layers": -1} | settings)
    handle = llama.llama_model_load_from_file(os.fsencode(path), parameters)
    if not handle:
        raise UserError(f"llama.cpp could not load {path}; check that it supports the model and has the memory.")
    try:
        yield Model(llama, handle)
    finally:
        llama.llama_model_free(handle)


def _filled(structure: Any, settings: dict[str, Any]) -> Any:
    for name, value in settings.items():
        getattr(structure, name)  # ctypes would accept a misspelt field in silence
        setattr(structure, name, value)
    return structure
