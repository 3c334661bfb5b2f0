"""Building one cache entry.

It holds `source`, one CMake tree `work`, and the results `stock` and `flashrt`. The two builds share every object
that the patches leave alone. Each step leaves a stamp, so a finished step is skipped and an interrupted one runs again.
"""

import hashlib
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import digest
from ggml_flashrt.console import notice
from ggml_flashrt.host import finished
from ggml_flashrt.host.builds import Builds, Targets
from ggml_flashrt.host.cmake_options import FIXED_OPTIONS, host_options, is_on
from ggml_flashrt.host.cmake_tree import CMakeTree
from ggml_flashrt.host.mirror import Listing, fingerprint, list_files, mirror
from ggml_flashrt.host.patches import apply_patches, host_patches
from ggml_flashrt.host.pin import read_pin
from ggml_flashrt.host.provenance import Origin, overlay_sha256, write_origin
from ggml_flashrt.host.request import BuildRequest
from ggml_flashrt.host.toolkit import toolkit_version
from ggml_flashrt.host.web_ui import WebUi

HOOKED_OBJECT = "host/ggml/src/ggml-cuda/CMakeFiles/ggml-cuda.dir/ggml-cuda.cu.o"
OVERLAY = "ggml-flashrt"


def sources_digest(request: BuildRequest) -> str:
    """What the builds are made from, wherever the project is installed."""
    native = [path for folder in layout.native_sources() for _name, path in sorted(list_files(folder).items())]
    # An editor's lock file is a link to nothing.
    files = [path for path in (layout.CMAKE_LISTS, *host_patches(), *native) if path.is_file()]
    ours = [(path.name, hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]
    host = fingerprint(list_files(request.source)) if request.source else read_pin()
    return digest(ours, host, FIXED_OPTIONS, request.cmake_options())


class Entry:
    def __init__(
        self,
        root: Path,
        request: BuildRequest,
        host: Path,
        commit: str,
        archs: Sequence[str],
        toolkit: Path | None,
        scratch: Path,
    ) -> None:
        self.sources = sources_digest(request)
        self._root = root
        self._portable = request.for_elsewhere
        self._toolkit = toolkit
        self._options = host_options(root / "source", commit, archs, toolkit, request)
        self._tree = CMakeTree(root, toolkit, request.cmake_options())
        self._ui = WebUi(host, request.cmake_options())
        self._pristine = list_files(host)
        patches = host_patches()
        self._patched = apply_patches(self._pristine, patches, scratch)
        self._pristine_state = fingerprint(self._pristine)
        self._patched_state = digest(self._pristine_state, [patch.read_bytes() for patch in patches])
        self._cmake_state = digest(self._options, self._tree.compiler_settings, layout.CMAKE_LISTS.read_bytes())
        self._origin = Origin(commit, toolkit_version(toolkit) if toolkit else None, overlay_sha256(patches))

    def build(self, wanted: Targets) -> Builds:
        """Build `wanted`, and keep up to date whatever was wanted before."""
        builds = Builds(self._root)
        targets = wanted | self._earlier_targets()
        # The patched build comes first, so that a fault in our code or a patch shows before the long part.
        self._compile_own_code()
        lacking = self._tree.lacking_parts()
        for line in [*lacking, *(self._ui.provide() if "llama-server" in targets.flashrt else [])]:
            notice(line)
        state = digest(self._cmake_state, lacking, self._ui.state())
        # While only programs are added, other commands go on using the builds.
        self._step("flashrt", digest(state, self.sources), self._withdraw_record)

        self._switch_to_patched()
        self._tree.build([*targets.flashrt, "flashrt-probe"], "Building llama.cpp with FlashRT")
        write_origin(self._tree.binaries, self._origin)
        mirror(list_files(self._tree.binaries), builds.flashrt)
        if targets.stock:
            stock_state = digest(state, self._pristine_state, targets.stock)
            if not self._has_all_of(builds.stock):
                (self._root / "stock.stamp").unlink(missing_ok=True)
            self._step("stock", stock_state, lambda: self._build_stock(targets.stock))
        self._record(builds, targets)
        return builds

    def build_overlay(self) -> Path:
        self._compile_own_code()
        return self._tree.binaries / f"lib{OVERLAY}.so"

    def _earlier_targets(self) -> Targets:
        record = finished.read_finished(self._root)
        return record.targets if record else Targets((), ())

    def _has_all_of(self, folder: Path) -> bool:
        record = finished.read_finished(self._root)
        paths = [self._root / name for name in record.files] if record else []
        return all(path.exists() for path in paths if path.parent == folder)

    def _withdraw_record(self) -> None:
        if record := finished.read_finished(self._root):
            finished.write_finished(self._root, replace(record, sources=""))

    def _compile_own_code(self) -> None:
        if self._tree.lacking_parts():  # look for them again
            (self._root / "work.stamp").unlink(missing_ok=True)
        self._switch_to_patched()
        cuda = [HOOKED_OBJECT, OVERLAY] if self._toolkit else []
        self._tree.build([*self._tree.own_objects(), *cuda], "Compiling FlashRT", warnings=True)

    def _build_stock(self, targets: Sequence[str]) -> None:
        self._switch("stock", self._pristine, self._pristine_state, self._options)
        self._tree.build(targets, "Building stock llama.cpp")
        mirror(list_files(self._tree.binaries), Builds(self._root).stock)

    def _switch_to_patched(self) -> None:
        options = {**self._options, "GGML_CUDA_FLASHRT": str(layout.CSRC)}
        self._switch("flashrt", self._patched, self._patched_state, options)

    def _switch(self, side: str, files: Listing, state: str, options: Mapping[str, str]) -> None:
        """Make the tree that of one side. It keeps no binary of the other, which may have more programs."""
        source = {**self._ui.files(), **files}
        self._step("source", digest(state, self._ui.state()), lambda: mirror(source, self._root / "source"))
        work_state = digest(options, self._cmake_state, self._tree.tool_options, layout.CMAKE_LISTS)
        self._step("work", work_state, lambda: self._tree.configure(options))
        self._step("work/bin", side, self._empty_binaries)

    def _empty_binaries(self) -> None:
        shutil.rmtree(self._tree.binaries, ignore_errors=True)
        self._tree.binaries.mkdir()

    def _record(self, builds: Builds, targets: Targets) -> None:
        folders = (builds.stock, builds.flashrt)
        record = finished.Finished(
            sources=self.sources,
            toolkit=str(self._toolkit) if self._toolkit else None,
            instructions=finished.cpu_instructions() if is_on(self._options["GGML_NATIVE"]) else [],
            portable=self._portable,
            stock=list(targets.stock),
            flashrt=list(targets.flashrt),
            files=[str(folder.name / name) for folder in folders for name in sorted(list_files(folder))],
        )
        finished.write_finished(self._root, record)

    def _step(self, folder: str, state: str, action: Callable[[], None]) -> None:
        """Run `action`, which fills `folder`, unless it last finished with the same `state`."""
        stamp = self._root / f"{folder}.stamp"
        if (self._root / folder).is_dir() and stamp.exists() and stamp.read_text() == state:
            return
        stamp.unlink(missing_ok=True)
        action()
        stamp.write_text(state)
