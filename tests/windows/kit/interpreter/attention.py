"""Attention over a cache."""

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quant_shape_to_byte_shape

from kit.interpreter.steps import memory, rounded


def _heads_of(plan, cache, sequence):
    """A sequence's keys or values, as [head][mask column][head_size]."""
    cells = np.arange(plan["cells"])
    if plan["rows"]:
        cells = memory(plan["rows"], plan["sequences"], len(cells), dtype=np.int32)[sequence].clip(min=0)
    kind, strides = Type(cache["type"]), (cache["head_stride"], cache["cell_stride"], 1)
    shape = quant_shape_to_byte_shape((plan["kv_heads"], cells.max() + 1, plan["head_size"]), kind)
    heads = memory(cache["data"] + sequence * cache["sequence_stride"], *shape, dtype=np.uint8, strides=strides)
    return dequantize(heads[:, cells].copy(), kind).astype(float).repeat(plan["heads"] // plan["kv_heads"], axis=0)


def run_attention(plan):
    sequences, queries, heads, size = (plan[key] for key in ("sequences", "queries", "heads", "head_size"))
    strides = [4 * plan[f"q_{axis}_stride"] for axis in ("sequence", "head", "query")]
    q = memory(plan["q"], sequences, heads, queries, size, strides=(*strides, 4)).copy()
    strides = (2 * plan["mask_stride"], 2 * plan["mask_query_stride"], 2)
    shape = (sequences, queries, plan["cells"])
    masks = memory(plan["mask"], *shape, dtype=np.float16, strides=strides).copy() if plan["mask"] else np.zeros(shape)
    sinks = np.exp(memory(plan["sinks"], heads, 1, 1)) if plan["sinks"] else 0
    for sequence, out in enumerate(memory(plan["out"], sequences, queries, heads, size)):
        keys, values = (_heads_of(plan, plan[cache], sequence) for cache in "kv")
        scores = plan["scale"] * rounded(q[sequence], Type(plan["k"]["type"])) @ keys.swapaxes(1, 2)
        powers = np.exp((plan["cap"] * np.tanh(scores) if plan["cap"] else scores) + masks[sequence])
        out[...] = (powers / (powers.sum(axis=2, keepdims=True) + sinks) @ values).swapaxes(0, 1)
