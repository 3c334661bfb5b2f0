"""The sequences of a context, and what a server does to them."""

import ctypes
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import numpy as np

from ggml_flashrt.host.binding import Context, Model, load_model
from kit.worker import text

Batch = int | Sequence[int]  # so many tokens of sequence 0, or the sequence of each token
# The host runs a batch directly, captures the second of its shape as a CUDA graph, and replays the rest.
EACH_FORM = (1, 1, 1, 1, 9, 9, 9, 135)


@dataclass(frozen=True)
class Saved:
    data: bytes
    flags: int  # llama_state_seq_flags
    length: int  # of the sequence, in tokens


class Chat:
    """A token depends only on its sequence and its position."""

    def __init__(self, model: Model, context: Context) -> None:
        self.model, self.context, self.llama = model, context, model.llama
        self.memory = model.llama.llama_get_memory(context.handle)

    @classmethod
    @contextmanager
    def open(cls, model: Model, **settings: Any) -> Iterator[Self]:
        defaults = {"n_ctx": 2048, "n_batch": 1024, "n_ubatch": 1024, "n_threads": 1, "n_threads_batch": 1}
        with model.context(**defaults | settings) as context:
            yield cls(model, context)

    @classmethod
    @contextmanager
    def load(cls, llama: ModuleType, path: Path, loading: dict | None = None, **settings: Any) -> Iterator[Self]:
        with load_model(llama, path, **loading or {}) as model, cls.open(model, **settings) as chat:
            yield chat

    def feed(self, *batches: Batch) -> np.ndarray:
        rows = []
        for batch in batches:
            sequences = [0] * batch if isinstance(batch, int) else batch
            positions, tokens = Counter(self.context.positions), []
            for sequence in sequences:
                tokens.append(int(text(sequence, self.model.n_vocab)[positions[sequence]]))
                positions[sequence] += 1
            rows.append(self.context.decode(tokens, sequences=sequences).copy())
        return np.concatenate(rows)

    def drop(self, start: int, count: int | None = None, sequence: int = 0) -> None:
        """Remove tokens from `start` on, or only `count` of them, and close the gap."""
        assert self.llama.llama_memory_seq_rm(self.memory, sequence, start, start + count if count else -1)
        if count:
            self.llama.llama_memory_seq_add(self.memory, sequence, start + count, -1, -count)
        self.context.positions[sequence] = self.context.positions[sequence] - count if count else start

    def reject(self, count: int, sequence: int = 0) -> None:
        self.drop(self.context.positions[sequence] - count, sequence=sequence)

    def again(self, *batches: Batch) -> np.ndarray:
        self.llama.llama_memory_clear(self.memory, True)
        self.context.positions.clear()
        return self.feed(*batches)

    def fork(self, source: int, copy: int) -> None:
        self.drop(0, sequence=copy)
        self.llama.llama_memory_seq_cp(self.memory, source, copy, -1, -1)
        self.context.positions[copy] = self.context.positions[source]

    def save(self, sequence: int = 0, flags: int = 0) -> Saved:
        size = self.llama.llama_state_seq_get_size_ext(self.context.handle, sequence, flags)
        data = (ctypes.c_uint8 * size)()
        assert self.llama.llama_state_seq_get_data_ext(self.context.handle, data, size, sequence, flags) == size
        return Saved(bytes(data), flags, self.context.positions[sequence])

    def restore(self, saved: Saved, sequence: int = 0) -> None:
        """A checkpoint holds only the states, so the cache is then cut to its length."""
        size = len(saved.data)
        data = (ctypes.c_uint8 * size).from_buffer_copy(saved.data)
        assert self.llama.llama_state_seq_set_data_ext(self.context.handle, data, size, sequence, saved.flags) == size
        self.drop(saved.length, sequence=sequence)


def same(one: np.ndarray, other: np.ndarray) -> bool:
    return one.tobytes() == other.tobytes()
