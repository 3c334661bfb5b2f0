"""Starting workers and collecting their traces."""

import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ggml_flashrt.checks.identity.job import CASE_MARK, Job, Trace
from ggml_flashrt.checks.identity.promise import DECLINES_ON, read_declines
from ggml_flashrt.errors import UserError
from ggml_flashrt.host.process import python_path
from ggml_flashrt.host.rig import Rig, describe_exit
from ggml_flashrt.host.stats import STATS_ON, fire_counts

EXACT_SWITCHES = STATS_ON | {"GGML_FLASHRT_NO_BATCHED": "1"}
REQUANTIZED = re.compile(r"^frt-stats \w+ fired=[1-9]\d* act_q8=0", re.MULTILINE)
STDERR = 2


def run_flashrt(rig: Rig, job: Job, switches: Mapping[str, str]) -> list[Trace]:
    with _worker(rig, rig.builds.flashrt, job, switches) as finish:
        return finish()


def run_both(rig: Rig, job: Job, side_by_side: bool) -> list[tuple[Trace, Trace]]:
    """Stock's and FlashRT's trace of each case."""
    with _worker(rig, rig.builds.stock, job, {}) as finish_stock:
        flashrt = run_flashrt(rig, job, {}) if side_by_side else None
        stock = finish_stock()
    for trace in stock:
        if trace.error:
            advice = "run it again with --serial, or use" if side_by_side else "use"
            raise UserError(f"stock llama.cpp cannot run {job.model}: {trace.error}; {advice} another model or case.")
        if trace.is_constant and trace.first_nonfinite is None:
            raise UserError(
                f"{job.model} gives constant logits in stock llama.cpp, so equal ones would show nothing; "
                "its weights may be zeros, as after an interrupted download: fetch it again."
            )
    return list(zip(stock, flashrt or run_flashrt(rig, job, {}), strict=True))


@contextmanager
def _worker(rig: Rig, build: Path, job: Job, switches: Mapping[str, str]) -> Iterator[Callable[[], list[Trace]]]:
    """Start a worker, and yield the function that waits for its traces."""
    environment = rig.environment(build, {**switches, **EXACT_SWITCHES, **DECLINES_ON}) | python_path()
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("wb") as log:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps((job, build)))
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", name]
        with subprocess.Popen(command, env=environment, stdout=STDERR, stderr=log) as process:
            try:
                yield lambda: _collect(rig, job, folder, process.wait())
            finally:
                process.kill()


def _collect(rig: Rig, job: Job, folder: Path, status: int) -> list[Trace]:
    log = (folder / "log").read_text(errors="replace")
    rig.show(log)
    _loading, *sections = parts = log.split(CASE_MARK)
    traces = []
    for case, section in zip(job.cases, sections, strict=False):
        if (folder / case.name).exists():
            traces.append(pickle.loads((folder / case.name).read_bytes()))
            traces[-1].fired = fire_counts(section)
            traces[-1].declines = read_declines(section)
            traces[-1].requantized = bool(REQUANTIZED.search(section))
    if status != 0:
        # A crash after the last case, such as one in teardown, counts against that case.
        traces = [*traces[: len(job.cases) - 1], Trace(error=describe_exit(status, parts[-1]))]
    return traces + [Trace(error="not run, as the worker had ended") for _ in job.cases[len(traces) :]]
