"""How many distinct experts a layer touches. If all tokens chose the same ones, batched figures would mean nothing."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tabulate import tabulate

from ggml_flashrt.bench.floor import touched_share
from ggml_flashrt.host.binding import captured_log, load_binding, load_model
from ggml_flashrt.host.builds import Builds
from ggml_flashrt.host.probe import Probe
from ggml_flashrt.models.inspect import Model
from ggml_flashrt.models.metadata import integer

STEPS = 4


@dataclass(frozen=True)
class Touched:
    sequences: int
    measured: float  # the mean over layers and steps
    uniform: float  # what uniform routing would give
    experts: int


class _Counts(ctypes.Structure):
    _fields_ = (("products", ctypes.c_uint64), ("experts", ctypes.c_uint64))


def count_experts(builds: Builds, model: Model, batch_sizes: Sequence[int]) -> list[Touched]:
    """Decode a few steps of random tokens, as llama-batched-bench does. A dense model gives no rows."""
    experts = integer(model.metadata, f"{model.architecture}.expert_count", 0)
    if not experts:
        return []
    llama = load_binding(builds.flashrt)
    count = ctypes.cast(Probe(builds.probe).library.frt_count_experts, llama.ggml_backend_sched_eval_callback)
    random = np.random.default_rng(0)
    rows = []
    with captured_log(llama), load_model(llama, model.files[0]) as loaded:
        for size in batch_sizes:
            counts = _Counts()
            sizes = {"n_ctx": 256 * size, "n_seq_max": size}
            with loaded.context(cb_eval=count, cb_eval_user_data=ctypes.addressof(counts), **sizes) as context:
                for tokens in random.integers(loaded.n_vocab, size=(STEPS, size)).tolist():
                    context.decode(tokens, sequences=range(size))
            uniform = experts * touched_share(model, experts, size)
            rows.append(Touched(size, counts.experts / counts.products, uniform, experts))
    return rows


def format_experts(rows: Sequence[Touched]) -> str:
    cells = [(row.sequences, row.measured, row.uniform) for row in rows]
    table = tabulate(cells, ("sequences", "measured", "uniform routing"), "pipe", floatfmt=".1f")
    return f"Distinct experts that a layer touches in one step, of {rows[0].experts}\n\n{table}"
