"""What a plan means, in numpy. It stands in for the kernels, and works on the graph's own memory."""

import ctypes

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.quants import dequantize, quantize

from kit.sketch import F8_E4M3, K_QUANTS


def memory(address, *shape, dtype=np.float32, strides=None):
    dtype = np.dtype(dtype)
    first = np.frombuffer((ctypes.c_char * dtype.itemsize).from_address(address), dtype)
    return np.lib.stride_tricks.as_strided(first, shape, strides or np.empty(shape, dtype).strides)


def rounded(x, kind):
    """As ggml's CPU backend rounds the input of a product with such weights, so that what differs is the plan."""
    if kind in K_QUANTS:
        blocks = x.reshape(*x.shape[:-1], -1, 256)
        steps = np.maximum(np.abs(blocks).max(axis=-1, keepdims=True), 1e-30) / 127
        return (np.rint(blocks / steps) * steps).reshape(x.shape)
    kind = Type.F32 if kind == F8_E4M3 else kind if kind in (Type.F32, Type.F16, Type.BF16) else Type.Q8_0
    return dequantize(quantize(x.astype(np.float32), kind), kind).astype(float)


def decoded(data, kind):
    if kind != F8_E4M3:
        return dequantize(data, Type(kind))
    bits = (data.astype(np.uint16) & 0x80) << 8 | (data.astype(np.uint16) & 0x7F) << 7
    return bits.view(np.float16).astype(np.float32) * 256


def normalize(norm, x):
    if not norm["weight"]:
        return x
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm["eps"]) * memory(norm["weight"], x.shape[-1])


def project(matrix, x, expert=0):
    rows, kind = matrix["rows"], matrix["format"]
    weights = decoded(memory(matrix["data"], expert + 1, rows, matrix["row_bytes"], dtype=np.uint8)[expert], kind)
    out = rounded(x, kind) @ weights.T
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


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(x):
    return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)


def route(gating, logits):
    scores = {"sigmoid": sigmoid, "softmax": softmax, "softmax_of_chosen": np.array}[gating["score"]](logits)
    ranked = scores + memory(gating["bias"], gating["experts"]) if gating["bias"] else scores
    ids = np.argsort(-ranked, kind="stable")[:, : gating["slots"]]
    weights = np.take_along_axis(scores, ids, axis=1)
    if gating["score"] == "softmax_of_chosen":
        weights = softmax(weights)
    if gating["normalize"]:
        weights /= np.maximum(weights.sum(axis=1, keepdims=True), gating["least_sum"])
    return ids, weights * gating["factor"]


def hidden_rows(activation, matrices, times):
    """`times(matrix)` is a product of the FFN's input."""
    gate, kind = times(matrices[0]), activation["kind"]
    if kind == "relu_squared":
        return gate.clip(min=0) ** 2
    up = times(matrices[1])
    if kind == "clamped_swiglu":
        gate, up = gate.clip(max=activation["limit"]), up.clip(-activation["limit"], activation["limit"]) + 1
        return up * gate * sigmoid(activation["alpha"] * gate)
    return up * gate * sigmoid(gate if kind == "swiglu" else np.sqrt(8 / np.pi) * (gate + 0.044715 * gate**3))


def run_ffn(plan):
    """The amax rescale is left out, as it cancels."""
    tokens, slots, router = plan["tokens"], plan["gating"]["slots"], plan["router"]
    raw = memory(plan["x"], tokens, plan["routed" if slots else "dense"][0]["width"]).astype(float)
    x = normalize(plan["norm"], raw)
    if plan["normed"]:
        memory(plan["normed"], *x.shape)[...] = x
    total = 0
    if plan["dense"][0]["data"]:
        total = hidden_rows(plan["activation"], plan["dense"], lambda matrix: project(matrix, x))
        total = project(plan["dense"][2], total) if plan["dense"][2]["data"] else total
    if router["shared_gate"]:
        total *= sigmoid(project(router["weights"] | {"data": router["shared_gate"], "rows": 1, "bias": 0}, x))
    if slots:
        if router["weights"]["data"]:
            own = plan["norm"] | {"weight": router["norm_weight"] or plan["norm"]["weight"]}
            ids, weights = route(plan["gating"], project(router["weights"], normalize(own, raw) * router["gain"]))
        else:
            ids, weights = given_ids(plan["given"], tokens), memory(plan["given_weights"], tokens, slots)
        hidden = hidden_rows(
            plan["activation"], plan["routed"], lambda matrix: project_experts(matrix, x[:, None], ids)
        )
        total += (project_experts(plan["routed"][2], hidden, ids) * weights[..., None]).sum(axis=1)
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
