"""Ways to spread a model over two devices."""

import ctypes
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ggml_flashrt.host.binding import load_binding
from ggml_flashrt.models.presets import Preset
from ggml_flashrt.models.published import ALL_PRESETS
from kit.chat import EACH_FORM, Chat
from kit.rpc_server import ggml, remote_device
from kit.worker import on_cpu

MODES = {"layer": 1, "tensor": 3}  # llama_split_mode
# Each half has a KV head, and whole blocks of every row. By layers, each device gets one of each kind.
MODELS = {
    "experts": replace(ALL_PRESETS["qwen3moe-tiny"], layers=4, experts=8, expert_width=256),
    "recurrent": replace(ALL_PRESETS["qwen35-35b-tiny"], pattern="RA", heads=16, kv_heads=2, experts=8),
}


@dataclass(frozen=True)
class Split:
    preset: Preset
    mode: int
    on_cpu: str  # a pattern of tensor names


SPLITS = {
    f"{model}-by-{mode}{suffix}": Split(preset, number, pattern)
    for model, preset in MODELS.items()
    for mode, number in MODES.items()
    for suffix, pattern in (("", ""), ("-experts-on-the-cpu", "_exps"))
}


def play_split(split: Split, path: Path, build: Path) -> np.ndarray:
    llama, library = load_binding(build), ggml(build)
    with ExitStack() as stack:
        if (build / "libggml-cuda.so").exists():
            library.ggml_backend_dev_by_name.restype = ctypes.c_void_p
            pair = [library.ggml_backend_dev_by_name(name) for name in (b"CUDA0", b"CUDA1")]
        else:
            pair = [stack.enter_context(remote_device(build)) for _ in range(2)]
        assert all(pair), "there is no second device"
        devices, shares = (ctypes.c_void_p * 3)(*pair), (ctypes.c_float * llama.llama_max_devices())(1, 1)
        loading = {"devices": ctypes.addressof(devices), "tensor_split": shares, "split_mode": split.mode}
        loading |= stack.enter_context(on_cpu(library, split.on_cpu))
        with Chat.load(llama, path, loading) as chat:
            return chat.feed(*EACH_FORM, 1, 1)
