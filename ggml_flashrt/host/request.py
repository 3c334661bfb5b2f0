"""Which host to build."""

from dataclasses import dataclass
from pathlib import Path

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.driver import installed_gpus

# CMake options that the build sets itself, and what to give instead.
RESERVED = {
    "BUILD_SHARED_LIBS": "leave it out, as the overlay is a shared library",
    "CMAKE_CUDA_ARCHITECTURES": "use --arch",
    "CMAKE_CUDA_COMPILER": "name the toolkit in CUDA_HOME",
    "CUDAToolkit_ROOT": "name the toolkit in CUDA_HOME",
    "FLASHRT_HOST_DIR": "use --source",
    "GGML_CUDA": "use --cpu or --arch",
    "GGML_CUDA_FLASHRT": "leave it out, as stock must not have the overlay",
}


@dataclass(frozen=True)
class BuildRequest:
    """The default is the pinned host, for this machine's GPUs or else for its CPU."""

    cpu: bool = False
    archs: tuple[str, ...] = ()
    source: Path | None = None
    cmake: tuple[str, ...] = ()  # the user's options, each NAME=VALUE
    portable: bool = False  # as with `archs`, the builds must run on another machine

    def cuda_archs(self) -> list[str]:
        if self.cpu and self.archs:
            raise UserError("--cpu and --arch contradict each other; give one of them.")
        return [] if self.cpu else sorted(set(self.archs or [gpu.arch for gpu in installed_gpus()]))

    @property
    def for_elsewhere(self) -> bool:
        return self.portable or bool(self.archs)

    def cmake_options(self) -> dict[str, str]:
        options = dict(option.split("=", 1) for option in self.cmake)
        for name in sorted(options.keys() & RESERVED.keys()):
            raise UserError(f"--cmake cannot set {name}; {RESERVED[name]}.")
        return dict(sorted(options.items()))
