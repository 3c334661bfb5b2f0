"""Ways to use a model that have broken fused kernels. Each returns logits, and asserts that it did what it says."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Barrier

import numpy as np

from ggml_flashrt.host.binding import captured_log, load_binding
from kit.adapters import Adapters
from kit.chat import EACH_FORM, Chat, same
from kit.rpc_server import ggml, remote_device
from kit.worker import on_cpu


@dataclass(frozen=True)
class Files:
    moe: Path
    dense: Path
    lora: Path  # for `moe`


class Host:
    def __init__(self, files, build):
        self.files, self.build = files, build
        self.llama = load_binding(build)

    def chat(self, path, loading=None, **settings):
        return Chat.load(self.llama, path, loading, **settings)


def play(scenario, files, build):
    return np.concatenate(scenario(Host(files, build)))


def adapters_on_and_off(host):
    with host.chat(host.files.moe) as chat:
        adapters, runs = Adapters(chat.model, host.files.lora), []
        for lora, vector in ((0, 0), (1, 0), (1, 1), (0, 1), (0, 0)):
            adapters.switch(chat.context, lora, vector)
            runs.append(chat.again(*EACH_FORM))
    assert len({run.tobytes() for run in runs[:-1]}) == 4, "an adapter changed nothing"
    assert same(runs[0], runs[-1]), "an adapter left a trace"
    return runs


def twenty_repeats(host):
    with host.chat(host.files.moe) as chat:
        runs = [chat.again(*EACH_FORM) for _ in range(20)]
    assert all(same(runs[0], run) for run in runs), "a repeat differs"
    return runs[:1]


def context_shift(host):
    with host.chat(host.files.dense, n_ctx=256) as chat:
        runs = [chat.feed(200, 1, 1, 1)]
        for _ in range(2):  # more tokens than the cache holds
            chat.drop(8, 160)
            runs.append(chat.feed(*EACH_FORM))
    return runs


def one_model_after_another(host):
    runs = []
    for path in (host.files.dense, host.files.moe, host.files.dense):
        with host.chat(path) as chat:
            runs.append(chat.feed(*EACH_FORM, 1, 1))
    assert same(runs[0], runs[-1]), "the second load differs"
    return runs


def two_threads(host):
    """The threads start each batch together, at different sizes."""
    orders, barrier = (EACH_FORM, EACH_FORM[::-1]), Barrier(2, timeout=120)

    def in_step(chat, batches):
        rows = []
        for count in batches:
            barrier.wait()
            rows.append(chat.feed(count))
        return np.concatenate(rows)

    with host.chat(host.files.moe) as one, Chat.open(one.model) as other, ThreadPoolExecutor(2) as pool:
        together = list(pool.map(in_step, (one, other), orders))
        for rows, batches in zip(together, orders, strict=True):
            assert same(rows, one.again(*batches)), "the other thread changed the logits"
    return together


def draft_and_verify(host):
    runs = []
    with host.chat(host.files.moe) as target, host.chat(host.files.dense) as draft:
        for width in range(1, 17):
            runs += [draft.feed(*[1] * width), target.feed(width)]
            accepted = target.context.positions[0] - width // 2
            for chat in (draft, target):
                chat.drop(accepted)
    return runs


def half_over_rpc(host):
    """Without a GPU, the other half stays on the CPU."""
    library = ggml(host.build)
    local = (
        library.ggml_backend_dev_get(ctypes.c_size_t(0)) if host.build.joinpath("libggml-cuda.so").exists() else None
    )
    with remote_device(host.build) as remote, captured_log(host.llama) as log:
        devices, shares = (ctypes.c_void_p * 3)(remote, local), (ctypes.c_float * 16)(1, bool(local))
        loading = {"devices": ctypes.addressof(devices), "tensor_split": shares, "n_gpu_layers": -1 if local else 3}
        with host.chat(host.files.moe, loading) as chat:
            rows = chat.feed(*EACH_FORM)
    assert any("RPC" in line and "model buffer size" in line for line in log), "no layer went to the server"
    return [rows]


def experts_on_the_cpu(host):
    """From 32 tokens on, the scheduler copies the experts that a batch uses into memory that it then reuses."""
    runs = []
    for pattern in ("_exps", "ffn_(up|down)"):
        with on_cpu(ggml(host.build), pattern) as loading, host.chat(host.files.moe, loading) as chat:
            runs.append(chat.feed(1, 1, 1, 64, 64, 64, 1024, 1))
    return runs


def small_expert_cache(host):
    """It holds about a third of the experts, so slots change under captured graphs."""
    with (
        on_cpu(ggml(host.build), "_exps") as loading,
        host.chat(host.files.moe, loading, moe_cache_size=4 << 20) as chat,
    ):
        return [chat.feed(*[1] * 40, 2, 2, 2, *EACH_FORM)]


def nearly_full_gpu(spare_bytes, host):
    library, free, total = ggml(host.build), ctypes.c_size_t(), ctypes.c_size_t()
    device = ctypes.c_void_p(library.ggml_backend_dev_get(ctypes.c_size_t(0)))
    kind = ctypes.c_void_p(library.ggml_backend_dev_buffer_type(device))
    with host.chat(host.files.moe) as chat:
        library.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        assert library.ggml_backend_buft_alloc_buffer(kind, ctypes.c_size_t(free.value - spare_bytes))
        return [chat.feed(*EACH_FORM, 1024, 1)]
