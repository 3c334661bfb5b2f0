"""What a plan means, in numpy. It stands in for the kernels, and works on the graph's own memory."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize


def memory(address, *shape, dtype=np.float32, strides=None):
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, strides or np.empty(shape, dtype).strides)


def rounded(x, kind):
    """As ggml's CPU backend rounds the input of a product, so that what is left to differ is the plan."""
    return dequantize(quantize(x.astype(np.float32), kind), kind).astype(float)


def normalize(norm, x):
    if not norm["weight"]:
        return x
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm["eps"]) * memory(norm["weight"], x.shape[-1])


def project(matrix, x, expert=0):
    rows, row_bytes = matrix["rows"], matrix["width"] // 64 * 36
    weights = dequantize(memory(matrix["data"], expert + 1, rows, row_bytes, dtype=np.uint8)[expert], Type.NVFP4)
    out = rounded(x, Type.Q8_0) @ weights.T
    if matrix["scale"]:
        out *= memory(matrix["scale"], expert + 1)[expert]
    return out + memory(matrix["bias"], expert + 1, rows)[expert] if matrix["bias"] else out


def project_experts(matrix, x, ids):
    x = np.broadcast_to(x, (*ids.shape, matrix["width"]))
    out = np.empty((*ids.shape, matrix["rows"]))
    for expert in np.unique(ids).tolist():
        out[ids == expert] = project(matrix, x[ids == expert], expert)
    return out


def given_ids(given, tokens):
    return memory(given["ids"], tokens, given["slots"], dtype=np.int32, strides=(4 * given["stride"], 4))


def merge(plan, values):
    if plan["scaled"]:
        values = values * plan["affine"]["factor"] + plan["affine"]["offset"]
    if plan["residual"]:
        values = values + memory(plan["residual"], *values.shape)
    memory(plan["out"], *values.shape)[...] = values


def run_projection(plan):
    matrix, tokens, given = plan["matrix"], plan["tokens"], plan["given"]
    x = memory(plan["x"], tokens, given["slots"] if plan["row_per_slot"] else 1, matrix["width"])
    merge(plan["merge"], project_experts(matrix, x, given_ids(given, tokens)) if given["ids"] else project(matrix, x))


def rotate(rope, heads):
    if not rope["positions"]:
        return heads
    pairs = np.arange(rope["dims"] // 2)
    angles = memory(rope["positions"], len(heads), 1, 1, dtype=np.int32) * rope["theta_scale"] ** pairs
    if rope["freq_factors"]:
        angles /= memory(rope["freq_factors"], len(pairs))
    low, high = rope["ramp"]
    unscaled = rope["ext_factor"] * (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1))
    gain = rope["attn_factor"] * (1 - 0.1 * np.log(rope["freq_scale"]) if rope["ext_factor"] else 1)
    real, imaginary = (pairs, pairs + len(pairs)) if rope["neox"] else (2 * pairs, 2 * pairs + 1)
    turns = gain * np.exp(1j * angles * (unscaled + (1 - unscaled) * rope["freq_scale"]))
    turned = (heads[..., real] + 1j * heads[..., imaginary]) * turns
    heads[..., real], heads[..., imaginary] = turned.real, turned.imag
    return heads


def finish_heads(ops, heads):
    tokens = len(heads)
    rows = rotate(ops["rope"], normalize(ops["norm"], heads)).reshape(tokens, -1)
    if ops["cache_rows"]:
        cells, strides = memory(ops["cache_rows"], tokens, dtype=np.int64), (ops["cache_row_bytes"], 2)
        memory(ops["out"], cells.max() + 1, rows.shape[1], dtype=np.float16, strides=strides)[cells] = rows
    else:
        memory(ops["out"], *rows.shape)[...] = rows


def run_heads(plan):
    ops = plan["ops"][0]
    finish_heads(ops, memory(plan["in"][0], plan["tokens"], plan["heads"][0], ops["head_size"]).astype(float))


def run_normed(plan):
    tokens = plan["tokens"]
    x = normalize(plan["norm"], memory(plan["x"], tokens, plan["matrices"][0]["width"]).astype(float))
    if plan["normed"]:
        memory(plan["normed"], *x.shape)[...] = x
    for matrix, ops in zip(plan["matrices"], plan["heads"]["ops"], strict=True):
        if matrix["data"]:
            finish_heads(ops, project(matrix, x).reshape(tokens, -1, ops["head_size"]))


def route(router, gating, x):
    kind, size = (Type.BF16, 2) if router["bf16"] else (Type.F32, 4)
    matrix = dequantize(memory(router["data"], gating["experts"], size * x.shape[1], dtype=np.uint8), kind)
    powers = np.exp(rounded(x, kind) @ matrix.T)
    scores = powers / (1 + powers if gating["sigmoid"] else powers.sum(axis=1, keepdims=True))
    ranked = scores + memory(gating["bias"], gating["experts"]) if gating["bias"] else scores
    ids = np.argsort(-ranked, kind="stable")[:, : gating["slots"]]
    weights = np.take_along_axis(scores, ids, axis=1)
    if gating["normalize"]:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), gating["least_sum"])
    return ids, weights * gating["factor"]


def swiglu(gate, up):
    return gate * (1 + np.tanh(gate / 2)) / 2 * up


def run_ffn(plan):
    """The amax rescale is left out, as it cancels."""
    tokens, slots = plan["tokens"], plan["gating"]["slots"]
    width = plan["routed" if slots else "dense"][0]["width"]
    x = normalize(plan["norm"], memory(plan["x"], tokens, width).astype(float))
    total = 0
    if plan["dense"][0]["data"]:
        gate, up, down = plan["dense"]
        total += project(down, swiglu(project(gate, x), project(up, x)))
    if slots:
        if plan["router"]["data"]:
            ids, weights = route(plan["router"], plan["gating"], x)
        else:
            ids, weights = given_ids(plan["given"], tokens), memory(plan["given_weights"], tokens, slots)
        gate, up, down = plan["routed"]
        hidden = swiglu(project_experts(gate, x[:, None], ids), project_experts(up, x[:, None], ids))
        total += (project_experts(down, hidden, ids) * weights[..., None]).sum(axis=1)
    merge(plan["merge"], total)


def _heads_of(plan, cache, sequence):
    """A sequence's keys or values, as [head][mask column][head_size]."""
    cells = np.arange(plan["cells"])
    if plan["rows"]:
        cells = memory(plan["rows"], plan["sequences"], len(cells), dtype=np.int32)[sequence].clip(min=0)
    start, strides = (
        cache["data"] + sequence * cache["sequence_stride"],
        (cache["head_stride"], cache["cell_stride"], 2),
    )
    heads = memory(start, plan["kv_heads"], cells.max() + 1, plan["head_size"], dtype=np.float16, strides=strides)
    return heads[:, cells].astype(float).repeat(plan["heads"] // plan["kv_heads"], axis=0)


def run_attention(plan):
    sequences, queries, heads, size = (plan[key] for key in ("sequences", "queries", "heads", "head_size"))
    strides = [4 * plan[f"q_{axis}_stride"] for axis in ("sequence", "head", "query")]
    q = memory(plan["q"], sequences, heads, queries, size, strides=(*strides, 4)).copy()
    strides = (2 * plan["mask_stride"], 2 * plan["mask_query_stride"], 2)
    masks = memory(plan["mask"], sequences, queries, plan["cells"], dtype=np.float16, strides=strides).copy()
    sinks = np.exp(memory(plan["sinks"], heads, 1, 1)) if plan["sinks"] else 0
    for sequence, out in enumerate(memory(plan["out"], sequences, queries, heads, size)):
        keys, values = (_heads_of(plan, plan[cache], sequence) for cache in "kv")
        powers = np.exp(plan["scale"] * q[sequence] @ keys.swapaxes(1, 2) + masks[sequence])
        out[...] = (powers / (powers.sum(axis=2, keepdims=True) + sinks) @ values).swapaxes(0, 1)


RUNNERS = {"matrix": run_projection, "matrices": run_normed, "ops": run_heads, "routed": run_ffn, "q": run_attention}


def run_with_windows(graph, backend, matching):
    """Compute a graph as the hook would: each match by its plan, and the other nodes on ggml's `backend`."""
    done = 0
    for match in matching.matches:
        if match.first >= done:  # a stage repeats its window
            graph.compute(backend, range(done, match.first))
            (run,) = (run for key, run in RUNNERS.items() if key in match.plan)
            run(match.plan)
            done = match.last + 1
    graph.compute(backend, range(done, len(matching.nodes)))
