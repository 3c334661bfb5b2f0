"""Driving CMake on the project's CMakeLists.txt."""

import json
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ggml_flashrt import layout
from ggml_flashrt.cache import cache_dir
from ggml_flashrt.console import notice
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.build_progress import BuildProgress
from ggml_flashrt.host.cmake_options import is_on
from ggml_flashrt.host.toolkit import library_folder
from ggml_flashrt.host.tools import cmake_program, failure, prepend_path, require, run

STEP = re.compile(r"\[(\d+)/(\d+)\] (Building)?")
COMPILER_VARIABLES = ("CC", "CXX", "CUDAHOSTCXX", "CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS")
UNSUPPORTED_COMPILER = re.compile(r"unsupported (?:GNU|clang) version! (.+?) ?[!.] The nvcc flag")
# Parts that the host leaves out in silence: their options, the macro that shows that they were found, and the cure.
OPTIONAL_PARTS = (
    (("LLAMA_OPENSSL",), "CPPHTTPLIB_OPENSSL_SUPPORT", "TLS, and so -hf, is left out; install libssl-dev"),
    (
        ("GGML_CUDA", "GGML_CUDA_NCCL"),
        "GGML_USE_NCCL",
        "NCCL, which only speeds up several GPUs, is left out; install libnccl-dev",
    ),
)


class CMakeTree:
    """The build tree `work` of one cache entry."""

    def __init__(self, entry: Path, toolkit: Path | None, users_options: Collection[str] = ()) -> None:
        import ninja  # here, because a bundle runs without it

        self.work = entry / "work"
        self.binaries = self.work / "bin"
        self._commands = self.work / "compile_commands.json"
        self._users_options = users_options
        self.compiler_settings = {name: os.environ[name] for name in COMPILER_VARIABLES if os.environ.get(name)}
        self.tool_options = {"CMAKE_MAKE_PROGRAM": str(Path(ninja.BIN_DIR, "ninja"))}
        if shutil.which("ccache"):
            self.tool_options |= {f"CMAKE_{language}_COMPILER_LAUNCHER": "ccache" for language in ("C", "CXX", "CUDA")}
        self._environment = os.environ | {
            "NINJA_STATUS": "[%f/%t] ",
            "CCACHE_DIR": str(cache_dir() / "ccache"),
            # Paths relative to the entry let different entries share objects.
            "CCACHE_BASEDIR": str(entry),
            "CCACHE_NOHASHDIR": "1",
        }
        if toolkit is not None:
            # CMake takes the toolkit's link folders from nvcc's output, and loses them if the path has a space.
            self._environment |= prepend_path("LIBRARY_PATH", library_folder(toolkit))

    def configure(self, options: Mapping[str, str]) -> None:
        """Configure from an empty CMake cache, so that no earlier option lingers. Objects are kept."""
        if "CXX" not in self.compiler_settings:
            require("c++", "build-essential")
        definitions = [f"-D{name}={value}" for name, value in {**self.tool_options, **options}.items()]
        folders = [f"-S{layout.CMAKE_LISTS.parent}", f"-B{self.work}"]
        done = run([cmake_program(), "--fresh", "-GNinja", *folders, *definitions], self._environment)
        if done.returncode != 0:
            if limit := UNSUPPORTED_COMPILER.search(" ".join(done.stdout.split())):
                raise UserError(f"nvcc refuses the C++ compiler ({limit[1]}); name an older one in CUDAHOSTCXX.")
            raise failure("CMake could not configure the host", done.stdout, f"see {self.work / 'CMakeFiles'}")
        for name in done.stdout.partition("variables were not used by the project:")[2].split():
            if name in self._users_options:
                raise UserError(f"this build of llama.cpp has no CMake option {name}; correct or drop that --cmake.")

    def cached_options(self) -> dict[str, str]:
        return dict(re.findall(r"^(\w+):\w+=(.*)$", (self.work / "CMakeCache.txt").read_text(), re.MULTILINE))

    def lacking_parts(self) -> list[str]:
        """A line for each part that is turned on, and that the last configuration did not find."""
        if not (self._commands.exists() and (self.work / "CMakeCache.txt").exists()):
            return []
        options, commands = self.cached_options(), self._commands.read_text()
        return [
            f"{line}, then run the build command."
            for names, macro, line in OPTIONAL_PARTS
            if all(is_on(options.get(name, "")) for name in names) and f"-D{macro}" not in commands
        ]

    def own_objects(self) -> list[str]:
        """The objects of all our own sources, as ninja names them."""
        sources = {Path(command["file"]) for command in json.loads(self._commands.read_bytes())}
        return sorted(f"{path}^" for path in sources if any(map(path.is_relative_to, layout.native_sources())))

    def build(self, targets: Sequence[str], label: str, warnings: bool = False) -> None:
        """Build `targets`, passing on progress, errors and perhaps the compilers' warnings."""
        progress = BuildProgress(label)
        errors: list[str] = []
        warning = failing = False
        with subprocess.Popen(
            [cmake_program(), "--build", self.work, "--target", *targets],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                if step := STEP.match(line):
                    progress.update(int(step[1]), int(step[2]))
                    warning, failing = warnings and bool(step[3]), False
                    continue
                failing |= line.startswith(("FAILED: ", "ninja: error", "ninja: fatal"))
                if failing:
                    errors.append(line)
                if failing or warning:
                    notice(line.rstrip())
        if process.returncode != 0:
            raise failure("the build failed", "".join(errors), "mend that and run the command again to resume")
