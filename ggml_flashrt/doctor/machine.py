"""The toolchain and the GPUs. Looking at them builds and installs nothing."""

import platform
import shutil
from collections.abc import Iterator, Sequence

from ggml_flashrt.host.build import prebuilt_folder
from ggml_flashrt.host.driver import Gpu
from ggml_flashrt.host.matching import LEAST_ARCH
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.toolkit import WHEEL_ROOT, WHEEL_VERSION, is_complete, machine_toolkit, wheel_folder
from ggml_flashrt.host.tools import require

BUILD_TOOLS = {"c++": "build-essential", "patch": "patch"}  # with their Debian packages


def describe_machine(gpus: Sequence[Gpu]) -> Iterator[tuple[str, str]]:
    yield "Python", platform.python_version()
    yield "host", f"llama.cpp {read_pin().commit}"
    if folder := prebuilt_folder():
        yield "builds", f"prebuilt in {folder}, so no toolchain is needed"
    else:
        for program in BUILD_TOOLS:
            yield program, shutil.which(program) or "missing"
        yield "ccache", shutil.which("ccache") or "missing; it is optional"
        yield "CUDA toolkit", _describe_toolkit()
    for number, gpu in enumerate(gpus):
        verdict = "" if int(gpu.arch) >= LEAST_ARCH else f"; windows need sm_{LEAST_ARCH} or later"
        yield f"GPU {number}", f"{describe_gpu(int(gpu.arch), gpu.sm_count, gpu.shared_bytes)}{verdict}"
    if not gpus:
        yield "GPU", "none found, so no window can run here"


def describe_gpu(arch: int, sm_count: int, shared_bytes: int) -> str:
    return f"sm_{arch}, {sm_count} SMs, {shared_bytes >> 10} KiB of shared memory a block"


def require_toolchain() -> None:
    if not prebuilt_folder():
        for program, package in BUILD_TOOLS.items():
            require(program, package)


def _describe_toolkit() -> str:
    for root in (machine_toolkit(), wheel_folder() / WHEEL_ROOT):
        if root and is_complete(root):
            return str(root)
    return f"no complete one; the first CUDA build installs NVIDIA's {WHEEL_VERSION} wheels"
