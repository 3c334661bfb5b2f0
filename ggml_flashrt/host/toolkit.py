"""A CUDA toolkit that suits the GPUs and the driver: the machine's own, or one made from NVIDIA's wheels."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ggml_flashrt.cache import cache_dir, locked, staged_folder
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.driver import cuda_release, driver_cuda, installed_gpus
from ggml_flashrt.host.tools import pip, require, run_quietly

Release = tuple[int, int]

OLDEST_TOOLKIT = (12, 8)  # for bulk copies to shared::cta
OLDEST_DRIVER = (12, 4)  # for the host's compressed kernels
INSTALLS = Path("/usr/local")
WHEEL_VERSION = "13.0.2"
WHEEL_RELEASE = (13, 0)
WHEEL_ARCHS = (75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
WHEEL_PARTS = "nvcc,cublas,cudart,cccl,crt,nvvm,nvml,cupti"
WHEEL_ROOT = Path("nvidia/cu13")
UPDATE_DRIVER = "update the driver to release 580 or later"
LIBRARIES = ("libcudart.so", "libcublas.so", "libcublasLt.so")
NEEDED = ("bin/nvcc", "include/cuda.h", "include/cublas_v2.h", "include/nvml.h")
CUDA_ERROR_STUB_LIBRARY = 34


def library_folder(root: Path) -> Path:
    return root / ("lib64" if (root / "lib64").is_dir() else "lib")


def nvcc_program(root: Path) -> Path:
    """nvcc looks for its settings beside the name that started it, and conda has only a link here."""
    nvcc = root / "bin/nvcc"
    return nvcc.resolve() if nvcc.is_symlink() else nvcc


def is_complete(root: Path) -> bool:
    """An nvcc on the PATH often comes without cuBLAS."""
    libraries = (library_folder(root) / name for name in (*LIBRARIES, "stubs/libcuda.so"))
    return all(path.exists() for path in (*(root / part for part in NEEDED), *libraries))


def driver_for(archs: Sequence[str]) -> Release | None:
    """The CUDA release of the driver that builds for `archs` must suit. It has a say only where such a GPU is."""
    numbers = set(map(_arch_number, archs))
    return driver_cuda() if numbers and any(int(gpu.arch) in numbers for gpu in installed_gpus()) else None


def find_toolkit(archs: Sequence[str] = ()) -> Path:
    """The root of a complete toolkit that builds for `archs`, installed now if need be."""
    numbers, driver = set(map(_arch_number, archs)), driver_for(archs)
    if driver and driver < OLDEST_DRIVER:
        raise UserError(
            f"the NVIDIA driver is for CUDA {_text(driver)}, and the builds need {_text(OLDEST_DRIVER)}; "
            f"{UPDATE_DRIVER}."
        )
    passed_over = []
    for root in _machine_toolkits():
        objection = _objection(_release(root), _nvcc_archs(root) if numbers else (), numbers, driver)
        if objection is None:
            return root
        passed_over.append(f"CUDA {toolkit_version(root)} in {root} {objection}")
    if objection := _objection(WHEEL_RELEASE, WHEEL_ARCHS, numbers, driver):
        reasons = ", and ".join([*passed_over, f"CUDA {_text(WHEEL_RELEASE)}, which can be fetched, {objection}"])
        raise UserError(f"no CUDA toolkit suits: {reasons}; {_cure(numbers)}.")
    for reason in passed_over:
        notice(f"{reason}, so NVIDIA's {WHEEL_VERSION} wheels are used.")
    return wheel_toolkit()


def _arch_number(arch: str) -> int:
    number = int(arch.rstrip("af"))
    # CMake refuses a family, and the host's Blackwell kernels need one GPU's own instructions anyway.
    if arch.endswith("f") or (arch.endswith("a") and number < 90):
        raise UserError(f"llama.cpp cannot be built for sm_{arch} here; give each GPU's number, as in --arch {number}.")
    return number


def _objection(release: Release, known: Collection[int], wanted: Collection[int], driver: Release | None) -> str | None:
    if release < OLDEST_TOOLKIT:
        return f"is older than {_text(OLDEST_TOOLKIT)}"
    if driver and driver[0] < release[0]:
        return f"does not run on this driver for CUDA {_text(driver)}"
    unknown = [f"sm_{number}" for number in sorted(wanted) if number not in known]
    return f"cannot build for {' or '.join(unknown)}" if unknown else None


def _cure(archs: Collection[int]) -> str:
    install = "install a CUDA 12.9 toolkit and name it in CUDA_HOME"
    if min(archs) < min(WHEEL_ARCHS):
        return f"hide the older GPU with CUDA_VISIBLE_DEVICES, or {install}"
    if not set(archs) <= set(WHEEL_ARCHS):
        return "check the number, or name a newer toolkit in CUDA_HOME"
    return f"{UPDATE_DRIVER}, or {install}"


def _nvcc_archs(root: Path) -> set[int]:
    listing = run_quietly([root / "bin/nvcc", "--list-gpu-code"], f"the nvcc in {root} fails", "install it again")
    return {int(number) for number in re.findall(r"sm_(\d+)", listing)}


def machine_toolkit() -> Path | None:
    """The first of the machine's own complete toolkits."""
    return next(_machine_toolkits(), None)


def _machine_toolkits() -> Iterator[Path]:
    nvcc = shutil.which("nvcc")
    named = (os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], INSTALLS / "cuda")
    places = [*map(Path, filter(None, named)), *sorted(INSTALLS.glob("cuda-*"), reverse=True)]
    for place in dict.fromkeys(place.resolve() for place in places):
        # conda keeps the headers in targets/ only.
        if root := next(filter(is_complete, (place, *place.glob("targets/*"))), None):
            yield root


def toolkit_version(root: Path) -> str:
    """The release of a toolkit, such as 13.0."""
    return _text(_release(root))


def _release(root: Path) -> Release:
    (number,) = re.findall(r"^#define CUDA_VERSION (\d+)", (root / "include/cuda.h").read_text("utf-8"), re.MULTILINE)
    return cuda_release(int(number))


def _text(release: Release) -> str:
    return "{}.{}".format(*release)


def wheel_folder() -> Path:
    return cache_dir() / f"cuda-{WHEEL_VERSION}"


def wheel_toolkit() -> Path:
    folder = wheel_folder()
    with locked(folder):
        if not is_complete(folder / WHEEL_ROOT):
            notice(f"Installing NVIDIA's CUDA {WHEEL_VERSION} wheels (1 GB) in {folder}")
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
