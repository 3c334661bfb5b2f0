"""The CMake options that the stock and the patched build share. docs/building.md lists where they leave upstream's."""

from collections.abc import Sequence
from pathlib import Path

from ggml_flashrt.cache import digest
from ggml_flashrt.host.finished import cpu_instructions
from ggml_flashrt.host.request import BuildRequest
from ggml_flashrt.host.toolkit import library_folder, nvcc_program

FIXED_OPTIONS = {
    "LLAMA_BUILD_NUMBER": "0",
    "GGML_CCACHE": "OFF",
    "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
    # The programs are copied out of the build tree, and find their libraries beside them.
    "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
    "CMAKE_INSTALL_RPATH": "$ORIGIN",
    # Without this, a kernel edit would link every program again.
    "CMAKE_LINK_DEPENDS_NO_SHARED": "ON",
}


def host_options(
    source: Path, commit: str, archs: Sequence[str], toolkit: Path | None, request: BuildRequest | None = None
) -> dict[str, str]:
    request = request or BuildRequest()
    options = FIXED_OPTIONS | {
        "FLASHRT_HOST_DIR": str(source),
        "LLAMA_BUILD_COMMIT": commit,
        "GGML_NATIVE": "OFF" if request.for_elsewhere else "ON",
    }
    if toolkit is not None:
        options |= {
            "GGML_CUDA": "ON",
            "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{arch}-real" for arch in archs),
            "CUDAToolkit_ROOT": str(toolkit),
            "CMAKE_CUDA_COMPILER": str(nvcc_program(toolkit)),
            "CMAKE_INSTALL_RPATH": f"$ORIGIN;{library_folder(toolkit)}",
        }
        if request.for_elsewhere:
            options["GGML_CUDA_NCCL"] = "OFF"
    options |= request.cmake_options()
    if is_on(options["GGML_NATIVE"]):
        options["FLASHRT_CPU"] = digest(cpu_instructions())[:8]
    return options


def is_on(value: str) -> bool:
    return value.upper() in ("1", "ON", "TRUE", "Y", "YES")
