import numpy as np
import pytest

SEQUENCES, HEADS, KV_HEADS, HEAD_SIZE, CELLS = 10, 6, 2, 64, 256
SCALE = HEAD_SIZE**-0.5


def attention(stages, unified, head_major=False, with_sinks=True, fault=None, queries=1, stock_error=None):
    q = stages.floats(SEQUENCES, HEADS, queries, HEAD_SIZE)
    sinks = stages.floats(HEADS) + 2 if with_sinks else None
    visible = np.arange(CELLS) < stages.random.integers(100, CELLS, (SEQUENCES, 1))
    visible[:, 5:20] = False  # as a sliding window leaves them
    mask = np.where(visible, stages.floats(SEQUENCES, CELLS) / 4, -np.inf).astype(np.float16)
    mask = mask[:, None, None].repeat(queries, axis=2)
    mask[..., 30 : 30 + queries][..., ~np.tri(queries, dtype=bool)] = -np.inf
    rows = np.where(visible, stages.random.permutation(visible.size).reshape(visible.shape), -1).astype(np.int32)

    caches = []  # each as [sequence][KV head][cell][value], whatever its layout
    sequences, cells = (1, SEQUENCES * CELLS) if unified else (SEQUENCES, CELLS)
    for _ in "kv":
        cache = stages.floats(sequences, cells, KV_HEADS, HEAD_SIZE).astype(np.float16).swapaxes(1, 2)
        caches.append(cache.copy() if head_major else cache)

    # With F16 caches, ggml's CPU kernel would round the queries and its sums to F16.
    operands = [q, *(cache.astype(np.float32) for cache in caches), mask.copy()]
    if fault == "mask":
        operands[3][-1, ..., 20] = -np.inf
    if fault == "f16":
        operands[0] = q.astype(np.float16).astype(np.float32)
    name, operands = ("flash_attn_ext_rows", [*operands, rows]) if unified else ("flash_attn_ext", operands)
    out = stages.cpu(name, q.shape, *operands, SCALE, 0.0, 0.0, sinks=None if fault == "sinks" else sinks)
    stages.write(q, out * 1.001 if fault == "scale" else out, fault)

    plan = {"head_size": HEAD_SIZE, "heads": HEADS, "kv_heads": KV_HEADS, "sequences": SEQUENCES, "cells": CELLS}
    plan |= {"q": q, "q_head_stride": q[0, 0].size, "q_sequence_stride": q[0].size, "out": q, "scale": SCALE}
    plan |= {"mask": mask, "mask_stride": mask[0].size, "rows": rows if unified else None, "sinks": sinks}
    plan |= {"queries": queries, "q_query_stride": HEAD_SIZE, "mask_query_stride": CELLS}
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
    if stock_error is not None:
        plan["stock"] = (out * (1 + stock_error)).ravel().tolist()
    return plan, {}


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize("with_sinks", [False, True])
@pytest.mark.parametrize("queries", [1, 14])
def test_agrees_with_the_cpu(stages, unified, head_major, with_sinks, queries):
    (stage,) = stages.judge(*attention(stages, unified, head_major, with_sinks, queries=queries)).values()
    assert (stage["checked"], stage["bad"]) == (8 * HEADS * HEAD_SIZE, 0)
    assert 0 < stage["worst"] < 1e-5


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("fault", ["mask", "sinks", "f16", "nan"])
def test_a_fault_is_red(stages, unified, fault):
    assert stages.red(*attention(stages, unified, fault=fault)) == {"attention"}


@pytest.mark.parametrize(("stock_error", "red"), [(1.1e-3, set()), (0.9e-3, {"attention"})])
def test_prefill_may_be_as_far_off_as_stock_and_no_further(stages, stock_error, red):
    assert stages.red(*attention(stages, False, fault="scale", queries=14, stock_error=stock_error)) == red
