"""Running the outside programs that a build needs."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ggml_flashrt.errors import UserError

Command = Sequence[str | Path]


def require(program: str, package: str) -> str:
    """The path of `program`, which the Debian package `package` provides."""
    path = shutil.which(program)
    if path is None:
        raise UserError(f"{program} is not installed; install it (on Debian or Ubuntu: apt-get install {package}).")
    return path


def prepend_path(variable: str, folder: Path) -> dict[str, str]:
    """The setting that puts `folder` first on the search path in `variable`."""
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def cause(output: str) -> str:
    """The one line of a failed program's output that best says why it failed."""
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    for pattern in ("No space left on device", "out of memory", r"error\b|GGML_ASSERT", "fail"):
        for index, line in enumerate(lines):
            if re.search(pattern, line, re.IGNORECASE):
                # CMake ends its first line with a colon and gives the reason on the next.
                return " ".join(lines[index : index + 1 + line.endswith(":")]).rstrip(".")
    return lines[-1].rstrip(".") if lines else "it printed nothing"


def failure(what: str, output: str, fix: str) -> UserError:
    reason = cause(output)
    if "No space left on device" in reason:
        return UserError(f"{what}: the disk is full; free some space or set GGML_FLASHRT_CACHE to another disk.")
    return UserError(f"{what}: {reason}; {fix}.")


def cmake_program() -> Path:
    import cmake  # here, because a bundle runs without it

    return Path(cmake.CMAKE_BIN_DIR, "cmake")


def run(command: Command, env: Mapping[str, str] | None = None) -> subprocess.CompletedProcess[str]:
    """Run `command` with no input, and with all its output in `stdout`."""
    return subprocess.run(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )


def run_quietly(command: Command, what: str, fix: str, env: Mapping[str, str] | None = None) -> str:
    """Run `command` and return its output. A failure becomes the line "`what`: cause; `fix`"."""
    done = run(command, env)
    if done.returncode != 0:
        raise failure(what, done.stdout, fix)
    return done.stdout


def pip(arguments: Command, what: str) -> None:
    run_quietly([sys.executable, "-m", "pip", *arguments], what, "check the network and pip's index, then try again")
