"""Calling a function in a fresh process, since a process can hold only one build, and a crash must not end a check."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from ggml_flashrt.checks.rig import Rig, describe_exit
from ggml_flashrt.errors import UserError

Result = TypeVar("Result")


@dataclass(frozen=True)
class Finished(Generic[Result]):
    result: Result
    log: str


def call_in_process(
    rig: Rig, build: Path, function: Callable[[Path], Result], switches: Mapping[str, str]
) -> Finished[Result]:
    """Call `function(build)`, which must be picklable, in the environment of `build`."""
    environment = rig.environment(build, switches) | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, build)))
        command = [sys.executable, "-P", "-m", __name__, folder]
        done = subprocess.run(command, env=environment, stderr=subprocess.PIPE, text=True, errors="replace")
        rig.show(done.stderr)
        if done.returncode:
            raise UserError(f"the {build.name} build failed: {describe_exit(done.returncode, done.stderr)}; try -v.")
        return Finished(pickle.loads(Path(folder, "result").read_bytes()), done.stderr)


def _main(folder: Path) -> None:
    function, build = pickle.loads((folder / "call").read_bytes())
    try:
        (folder / "result").write_bytes(pickle.dumps(function(build)))
    except UserError as error:
        sys.exit(f"error: {error.message}")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
