"""Running a program against its test. The limits stop accidents; they are no sandbox."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from ggml_flashrt.checks.quality.tasks import child

PASS = "pass"
REASON_CHARACTERS = 200


@dataclass(frozen=True)
class Limits:
    seconds: int
    memory_mib: int


def run_program(program: str, test: str, limits: Limits) -> str:
    """PASS, or why it failed. It runs in an empty folder, and sees none of the user's variables."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile() as errors:
        job = Path(folder, "job.json")
        job.write_text(json.dumps({"program": program, "test": test, **asdict(limits)}))
        steady = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
        loader = {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}  # Python may need it
        with subprocess.Popen(
            [sys.executable, "-P", "-B", child.__file__, job],
            cwd=folder,
            env={"PATH": os.defpath, "HOME": folder, "TMPDIR": folder, **steady, **loader},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            start_new_session=True,
        ) as process:
            try:
                status = process.wait(limits.seconds)
            except subprocess.TimeoutExpired:
                return f"ran for more than {limits.seconds} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with what it started
        if status == child.PASSED:
            return PASS
        errors.seek(0)
        last_line = errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return last_line[:REASON_CHARACTERS] if status == 1 and last_line else f"ended early with status {status}"
