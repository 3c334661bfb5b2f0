"""Timing steps of several tokens of one sequence, as drafts make them. No program of the host does that."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ggml_flashrt.bench.sweeps import UBATCH, Point, Record, Sweep
from ggml_flashrt.host.binding import Context, Model, load_binding, load_model
from ggml_flashrt.host.kv_cache import KvCache
from ggml_flashrt.host.matching import MOST_BATCHED_TOKENS

WARM_UPS = 3  # the host runs a graph directly, then captures it, then replays it


def time_step(model: Model, context: Context, tokens: int, sequences: int = 1) -> float:
    """The tokens follow from their position, so that every context routes them to the same experts."""
    text = np.random.default_rng(context.positions[0]).integers(model.n_vocab, size=tokens).tolist()
    context.stage(text, tokens <= MOST_BATCHED_TOKENS, [index * sequences // tokens for index in range(tokens)])
    start = time.perf_counter()
    context.process()
    model.llama.llama_synchronize(context.handle)
    return time.perf_counter() - start


def steps_sweep(widths: Sequence[int], depth: int) -> Sweep:
    def read(record: Record) -> list[tuple[Point, float]]:
        width = record["width"]
        return [(Point(f"Steps at depth {depth:,}", "tokens", width, width, 1, record["depth"]), record["speed"])]

    options = ("batched-bench", "--sweep", "steps", "--widths", ",".join(map(str, widths)), "--step-depth", str(depth))
    return Sweep("ggml-flashrt", options, len(widths), read, in_process=partial(_time_widths, widths, depth))


def _time_widths(widths: Sequence[int], depth: int, path: Path, cache: KvCache, build: Path) -> list[Record]:
    """The widths run in turn, each after the tokens of the one before."""
    counts = [(width, 48 if width <= 16 else 8) for width in widths]
    batch = max(UBATCH, *widths)
    cells = depth + sum(width * (WARM_UPS + count) for width, count in counts)
    sizes = {"n_ctx": max(cells, batch), "n_batch": batch, "n_ubatch": batch}
    with load_model(load_binding(build), path) as model, model.context(**sizes, **cache.settings) as context:
        for start in range(0, depth, batch):
            time_step(model, context, min(batch, depth - start))
        records = []
        for width, count in counts:
            seconds = sum([time_step(model, context, width) for _ in range(WARM_UPS + count)][WARM_UPS:])
            middle = context.positions[0] - width * count // 2
            records.append({"width": width, "depth": middle, "speed": width * count / seconds})
        return records
