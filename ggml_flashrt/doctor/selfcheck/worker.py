"""Running every subject on one build, in a process of its own."""

import os
import resource
import signal
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from ggml_flashrt.checks.identity import job as identity
from ggml_flashrt.checks.identity.cases import CASES
from ggml_flashrt.checks.identity.worker import trace_case
from ggml_flashrt.checks.reference_runs import REFERENCE
from ggml_flashrt.doctor.selfcheck.job import HANG_SECONDS, MARK, POSITIONS, PREFILL_TOKENS, TRIALS, Subject, model_path
from ggml_flashrt.host.binding import Model, load_binding, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe

CELLS_A_SEQUENCE = 256


def trace_exact(model: Model, probe: Probe, path: Path, subject: Subject) -> identity.Trace:
    if subject.prefill:
        case = replace(CASES["prefill-ub512"], positions=PREFILL_TOKENS)
    else:
        case = replace(
            CASES["decode-unified" if subject.unified else "decode"], positions=POSITIONS, depth=subject.depth
        )
    return trace_case(model, probe, identity.Job(path, (case,), cache=subject.cache), case, case.name)


@dataclass(frozen=True)
class Batches:
    finite: bool
    same_unchecked: bool


def check_batches(model: Model, probe: Probe, subject: Subject) -> Batches:
    """The overlay checks the first run itself, in the log. Only the second has windows that stage for the next."""
    checked = [(probe.fnv1a(rows), np.isfinite(rows).all()) for rows in _run_batches(model, subject)]
    with patch.dict(os.environ, {REFERENCE: "0"}):
        unchecked = [probe.fnv1a(rows) for rows in _run_batches(model, subject)]
    return Batches(all(finite for _, finite in checked), unchecked == [bits for bits, _ in checked])


def _run_batches(model: Model, subject: Subject) -> Iterator[np.ndarray]:
    for batches in TRIALS:
        count, tokens_each = batches[0]
        texts = [
            iter(np.random.default_rng(sequence).integers(model.n_vocab, size=CELLS_A_SEQUENCE, dtype=np.int32))
            for sequence in range(count)
        ]
        with model.context(
            n_ctx=count * CELLS_A_SEQUENCE,
            n_seq_max=count,
            n_batch=count * tokens_each,
            n_ubatch=count * tokens_each,
            kv_unified=subject.unified,
            n_threads=1,
            n_threads_batch=1,
            **subject.cache.settings,
        ) as context:
            for count, tokens_each in batches:
                sequences = [sequence for sequence in range(count) for _ in range(tokens_each)]
                yield context.decode([int(next(texts[sequence])) for sequence in sequences], sequences=sequences)


def limit_process() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # The alarm ends this process even inside a kernel's wait, and even if the server that started it is gone.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(HANG_SECONDS)


def run_subjects(build: Path, folder: Path, level: str, subjects: Sequence[Subject]) -> list[Any]:
    """`folder` holds the models, and `level` is exact, which gives traces, or reordered, which gives `Batches`."""
    limit_process()
    builds = Builds(build.parent)
    probe = Probe(builds.probe)
    llama = load_binding(build)
    results: list[Any] = []
    for subject in subjects:
        signal.alarm(HANG_SECONDS)
        print(f"\n{MARK}{subject}", file=sys.stderr, flush=True)
        switches = {switch: os.environ.get(switch, "1") for switch in subject.switches}
        path = model_path(folder, subject.preset)
        with patch.dict(os.environ, switches), load_model(llama, path) as model:
            if level == "exact":
                results.append(trace_exact(model, probe, path, subject))
            elif not subject.prefill:
                results.append(check_batches(model, probe, subject))
    return results
