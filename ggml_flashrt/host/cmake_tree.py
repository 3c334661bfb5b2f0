"""Driving CMake on the project's CMakeLists.txt."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir
from ggml_flashrt.console import notice
from ggml_flashrt.host.tools import failure, prepend_path, require, run_quietly

STEP = re.compile(r"\[\d+/\d+\] |ninja: |FAILED: ")
# Steps that run, and talk, even when everything is up to date.
IDLE_STEP = re.compile(r"no work to do|Re-checking globbed|Provisioning UI assets")


def host_options(source: Path, commit: str, archs: Sequence[str], toolkit: Path | None) -> dict[str, str]:
    """The options that the stock and the patched build share."""
    options = {
        "FLASHRT_HOST_DIR": str(source),
        "LLAMA_BUILD_COMMIT": commit,
        "LLAMA_BUILD_NUMBER": "0",
        "GGML_CCACHE": "OFF",
        # The programs are copied out of the build tree, and find their libraries beside them.
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": "$ORIGIN",
        # Without this, a kernel edit would link every program again.
        "CMAKE_LINK_DEPENDS_NO_SHARED": "ON",
    }
    if toolkit is not None:
        options |= {
            "GGML_CUDA": "ON",
            "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{arch}-real" for arch in archs),
            "CUDAToolkit_ROOT": str(toolkit),
            "CMAKE_CUDA_COMPILER": str(toolkit / "bin/nvcc"),
            "CMAKE_INSTALL_RPATH": f"$ORIGIN;{toolkit / 'lib64'}",
        }
    return options


class CMakeTree:
    """The build tree `work` of one cache entry."""

    def __init__(self, entry: Path, toolkit: Path | None) -> None:
        # Imported here because a bundle runs without them.
        import cmake
        import ninja

        self.work = entry / "work"
        self._cmake = Path(cmake.CMAKE_BIN_DIR, "cmake")
        self.tool_options = {"CMAKE_MAKE_PROGRAM": str(Path(ninja.BIN_DIR, "ninja"))}
        if shutil.which("ccache"):
            self.tool_options |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("C", "CXX", "CUDA")}
        # Paths relative to the entry let different entries share objects.
        self._environment = os.environ | {
            "CCACHE_DIR": str(cache_dir() / "ccache"),
            "CCACHE_BASEDIR": str(entry),
            "CCACHE_NOHASHDIR": "1",
        }
        if toolkit is not None:
            # CMake takes the toolkit's link folders from nvcc's output, and loses them if the path has a space.
            self._environment |= prepend_path("LIBRARY_PATH", toolkit / "lib64")

    def configure(self, options: Mapping[str, str]) -> None:
        """Configure from an empty CMake cache, so that no earlier option lingers. Objects are kept."""
        require("c++", "build-essential")
        definitions = [f"-D{name}={value}" for name, value in {**options, **self.tool_options}.items()]
        run_quietly(
            [self._cmake, "--fresh", "-S", layout.CMAKE_LISTS.parent, "-B", self.work, "-G", "Ninja", *definitions],
            "CMake could not configure the host",
            f"see the logs in {self.work / 'CMakeFiles'}",
            self._environment,
        )

    def build(self, targets: Sequence[str]) -> None:
        """Build `targets`, passing on progress and compiler messages."""
        messages = []
        idle = False
        with subprocess.Popen(
            [self._cmake, "--build", self.work, "--target", *targets],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                if STEP.match(line):
                    idle = bool(IDLE_STEP.search(line))
                if not idle:
                    notice(line.rstrip())
                if not line.startswith("["):
                    messages.append(line)
        if process.returncode != 0:
            raise failure("the build failed", "".join(messages), "mend that and run the command again to resume")
