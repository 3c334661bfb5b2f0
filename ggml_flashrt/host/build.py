"""Building the stock and the patched host.

A cache entry holds `source`, one CMake tree `work`, and the results `stock` and `flashrt`. The two builds share
every object that the patches leave alone. Each step leaves a stamp, so a finished step is skipped and an
interrupted one runs again.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir, locked
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.builds import PROGRAMS, Builds
from ggml_flashrt.host.cmake_tree import CMakeTree, host_options
from ggml_flashrt.host.driver import installed_gpus
from ggml_flashrt.host.mirror import fingerprint, list_files, mirror
from ggml_flashrt.host.patches import apply_patches, host_patches
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.provenance import Origin, overlay_sha256, write_origin
from ggml_flashrt.host.source import sdist_dir
from ggml_flashrt.host.toolkit import find_toolkit, toolkit_version

PREBUILT_VARIABLE = "GGML_FLASHRT_BUILD"
HOOKED_OBJECT = "host/ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir/ggml-cuda.cu.o"


@dataclass(frozen=True)
class BuildRequest:
    """Which host to build. The default is the pinned one, for this machine's GPUs or else for its CPU."""

    cpu: bool = False
    archs: tuple[str, ...] = ()
    source: Path | None = None

    def cuda_archs(self) -> list[str]:
        if self.cpu and self.archs:
            raise UserError("--cpu and --arch contradict each other; give one of them.")
        return [] if self.cpu else sorted(set(self.archs or [gpu.arch for gpu in installed_gpus()]))


def prebuilt_folder() -> str | Path | None:
    return os.environ.get(PREBUILT_VARIABLE) or (layout.PREBUILT if layout.PREBUILT.is_dir() else None)


def ensure_builds(request: BuildRequest | None = None) -> Builds:
    """The prebuilt builds where there are any, or else those of the cache, brought up to date."""
    request = request or BuildRequest()
    folder = prebuilt_folder()
    if folder is None:
        with _open_entry(request) as entry:
            builds = entry.build_both()
        # After an edit during the build, the binaries may match neither the old sources nor the new.
        return ensure_builds(request) if entry.was_edited() else builds
    if request != BuildRequest():
        raise UserError(
            f"--cpu, --arch and --source cannot change the prebuilt builds in {folder}; "
            f"leave them out, or work in a checkout without {PREBUILT_VARIABLE}."
        )
    builds = Builds(Path(folder).resolve())
    for needed in (builds.stock / "libllama.so", builds.flashrt / "libllama.so", builds.probe):
        if not needed.exists():
            raise UserError(f"{needed} is missing; set {PREBUILT_VARIABLE} to a folder that holds stock/ and flashrt/.")
    return builds


def compile_overlay(request: BuildRequest) -> None:
    """Compile the overlay and the host's patched CUDA file, and none of the host's other kernels."""
    if not request.cuda_archs():
        raise UserError("the overlay is CUDA code and no GPU was found; name an architecture with --arch.")
    with _open_entry(request) as entry:
        entry.build_patched([HOOKED_OBJECT, "ggml-flashrt"])


@contextmanager
def _open_entry(request: BuildRequest) -> Iterator["_Entry"]:
    pin = read_pin()
    archs = request.cuda_archs()
    if request.source is None:
        origin, commit = sdist_dir() / pin.tree, pin.commit
    else:
        origin, commit = request.source.resolve(), "custom"
        if not (origin / "ggml/CMakeLists.txt").is_file():
            raise UserError(f"{origin} has no ggml/CMakeLists.txt; give --source the top folder of llama.cpp.")
    toolkit = find_toolkit() if archs else None
    target = "sm" + "_".join(archs) if archs else "cpu"
    root = cache_dir() / "builds" / f"{commit}-{target}-{_digest(origin, toolkit)[:8]}"
    with locked(root), tempfile.TemporaryDirectory() as scratch:
        yield _Entry(root, origin, commit, archs, toolkit, Path(scratch))


class _Entry:
    def __init__(
        self, root: Path, host: Path, commit: str, archs: Sequence[str], toolkit: Path | None, scratch: Path
    ) -> None:
        self._root = root
        self._options = host_options(root / "source", commit, archs, toolkit)
        self._tree = CMakeTree(root, toolkit)
        self._pristine = list_files(host)
        # Applied first, so that a bad patch is reported before the long stock build.
        patches = host_patches()
        self._patched = apply_patches(self._pristine, patches, scratch)
        self._pristine_state = fingerprint(self._pristine)
        self._patched_state = _digest(self._pristine_state, [patch.read_bytes() for patch in patches])
        self._cmake_lists = layout.CMAKE_LISTS.read_bytes()
        self._origin = Origin(commit, toolkit_version(toolkit) if toolkit else None, overlay_sha256(patches))

    def build_both(self) -> Builds:
        builds = Builds(self._root)
        self._step("stock", _digest(self._pristine_state, self._options, self._cmake_lists), self._build_stock)
        self.build_patched([*PROGRAMS, "flashrt-probe"])
        write_origin(self._tree.work / "bin", self._origin)
        mirror(list_files(self._tree.work / "bin"), builds.flashrt)
        return builds

    def was_edited(self) -> bool:
        """Whether the overlay or the patches have changed since the entry was opened."""
        return overlay_sha256(host_patches()) != self._origin.overlay_sha256

    def build_patched(self, targets: Sequence[str]) -> None:
        self._step("source", self._patched_state, lambda: mirror(self._patched, self._root / "source"))
        self._build({**self._options, "GGML_CUDA_FLASHRT": str(layout.CSRC)}, targets)

    def _build_stock(self) -> None:
        notice(f"Building stock llama.cpp in {self._root}")
        self._step("source", self._pristine_state, lambda: mirror(self._pristine, self._root / "source"))
        self._build(self._options, PROGRAMS)
        # An earlier patched build may have left the overlay and the probe in the tree.
        files = {name: path for name, path in list_files(self._tree.work / "bin").items() if "flashrt" not in name.name}
        mirror(files, Builds(self._root).stock)

    def _build(self, options: Mapping[str, str], targets: Sequence[str]) -> None:
        state = _digest(options, self._tree.tool_options, layout.CMAKE_LISTS, self._cmake_lists)
        self._step("work", state, lambda: self._tree.configure(options))
        self._tree.build(targets)

    def _step(self, folder: str, state: str, action: Callable[[], None]) -> None:
        """Run `action`, which fills `folder`, unless it last finished with the same `state`."""
        stamp = self._root / f"{folder}.stamp"
        if (self._root / folder).is_dir() and stamp.exists() and stamp.read_text() == state:
            return
        stamp.unlink(missing_ok=True)
        action()
        stamp.write_text(state)


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()
