import numpy as np
import pytest

SEQUENCES, HEADS, KV_HEADS, HEAD_SIZE, CELLS = 10, 6, 2, 64, 256
SCALE = HEAD_SIZE**-0.5


def attention(stages, unified, head_major=False, with_sinks=True, fault=None):
    q = stages.floats(SEQUENCES, HEADS, 1, HEAD_SIZE)
    sinks = stages.floats(HEADS) + 2 if with_sinks else None
    visible = np.arange(CELLS) < stages.random.integers(100, CELLS, (SEQUENCES, 1))
    visible[:, 5:20] = False  # as a sliding window leaves them
    mask = np.where(visible, stages.floats(SEQUENCES, CELLS) / 4, -np.inf).astype(np.float16)
    rows = np.where(visible, stages.random.permutation(visible.size).reshape(visible.shape), -1).astype(np.int32)

    caches = []  # each as [sequence][KV head][cell][value], whatever its layout
    sequences, cells = (1, SEQUENCES * CELLS) if unified else (SEQUENCES, CELLS)
    for _ in "kv":
        cache = stages.floats(sequences, cells, KV_HEADS, HEAD_SIZE).astype(np.float16).swapaxes(1, 2)
        caches.append(cache.copy() if head_major else cache)

    # With F16 caches, ggml's CPU kernel would round the queries and its sums to F16.
    operands = [q, *(cache.astype(np.float32) for cache in caches), mask[:, None, None].copy()]
    if fault == "mask":
        operands[3][-1, ..., 20] = -np.inf
    if fault == "f16":
        operands[0] = q.astype(np.float16).astype(np.float32)
    name, operands = ("flash_attn_ext_rows", [*operands, rows]) if unified else ("flash_attn_ext", operands)
    out = stages.cpu(name, q.shape, *operands, SCALE, 0.0, 0.0, sinks=None if fault == "sinks" else sinks)
    stages.write(q, out, fault)

    plan = {"head_size": HEAD_SIZE, "heads": HEADS, "kv_heads": KV_HEADS, "sequences": SEQUENCES, "cells": CELLS}
    plan |= {"q": q, "q_head_stride": HEAD_SIZE, "q_sequence_stride": HEADS * HEAD_SIZE, "out": q, "scale": SCALE}
    plan |= {"mask": mask, "mask_stride": CELLS, "rows": rows if unified else None, "sinks": sinks}
    for key, cache in zip("kv", caches, strict=True):
        sequence, head, cell, _ = cache.strides
        plan[key] = {
            "data": cache,
            "cell_stride": cell,
            "head_stride": head,
            "sequence_stride": 0 if unified else sequence,
        }
        if not unified:
            cache.swapaxes(1, 2)[~visible] = np.nan  # masked cells may hold anything
    return plan, {}


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_agrees_with_the_cpu(stages, unified, head_major, with_sinks):
    (stage,) = stages.judge(*attention(stages, unified, head_major, with_sinks)).values()
    assert (stage["checked"], stage["bad"]) == (8 * HEADS * HEAD_SIZE, 0)
    assert 0 < stage["worst"] < 1e-5


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("fault", ["mask", "sinks", "f16", "nan"])
def test_a_fault_is_red(stages, unified, fault):
    assert stages.red(*attention(stages, unified, fault=fault)) == {"attention"}
