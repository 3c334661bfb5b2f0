"""Logits of which the host fetches only the best blocks, against the same logits fetched whole."""

import ctypes
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import gguf
import numpy as np
import pytest

from ggml_flashrt.host.binding import Context, Model, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.models.published import ALL_PRESETS
from ggml_flashrt.models.synth import synthesize

BLOCK, BEST = 256, 64
VOCAB = 30_100
BLOCKS = -(-VOCAB // BLOCK)
# A hybrid groups a batch's tokens by sequence, so that the host has to put their rows back in order.
HYBRID = replace(
    ALL_PRESETS["qwen35-27b-tiny"], width=64, heads=2, kv_heads=1, head_width=64, ffn_width=64, vocab=VOCAB,
    state_heads=2, state_groups=1, mix=(), head_type="F32",
)  # fmt: skip
TOKENS, SEQUENCES = [5, 6, 7, 8, 9, 10], [0, 1, 2, 0, 1, 2]
SETTINGS = {"n_ctx": 768, "n_seq_max": 3, "n_threads": 1, "n_threads_batch": 1}
Floats = ctypes.POINTER(ctypes.c_float)


@pytest.fixture(scope="module", params=["distinct", "tied", "nan"])
def model(
    request: pytest.FixtureRequest, llama: ModuleType, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Model]:
    path: Path = tmp_path_factory.mktemp("sparse") / "model.gguf"
    synthesize(HYBRID, path)
    head = next(tensor for tensor in gguf.GGUFReader(path, "r+").tensors if tensor.name == "output.weight").data
    if request.param == "tied":
        head[: 90 * BLOCK] = np.tile(head[: 3 * BLOCK], (30, 1))
    if request.param == "nan":
        head[[700, VOCAB - 1]] = np.nan
    head.flush()
    with load_model(llama, path) as loaded:
        yield loaded


class Sparse:
    """A context's logits after one batch."""

    def __init__(self, host: Builds, model: Model, context: Context) -> None:
        self.llama, self.handle = model.llama, ctypes.c_void_p(context.handle)
        self.library = ctypes.CDLL(str(host.flashrt / "libllama.so"))
        self.library.llama_get_sparse_logits_ith.restype = Floats
        self.library.llama_set_sparse_logits(self.handle, True)
        batch = self.llama.llama_batch_ext_init(self.handle)
        for at, (token, sequence) in enumerate(zip(TOKENS, SEQUENCES, strict=True)):
            self.llama.llama_batch_ext_add_token(batch, sequence, token)
            self.llama.llama_batch_ext_set_pos(batch, at, ctypes.byref(self.llama.llama_pos(at // 3)))
            self.llama.llama_batch_ext_set_output_logits(batch, at, True)
        assert self.llama.llama_process(self.handle, self.llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        self.llama.llama_batch_ext_free(batch)

    def part(self, row: int) -> tuple[np.ndarray, np.ndarray] | None:
        maxima = Floats()
        values = self.library.llama_get_sparse_logits_ith(self.handle, row, ctypes.byref(maxima))
        return (np.ctypeslib.as_array(values, (VOCAB,)), np.ctypeslib.as_array(maxima, (BLOCKS,))) if values else None

    def whole(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(self.llama.llama_get_logits_ith(self.handle, row), (VOCAB,))


def expected(model: Model, **settings: int) -> np.ndarray:
    with model.context(**SETTINGS, **settings) as context:
        return context.decode(TOKENS, sequences=SEQUENCES).copy()


def test_only_the_best_blocks_come_and_the_rest_on_demand(host: Builds, model: Model) -> None:
    rows = expected(model)
    with model.context(**SETTINGS) as context:
        sparse = Sparse(host, model, context)
        for number, row in enumerate(rows):
            values, maxima = sparse.part(number)
            wanted = np.maximum.reduceat(np.where(np.isnan(row), np.inf, row), range(0, VOCAB, BLOCK))
            np.testing.assert_array_equal(maxima, wanted)
            best = np.repeat(wanted >= np.sort(wanted)[-BEST], BLOCK)[:VOCAB]
            np.testing.assert_array_equal(values, np.where(best, row, 0))  # the buffer starts as zeros
        np.testing.assert_array_equal(sparse.whole(1), rows[1])
        assert [sparse.part(number) is None for number in range(3)] == [False, True, False]
        np.testing.assert_array_equal(
            np.ctypeslib.as_array(model.llama.llama_get_logits(context.handle), rows.shape), rows
        )
        assert sparse.part(0) is None
        np.testing.assert_array_equal(sparse.whole(4), rows[4])


def test_rows_of_several_ubatches_come_whole(host: Builds, model: Model) -> None:
    rows = expected(model, n_ubatch=3)
    with model.context(**SETTINGS, n_ubatch=3) as context:
        sparse = Sparse(host, model, context)
        for number, row in enumerate(rows):
            assert sparse.part(number) is None
            np.testing.assert_array_equal(sparse.whole(number), row)
