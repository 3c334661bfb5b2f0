"""The script that limits itself, then runs the `program` and the `test` of its job. It imports nothing of ours."""

import json
import os
import resource
import signal
import sys
import types
from pathlib import Path

PASSED = 86  # not 0, which a program that ends before its test would also give
MOST_FILE_BYTES = 16 << 20


def main(path: Path) -> None:
    job = json.loads(path.read_bytes())
    path.unlink()
    limits = {
        resource.RLIMIT_AS: job["memory_mib"] << 20,
        resource.RLIMIT_FSIZE: MOST_FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, most in limits.items():
        hard = resource.getrlimit(kind)[1]
        most = most if hard == resource.RLIM_INFINITY else min(most, hard)
        resource.setrlimit(kind, (most, most))
    signal.alarm(job["seconds"] + 1)  # for the case that the judge, which has the real limit, is killed
    # The program's `if __name__ == "__main__"` does not run, and the test's does.
    module = types.ModuleType("solution")
    sys.modules["solution"] = module
    exec(compile(job["program"], "program", "exec"), vars(module))
    module.__name__ = "__main__"
    exec(compile(job["test"], "test", "exec"), vars(module))
    os._exit(PASSED)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
