"""A CUDA toolkit that can build the host: the machine's own, or one made from NVIDIA's wheels."""

import os
import re
import shutil
from pathlib import Path

from ggml_flashrt.cache import cache_dir, locked, staged_folder
from ggml_flashrt.console import notice
from ggml_flashrt.host.tools import pip, require, run_quietly

WHEEL_VERSION = "13.0.2"
WHEEL_PARTS = "nvcc,cublas,cudart,cccl,crt,nvvm,nvml"
WHEEL_ROOT = Path("nvidia/cu13")
LIBRARIES = ("libcudart.so", "libcublas.so", "libcublasLt.so")
NEEDED = (
    "bin/nvcc",
    "include/cuda.h",
    "include/cublas_v2.h",
    "include/nvml.h",
    "lib64/stubs/libcuda.so",
    *(f"lib64/{library}" for library in LIBRARIES),
)
CUDA_ERROR_STUB_LIBRARY = 34


def is_complete(root: Path) -> bool:
    return all((root / part).exists() for part in NEEDED)


def find_toolkit() -> Path:
    """The root of a complete toolkit, installed now if need be."""
    return machine_toolkit() or wheel_toolkit()


def machine_toolkit() -> Path | None:
    """The machine's own toolkit, if it is complete. An nvcc on the PATH often comes without cuBLAS."""
    nvcc = shutil.which("nvcc")
    candidates = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda")
    for candidate in candidates:
        if candidate and is_complete(Path(candidate)):
            return Path(candidate).resolve()
    return None


def toolkit_version(root: Path) -> str:
    """The release of a toolkit, such as 13.0."""
    (number,) = re.findall(r"^#define CUDA_VERSION (\d+)", (root / "include/cuda.h").read_text("utf-8"), re.MULTILINE)
    return f"{int(number) // 1000}.{int(number) % 1000 // 10}"


def wheel_folder() -> Path:
    return cache_dir() / f"cuda-{WHEEL_VERSION}"


def wheel_toolkit() -> Path:
    folder = wheel_folder()
    with locked(folder):
        if not is_complete(folder / WHEEL_ROOT):
            notice(f"No complete CUDA toolkit found: installing NVIDIA's {WHEEL_VERSION} wheels (1 GB) in {folder}")
            with staged_folder(folder) as staging:
                requirement = f"cuda-toolkit[{WHEEL_PARTS}]=={WHEEL_VERSION}"
                pip(["install", "--target", staging, requirement], "cannot install the CUDA toolkit")
                complete_wheels(staging / WHEEL_ROOT)
    return folder / WHEEL_ROOT


def complete_wheels(root: Path) -> None:
    """Add what CMake expects of a toolkit and the wheels lack."""
    (root / "lib64").symlink_to("lib")
    for library in LIBRARIES:
        (root / "lib" / library).symlink_to(next((root / "lib").glob(f"{library}.*")).name)
    _build_driver_stub(root / "include/cuda.h", root / "lib/stubs")


def _build_driver_stub(header: Path, folder: Path) -> None:
    """Build a libcuda to link against, in which every call fails as it does in NVIDIA's own stub."""
    text = header.read_text(encoding="utf-8")
    # The header renames calls by macro (cuMemAlloc to cuMemAlloc_v2), and programs link against the new names.
    names = {*re.findall(r"CUresult CUDAAPI (cu\w+)", text), *re.findall(r"\bcu[A-Z]\w+_v\d+\b", text)}
    folder.mkdir()
    source = folder / "libcuda.c"
    source.write_text("".join(f"int {name}(void) {{ return {CUDA_ERROR_STUB_LIBRARY}; }}\n" for name in sorted(names)))
    compiler = require("cc", "build-essential")
    run_quietly(
        [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", folder / "libcuda.so"],
        "cannot compile the CUDA driver stub",
        "check the C compiler",
    )
    (folder / "libcuda.so.1").symlink_to("libcuda.so")
