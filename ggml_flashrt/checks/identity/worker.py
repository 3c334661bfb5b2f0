"""The process that teacher-forces a job's tokens through one build and hashes the logits.

Its argument is a folder that holds `job`. It adds one file a finished case, named as the case is. The host's log
goes to stderr, and progress to stdout.
"""

import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice
from math import isfinite
from pathlib import Path

import numpy as np

from ggml_flashrt.checks.identity.cases import Case
from ggml_flashrt.checks.identity.job import CASE_MARK, Job, Trace
from ggml_flashrt.errors import UserError
from ggml_flashrt.files import atomic_output
from ggml_flashrt.host.binding import Context, Model, load_binding, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.text import code_text, mixed_text

# Half the cores, as two workers may run at once, and ggml spins while it waits for a thread that has no core.
THREADS = min(8, (len(os.sched_getaffinity(0)) + 1) // 2)
CHARACTERS_A_TOKEN = 16  # more than any tokenizer averages; spares tokenizing text that is never read
PROGRESS_SECONDS = 15


def case_tokens(model: Model, case: Case, text: str | None) -> list[int]:
    """The case's tokens. A text that is too short is repeated."""
    text = text or (code_text() if case.code else mixed_text())
    return list(islice(cycle(model.tokenize(text[: case.tokens * CHARACTERS_A_TOKEN])), case.tokens))


def batches(tokens: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (tokens[start : start + size] for start in range(0, len(tokens), size))


def take_back(model: Model, context: Context, count: int) -> None:
    """The host cannot roll back every kind of recurrent state. Where it refuses, the tokens stay."""
    kept = context.positions[0] - count
    if model.llama.llama_memory_seq_rm(model.llama.llama_get_memory(context.handle), 0, kept, -1):
        context.positions[0] = kept


def trace_case(model: Model, probe: Probe, job: Job, case: Case, label: str) -> Trace:
    tokens = case_tokens(model, case, job.text)
    trace = Trace(tokens_hash=probe.fnv1a(np.array(tokens, np.int32)))
    next_report = time.monotonic() + PROGRESS_SECONDS
    pending: deque[Future[tuple[int, float, float]]] = deque()

    def digest(row: np.ndarray) -> tuple[int, float, float]:
        return probe.fnv1a(row), row.min(), row.max()

    def collect(left_pending: int) -> None:
        while len(pending) > left_pending:
            row_hash, least, most = pending.popleft().result()
            if trace.first_nonfinite is None and not (isfinite(least) and isfinite(most)):
                trace.first_nonfinite = len(trace.hashes)
            trace.flat_rows += bool(least == most)
            trace.hashes.append(row_hash)

    with (
        ThreadPoolExecutor(THREADS) as pool,
        model.context(
            n_ctx=max(case.tokens, case.ubatch) * case.sequences,
            n_seq_max=case.sequences,
            n_rs_seq=case.step - 1 if case.rejected else 0,
            n_batch=case.ubatch,
            n_ubatch=case.ubatch,
            kv_unified=case.unified,
            n_threads=THREADS,
            n_threads_batch=THREADS,
            **job.cache.settings,
        ) as context,
    ):
        for batch in batches(tokens[: case.depth], case.ubatch):
            context.decode(batch, logits=False)
        for batch in batches(tokens[case.depth :], case.step):
            rows = context.decode(batch, sequences=[index % case.sequences for index in range(len(batch))])
            first = len(trace.hashes) + len(pending)
            # Hashing a row takes as long as decoding one, so a copy of a lone row is hashed during the next steps.
            is_lone = len(rows) == 1
            pending.extend(pool.submit(digest, row) for row in (rows.copy() if is_lone else rows))
            collect(THREADS if is_lone else 0)
            if job.stop_at is not None and job.stop_at < first + len(rows):
                trace.row = rows[job.stop_at - first].copy()
                break
            if 0 < case.rejected < len(batch):
                take_back(model, context, case.rejected)
            if time.monotonic() > next_report:
                print(f"  {label}: {len(trace.hashes):,} of {case.positions:,}", flush=True)
                next_report = time.monotonic() + PROGRESS_SECONDS
        collect(0)
    return trace


def main(folder: Path) -> None:
    job: Job
    build: Path
    job, build = pickle.loads((folder / "job").read_bytes())
    builds = Builds(build.parent)
    probe = Probe(builds.probe)
    with load_model(load_binding(build), job.model) as model:
        for case in job.cases:
            label = f"{build.name} {case.name}"
            print(f"  {label}", flush=True)
            print(f"\n{CASE_MARK}{case.name}", file=sys.stderr, flush=True)
            trace = trace_case(model, probe, job, case, label)
            with atomic_output(folder / case.name) as temporary:
                temporary.write_bytes(pickle.dumps(trace))


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(f"error: {error.message}")
