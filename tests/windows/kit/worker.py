"""The process that runs trials on one build. Its argument is a folder that holds `job`; it adds one file a trial."""

import ctypes
import os
import pickle
import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import numpy as np

from ggml_flashrt.bench.cupti import Tracer
from ggml_flashrt.host.binding import load_binding, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.cupti_library import cupti_library
from ggml_flashrt.host.probe import Probe
from kit.trials import TRACE_VARIABLE, TRIAL_MARK, Outcome

LONGEST_TEXT = 32_768


class Watch(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("period", "asked", "digest")]


class Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


@cache
def text(seed, vocabulary):
    return np.random.default_rng(seed).integers(vocabulary, size=LONGEST_TEXT, dtype=np.int32)


@contextmanager
def on_cpu(library, pattern):
    """The fields of `llama_model_params` that keep the tensors of this pattern, if any, on the CPU."""
    library.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
    overrides = (Override * 2)(Override(pattern.encode(), library.ggml_backend_cpu_buffer_type()))
    yield {"tensor_buft_overrides": ctypes.addressof(overrides)} if pattern else {}


def run_trial(model, library, trial):
    case = trial.case
    lengths = Counter(sequence for step in trial.steps for sequence in step.sequences)
    sequences, batch = max(lengths) + 1, max(32, *(len(step.sequences) for step in trial.steps))
    cells = -(-max(lengths.values()) // 256) * 256
    settings = {"n_ctx": sequences * cells, "n_seq_max": sequences, "n_batch": batch, "n_ubatch": batch}
    watch = Watch(case.watch or 0)
    if case.watch is not None:
        settings["cb_eval"] = ctypes.cast(library.frt_watch_node, model.llama.ggml_backend_sched_eval_callback)
        settings["cb_eval_user_data"] = ctypes.addressof(watch)
    rows = [np.empty((0, model.n_vocab), np.float32)]
    with (
        patch.dict(os.environ, case.switches),
        model.context(n_threads=1, n_threads_batch=1, **settings, **case.context) as context,
    ):
        context.positions.update(dict.fromkeys(lengths, case.first_position))
        texts = {sequence: iter(text(trial.texts.get(sequence, sequence), model.n_vocab)) for sequence in lengths}
        for step in trial.steps:
            logits = context.decode([int(next(texts[each])) for each in step.sequences], sequences=step.sequences)
            if step.keep:
                rows.append(logits.copy())
    return Outcome(np.concatenate(rows), watch.digest)


def main(folder):
    job = pickle.loads((folder / "job").read_bytes())
    builds = Builds(job.build.parent)
    tracer = Tracer(cupti_library(builds)) if TRACE_VARIABLE in os.environ else None
    llama = load_binding(job.build)
    library = Probe(builds.probe).library

    def loading(entry):
        _number, (trial, path) = entry
        return path, trial.case.gpu_layers, trial.case.on_cpu

    for (path, gpu_layers, pattern), entries in groupby(enumerate(job.trials), loading):
        with on_cpu(library, pattern) as placed, load_model(llama, path, n_gpu_layers=gpu_layers, **placed) as model:
            for number, (trial, _path) in entries:
                print(f"\n{TRIAL_MARK}{trial.name}", file=sys.stderr, flush=True)
                with tracer.tracing() if tracer else nullcontext([]) as launches:
                    outcome = run_trial(model, library, trial)
                outcome.kernels = {launch.kernel.rpartition("::")[2] for launch in launches}
                (folder / str(number)).write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
