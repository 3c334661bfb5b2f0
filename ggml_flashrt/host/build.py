"""Finding the stock and the patched host, and building them where they are missing or out of date."""

import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir, digest, locked
from ggml_flashrt.errors import UserError
from ggml_flashrt.host import finished
from ggml_flashrt.host.builds import EVERYTHING, SERVER, Builds, Targets
from ggml_flashrt.host.entry import Entry, sources_digest
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.provenance import read_origin
from ggml_flashrt.host.request import BuildRequest
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.host.toolkit import driver_for, find_toolkit

PREBUILT_VARIABLE = "GGML_FLASHRT_BUILD"
# Enough to build a model's graphs and match them. It never computes, so it is compiled the quickest way.
MATCHERS = Targets(stock=(), flashrt=("llama",))
MATCHERS_OPTIONS = (
    "CMAKE_C_FLAGS_RELEASE=-O0 -DNDEBUG",
    "CMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
    *(f"GGML_{part}=OFF" for part in ("NATIVE", "OPENMP", "LLAMAFILE", "CPU_REPACK", "RPC")),
    "LLAMA_OPENSSL=OFF",
    "FLASHRT_PRECOMPILE=ON",
)


def prebuilt_folder() -> str | Path | None:
    return os.environ.get(PREBUILT_VARIABLE) or (layout.PREBUILT if layout.PREBUILT.is_dir() else None)


def ensure_builds(request: BuildRequest | None = None, targets: Targets = EVERYTHING) -> Builds:
    """The prebuilt builds where there are any, or else those of the cache. Finished ones are only read."""
    request = request or BuildRequest()
    if folder := prebuilt_folder():
        return _prebuilt(request, folder)
    return _find_finished(request, targets) or _build(request, targets)


def ensure_matchers(request: BuildRequest) -> Builds:
    """Builds whose `flashrt` has libllama and the probe: finished ones, or else the quickest that can be made."""
    if folder := prebuilt_folder():
        return _prebuilt(request, folder)
    on_cpu = BuildRequest(cpu=True, source=request.source)
    server = Targets(stock=(), flashrt=SERVER.flashrt)
    found = _find_finished(request, server) or _find_finished(on_cpu, server)
    return found or ensure_builds(replace(on_cpu, cmake=MATCHERS_OPTIONS), MATCHERS)


def update_builds(request: BuildRequest, targets: Targets = EVERYTHING) -> Builds:
    """As `ensure_builds`, but also take up what has changed on the machine: compilers, toolkits and libraries."""
    if folder := prebuilt_folder():
        return _prebuilt(request, folder)
    return _build(request, targets)


def compile_overlay(request: BuildRequest) -> Path:
    """Compile our own code and the host's patched CUDA file, and none of the host's kernels. Returns the overlay."""
    if not request.cuda_archs():
        raise UserError("the overlay is CUDA code and no GPU was found; name an architecture with --arch.")
    with _open_entry(request) as entry:
        return entry.build_overlay()


def _prebuilt(request: BuildRequest, folder: str | Path) -> Builds:
    if replace(request, portable=False) != BuildRequest():
        raise UserError(
            f"--cpu, --arch, --source and --cmake cannot change the prebuilt builds in {folder}; "
            f"leave them out, or work in a checkout without {PREBUILT_VARIABLE}."
        )
    builds = Builds(Path(folder).resolve())
    for needed in (builds.stock / "libllama.so", builds.flashrt / "libllama.so", builds.probe):
        if not needed.exists():
            raise UserError(f"{needed} is missing; set {PREBUILT_VARIABLE} to a folder that holds stock/ and flashrt/.")
    if _elf_machine(builds.probe) not in (None, _elf_machine(Path("/proc/self/exe"))):
        raise UserError(
            f"the builds in {folder} are for another kind of CPU; make them on a machine with {platform.machine()}."
        )
    return builds


def _elf_machine(path: Path) -> bytes | None:
    with path.open("rb") as file:
        header = file.read(20)
    return header[18:] if header.startswith(b"\x7fELF") else None


def _find_finished(request: BuildRequest, targets: Targets) -> Builds | None:
    """Entries of one name differ in their toolkit, among other things. The one that was built last wins."""
    sources, archs = sources_digest(request), request.cuda_archs()
    roots = (cache_dir() / "builds").glob(f"{_name(request, archs)}-*")
    for root in sorted(roots, key=lambda root: root.stat().st_mtime_ns, reverse=True):
        record = finished.read_finished(root)
        if record is None or record.sources != sources or (request.for_elsewhere and not record.portable):
            continue
        if record.targets.covers(targets) and record.runs_here(root) and _suits_driver(Builds(root), archs):
            return Builds(root)
    return None


def _suits_driver(builds: Builds, archs: Sequence[str]) -> bool:
    """A cache may come from another machine, as in a container's image."""
    cuda, driver = read_origin(builds.flashrt).cuda, driver_for(archs)
    return not (cuda and driver) or int(cuda.partition(".")[0]) <= driver[0]


def _build(request: BuildRequest, targets: Targets) -> Builds:
    with _open_entry(request) as entry:
        builds = entry.build(targets)
    # After an edit during the build, the binaries may match neither the old sources nor the new.
    return builds if entry.sources == sources_digest(request) else _build(request, targets)


def _name(request: BuildRequest, archs: Sequence[str]) -> str:
    return f"{_commit(request)}-{'sm' + '_'.join(archs) if archs else 'cpu'}"


def _commit(request: BuildRequest) -> str:
    return "custom" if request.source else read_pin().commit


@contextmanager
def _open_entry(request: BuildRequest) -> Iterator[Entry]:
    archs, options = request.cuda_archs(), request.cmake_options()
    if request.source and not (request.source / "ggml/CMakeLists.txt").is_file():
        raise UserError(f"{request.source} has no ggml/CMakeLists.txt; give --source the top folder of llama.cpp.")
    toolkit = find_toolkit(archs) if archs else None
    host = request.source.resolve() if request.source else sdist_dir() / read_pin().tree
    root = cache_dir() / "builds" / f"{_name(request, archs)}-{digest(host, toolkit, *options.items())[:8]}"
    with locked(root), tempfile.TemporaryDirectory() as scratch:
        yield Entry(root, request, host, _commit(request), archs, toolkit, Path(scratch))
