"""Calling a function in a fresh process, since a process can hold only one build, and a crash must not end a check."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from ggml_flashrt.errors import UserError
from ggml_flashrt.host.rig import Rig, describe_exit

Result = TypeVar("Result")


@dataclass(frozen=True)
class Finished(Generic[Result]):
    result: Result
    log: str


class ProcessFailed(Exception):
    def __init__(self, status: int, log: str) -> None:
        super().__init__(describe_exit(status, log))
        self.status = status
        self.log = log


def python_path() -> dict[str, str]:
    """The setting with which a child imports what this process does."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)}


def call_in_process(
    rig: Rig, build: Path, function: Callable[[Path], Result], switches: Mapping[str, str]
) -> Finished[Result]:
    """Call `function(build)` in the environment of `build`. A failure becomes a message for the user."""
    try:
        done = call_in_environment(rig.environment(build, switches), partial(function, build))
    except ProcessFailed as failure:
        rig.show(failure.log)
        raise UserError(f"the {build.name} build failed: {failure}; try -v.") from failure
    rig.show(done.log)
    return done


def call_in_environment(environment: Mapping[str, str], function: Callable[[], Result]) -> Finished[Result]:
    """Call `function`, which must be picklable, or raise ProcessFailed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps(function))
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, folder],
            env={**environment, **python_path()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            raise ProcessFailed(done.returncode, done.stderr)
        return Finished(pickle.loads(Path(folder, "result").read_bytes()), done.stderr)


def _main(folder: Path) -> None:
    function = pickle.loads((folder / "call").read_bytes())
    try:
        (folder / "result").write_bytes(pickle.dumps(function()))
    except UserError as error:
        sys.exit(f"error: {error.message}")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
